"""Reading and replacing the fields of a record as it is in the file, by normalized and dotted names."""

import json
from typing import Any

from ..data.values import Record, decode_cell, get_field, normalize_keys, normalize_name
from .json_text import rewrite_json


def get_raw_field(record: Record, name: str) -> Any:
    return get_field(normalize_keys(record), name)


def replace_field(container: Any, name: str, value: object) -> Any:
    """Return a copy of an object, a list or a cell that encodes one, with a field replaced or added."""
    if isinstance(container, str):
        decoded = decode_cell(container)
        return encode_like(container, decoded, replace_field(decoded, name, value))
    outer_name, _, inner_name = name.partition(".")
    key: Any
    if isinstance(container, list):
        key = int(outer_name)
    else:
        keys = {normalize_name(key): key for key in container}
        if name in keys or outer_name not in keys:
            return container | {keys.get(name, name): value}
        key = keys[outer_name]
    result = container.copy()
    result[key] = replace_field(container[key], inner_name, value) if inner_name else value
    return result


def encode_like(cell: str, old: object, new: object) -> str:
    """Return `new` in the syntax of a cell that encodes `old`: JSON, or a Python literal."""
    try:
        json.loads(cell)
    except ValueError:
        return repr(new)
    return rewrite_json(cell, old, new)


def permute_fields(record: Record, names: list[str], sources: list[int]) -> Record:
    """Return a copy in which field i has the value of field `sources[i]`. One name stands for its list."""
    if len(names) == 1:
        cell = get_raw_field(record, names[0])
        items = decode_cell(cell) if isinstance(cell, str) else cell
        permuted = [items[source] for source in sources]
        return replace_field(
            record, names[0], encode_like(cell, items, permuted) if isinstance(cell, str) else permuted
        )
    values = [get_raw_field(record, name) for name in names]
    for name, source in zip(names, sources, strict=True):
        record = replace_field(record, name, values[source])
    return record

"""Records from JSON and JSON Lines files."""

import json
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import IO

from ...errors import InputError
from ..values import JsonFloat
from .records import NameFilter, Records, read_lines, select_sections

KeyPath = tuple[str | int, ...]
_DECODER = json.JSONDecoder(parse_float=JsonFloat.parse)


def is_record_line(line: str) -> bool:
    return not (line.isspace() or line.startswith(("#", "//")))


def read_json_lines(file: IO[str], path: Path) -> Records:
    """Yield one record for each line. Blank lines and comment lines are not rows."""
    for line_number, line in enumerate(read_lines(file, path), start=1):
        if not is_record_line(line):
            continue
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            hint = "; name the file .json if it is one document" if line.strip() in ("[", "{") else ""
            record = InputError(f"expected one JSON object per line ({_describe_error(error)}){hint}")
        yield f"{path}, line {line_number}", record


def read_json(file: IO[str], path: Path, is_known_name: NameFilter, sections: Sequence[str]) -> Records:
    """Yield the records of a list, or of an object around a list."""
    try:
        document = _DECODER.decode(file.read().rstrip() or "[]")
    except UnicodeError:
        raise
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path}{line}: not valid JSON ({_describe_error(error)})") from error
    for row_index, keys in enumerate(locate_records(document, path, is_known_name, sections)):
        yield f"{path}, row {row_index}", reduce(getitem, keys, document)


def is_json_lines(head: str) -> bool:
    """Return whether the first line is a complete object and more text follows it."""
    first_line, _, rest = head.partition("\n")
    return first_line.startswith("{") and first_line.rstrip().endswith("}") and bool(rest.strip())


def locate_records(
    document: object, path: Path, is_known_name: NameFilter, sections: Sequence[str]
) -> list[KeyPath]:
    """Return the keys and indices that lead from a decoded document to each record."""
    if isinstance(document, list):
        return [(index,) for index in range(len(document))]
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a list of objects, got {document!r:.60}")
    list_keys = [
        key for key, value in document.items() if isinstance(value, list) and _holds_objects(value[:1])
    ]
    if sum(map(is_known_name, document)) > 1 and not sections:
        return [()]
    candidates = [key for key in list_keys if any(map(is_known_name, document[key][0]))] or list_keys
    if not candidates:
        return [(key,) for key in document] if _holds_objects(list(document.values())) else [()]
    selected = select_sections(path, "lists", list_keys, candidates, sections)
    return [(key, index) for key in selected for index in range(len(document[key]))]


def _holds_objects(values: list[object]) -> bool:
    return bool(values) and all(isinstance(value, dict) for value in values)


def _describe_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg
    return "nested too deeply" if isinstance(error, RecursionError) else "an integer has too many digits"

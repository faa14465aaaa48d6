"""Editing JSON and JSON Lines files."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from ...data.readers.json_files import KeyPath, is_record_line, locate_records
from ...data.readers.records import NameFilter
from ..json_text import JsonContainer, Key, rewrite_json
from .changes import Changes, RecordChange


def edit_json_lines(lines: Iterable[str], changes: Changes) -> str:
    row_indices, edited = count(), []
    for line in lines:
        if not is_record_line(line) or (row_index := next(row_indices)) not in changes:
            edited.append(line)
        elif change := changes[row_index]:
            edited.append(rewrite_json(line, change.old, change.new))
    return "".join(edited)


def edit_json(
    text: str, path: Path, changes: Changes, is_known_name: NameFilter, sections: Sequence[str]
) -> str:
    key_paths = locate_records(json.loads(text), path, is_known_name, sections)
    edited = _edit_value(text, {key_paths[index]: change for index, change in changes.items()})
    return edited or ""


def _edit_value(text: str, changes: dict[KeyPath, RecordChange | None]) -> str | None:
    """Return the text of a record, or of a container of records, or None if it is a removed record."""
    if () in changes:
        change = changes[()]
        return rewrite_json(text, change.old, change.new) if change else None
    changes_by_key: dict[Key, dict[KeyPath, RecordChange | None]] = defaultdict(dict)
    for keys, change in changes.items():
        changes_by_key[keys[0]][keys[1:]] = change
    container = JsonContainer(text)
    return container.replace_values(
        {key: _edit_value(container.get_value_text(key), inner) for key, inner in changes_by_key.items()}
    )

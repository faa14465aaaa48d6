"""Editing CSV and TSV files. A cell that is not edited keeps its text and its quoting."""

import json
import re
from itertools import count
from pathlib import Path

from ...data.readers import open_text_file
from ...data.readers.delimited import TableDialect, detect_dialect
from ...data.readers.records import NameFilter
from ...data.readers.tables import is_record_row, name_columns
from .changes import Changes, RecordChange, list_added_columns


def edit_delimited(lines: list[str], path: Path, changes: Changes, is_known_name: NameFilter) -> str:
    """`lines` are those of `path`, with their own line endings."""
    with open_text_file(path) as file:
        dialect = detect_dialect(file, path, is_known_name)
    assert dialect, "a file with rows has a header"
    edited, table_lines = lines[: dialect.header_index], lines[dialect.header_index :]
    rows = list(dialect.parse_rows(table_lines))
    header, added_names = rows[0][0], list_added_columns(changes)
    # Rows may omit the unnamed columns at the end, so new columns follow the last named one.
    named_count = max(index for index, name in enumerate(header) if name.strip()) + 1
    row_indices, start = count(), 0
    for cells, end in rows:
        text, start = "".join(table_lines[start:end]), end
        content = text.rstrip("\r\n")
        raw_cells = _split_cells(content, dialect)
        added_cells = [_encode_cell(name, dialect) if cells == header else "" for name in added_names]
        if is_record_row(header, cells) and (row_index := next(row_indices)) in changes:
            change = changes[row_index]
            if not change:
                continue
            old_cells = dict(zip(name_columns(header), raw_cells, strict=False))
            new_cells = old_cells | _encode_changed_cells(old_cells, change, dialect)
            raw_cells[: len(old_cells)] = [new_cells[name] for name in old_cells]
            added_cells = [new_cells.get(name, "") for name in added_names]
        if len(raw_cells) >= named_count:
            raw_cells[named_count:named_count] = added_cells
        edited.append(dialect.delimiter.join(raw_cells) + text[len(content) :])
    return "".join(edited)


def _encode_changed_cells(
    old_cells: dict[str, str], change: RecordChange, dialect: TableDialect
) -> dict[str, str]:
    return {
        name: old_cells[source]
        if source
        else _encode_cell(change.new[name], dialect, old_cells.get(name, ""))
        for name, source in change.changed_columns.items()
    }


def _split_cells(content: str, dialect: TableDialect) -> list[str]:
    """Return the cells of a valid row as they are written, with their quotation marks."""
    if dialect.is_raw:
        return content.split(dialect.delimiter)
    delimiter, padding = re.escape(dialect.delimiter), " *" if dialect.skips_initial_space else ""
    pattern = rf'({padding}"(?:[^"]++|"")*+"|[^{delimiter}]*){delimiter}'
    return re.findall(pattern, content + dialect.delimiter)


def _encode_cell(value: object, dialect: TableDialect, old_cell: str = "") -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    needs_quotes = any(character in text for character in dialect.delimiter + '"\r\n')
    if not dialect.is_raw and (needs_quotes or old_cell.lstrip().startswith('"')):
        text = '"' + text.replace('"', '""') + '"'
    return f" {text}" if dialect.skips_initial_space else text

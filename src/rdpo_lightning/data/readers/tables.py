"""From the cells of a table to records. Delimited text and workbooks share this."""

from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import InputError, require
from ..messages import decode_messages
from .records import NameFilter, Records

# Titles, comments and blank rows may precede the header within this many rows.
MAX_HEADER_ROW = 50


def score_header(cells: Sequence[str], is_known_name: NameFilter) -> tuple[int, bool, bool]:
    """Return a sort key that is highest for the row that holds the column names."""
    names = [cell for cell in cells if cell.strip()]
    is_content = bool(names) and not _is_comment(cells)
    return sum(map(is_known_name, names)), is_content and len(names) > 1, is_content


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].lstrip().startswith("#")


def read_table(header_location: str, header: list[str], rows: Iterable[tuple[str, list[str]]]) -> Records:
    """Yield a record for each (location, cells) but blank rows, comments and repeated headers."""
    names = [name for name in header if name.strip()]
    duplicates = sorted({name for name in names if names.count(name) > 1})
    require(not duplicates, f"{header_location}: more than one column is named {duplicates}")
    for location, cells in rows:
        if is_record_row(header, cells):
            yield location, _build_record(header, cells)


def is_record_row(header: list[str], cells: list[str]) -> bool:
    if cells == header or not any(map(str.strip, cells)):
        return False
    is_short = len(cells) < len(header) or not any(map(str.strip, cells[1:]))
    return not (is_short and _is_comment(cells) and sum(bool(name.strip()) for name in header) > 1)


def name_columns(header: list[str]) -> list[str]:
    """Return each column's key in a record."""
    return [name if name.strip() else f"unnamed_{index}" for index, name in enumerate(header)]


def _build_record(header: list[str], cells: list[str]) -> dict[str, Any] | InputError:
    if any(map(str.strip, header[len(cells) :])) or any(map(str.strip, cells[len(header) :])):
        return InputError(f"has {len(cells)} cells, but there are {len(header)} column names")
    record = {}
    for name, key, cell in zip(header, name_columns(header), cells, strict=False):
        if name.strip():
            record[name] = decode_messages(cell) or cell
        elif cell.strip():
            record[key] = cell
    return record

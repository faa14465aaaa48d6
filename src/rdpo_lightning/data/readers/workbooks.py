"""Records from spreadsheet workbooks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

lazy from python_calamine import CalamineError, CalamineWorkbook

from ...errors import InputError
from .records import NameFilter, Records, select_sections
from .tables import MAX_HEADER_ROW, read_table, score_header


def read_workbook(path: Path, is_known_name: NameFilter, sheet_names: Sequence[str]) -> Records:
    """Yield the records of these sheets, or else of the one sheet that holds a table of known columns."""
    for name, header_index, table in read_sheets(path, is_known_name, sheet_names):
        rows = [(f"{path}, sheet {name}, row {index + 1}", cells) for index, cells in enumerate(table)]
        yield from read_table(*rows[header_index], rows[header_index + 1 :])


def read_sheets(
    path: Path, is_known_name: NameFilter, sheet_names: Sequence[str]
) -> Iterator[tuple[str, int, list[list[str]]]]:
    """Yield each selected sheet's name, the index of its header, and the cells of all its rows."""
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in workbook.sheet_names
            }
    except (CalamineError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    tables = {name: [list(map(_format_cell, row)) for row in rows] for name, rows in sheets.items() if rows}
    scores = {
        name: [score_header(cells, is_known_name) for cells in rows[:MAX_HEADER_ROW]]
        for name, rows in tables.items()
    }
    candidates = [name for name in tables if max(scores[name])[0] > 1] or list(tables)
    for name in select_sections(path, "sheets", list(tables), candidates, sheet_names):
        yield name, scores[name].index(max(scores[name])), tables[name]


def _format_cell(value: object) -> str:
    """Return the text that the spreadsheet would write to a CSV file."""
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value)

"""Editing xlsx workbooks."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import count
from pathlib import Path

lazy from openpyxl import load_workbook
lazy from openpyxl.cell import Cell
lazy from openpyxl.worksheet.cell_range import CellRange
lazy from openpyxl.worksheet.worksheet import Worksheet

from ...data.readers.records import NameFilter
from ...data.readers.tables import is_record_row, name_columns
from ...data.readers.workbooks import read_sheets
from ...errors import require
from .changes import Changes, RecordChange

log = logging.getLogger(__name__)


def edit_workbook(
    path: Path, changes: Changes, is_known_name: NameFilter, sheet_names: Sequence[str]
) -> bytes:
    # A saved formula would have no value until a spreadsheet opens it, and could refer to rows that moved.
    workbook = load_workbook(path, data_only=True, rich_text=True, keep_vba=path.suffix.lower() == ".xlsm")
    if formula_count := _count_formulas(path):
        log.warning(
            "The output has the values of %d formulas in %s, and not the formulas.", formula_count, path
        )
    row_indices = count()
    for name, header_index, table in read_sheets(path, is_known_name, sheet_names):
        _edit_sheet(workbook[name], table, header_index, changes, row_indices)
    buffer = BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _count_formulas(path: Path) -> int:
    with path.open("rb") as file:
        sheets = load_workbook(file, read_only=True).worksheets
        return sum(cell.data_type == "f" for sheet in sheets for row in sheet.rows for cell in row)


def _edit_sheet(
    sheet: Worksheet, table: list[list[str]], header_index: int, changes: Changes, row_indices: Iterator[int]
) -> None:
    """`table` is the sheet as text. openpyxl counts rows and columns from 1."""
    header = table[header_index]
    columns = {name: column for column, name in enumerate(name_columns(header), start=1)}
    header_rows = [row for row, cells in enumerate(table, start=1) if cells == header]
    removed_rows = []
    for row, cells in enumerate(table[header_index + 1 :], start=header_index + 2):
        if not is_record_row(header, cells) or (row_index := next(row_indices)) not in changes:
            continue
        change = changes[row_index]
        if not change:
            removed_rows.append(row)
            continue
        for name in change.new.keys() - columns.keys():
            columns[name] = len(columns) + 1
            for header_row in header_rows:
                _set_cell(sheet.cell(header_row, columns[name]), name, None)
        _edit_row({name: sheet.cell(row, column) for name, column in columns.items()}, change)
    if removed_rows:
        _remove_rows(sheet, removed_rows)


def _edit_row(cells: dict[str, Cell], change: RecordChange) -> None:
    old_contents = {name: (cell.value, cell.number_format) for name, cell in cells.items()}
    for name, source in change.changed_columns.items():
        cell = cells[name]
        if source:
            _set_cell(cell, *old_contents[source])
        else:
            _set_cell(cell, _convert_like(cell.value, change.new[name]), None)


def _set_cell(cell: Cell, value: object, number_format: str | None) -> None:
    cell.value = value
    if isinstance(value, str):  # openpyxl takes text that starts with "=" for a formula.
        cell.data_type = "s"
    if number_format:
        cell.number_format = number_format


def _convert_like(example: object, value: object) -> object:
    """The reader yields every cell as text, so a number or a boolean gets its type back."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and not isinstance(example, str):
        if value.upper() in ("TRUE", "FALSE"):
            return value.upper() == "TRUE"
        if re.fullmatch(r"-?\d+(\.\d+)?", value):
            return float(value)
    return value


def _remove_rows(sheet: Worksheet, rows: list[int]) -> None:
    """Move each run of kept rows once. `delete_rows` would move all later rows for every removed one."""
    for merged in sheet.merged_cells.ranges:
        require(
            merged.max_row < rows[0], f"cannot remove rows of the sheet {sheet.title}; unmerge {merged} first"
        )
    last_row, last_column = sheet.max_row, sheet.max_column
    for shift, (removed, next_removed) in enumerate(
        zip(rows, [*rows[1:], last_row + 1], strict=True), start=1
    ):
        if next_removed > removed + 1:
            sheet.move_range(CellRange(None, 1, removed + 1, last_column, next_removed - 1), rows=-shift)
    sheet.delete_rows(last_row - len(rows) + 1, len(rows))
    for cells in sheet.iter_rows(min_row=rows[0]):
        for cell in cells:
            if cell.hyperlink:
                cell.hyperlink.ref = cell.coordinate

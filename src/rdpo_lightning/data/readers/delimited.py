"""Records from CSV and TSV files."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from ...errors import InputError
from ..values import AMBIGUOUS_COMMA, MAX_ROW_CHARACTERS, ROW_TOO_LARGE, DecimalCommaText
from .records import NameFilter, Records, read_lines
from .tables import MAX_HEADER_ROW, read_table, score_header

_DELIMITERS = ("\t", ",", ";", "|")
# A file with a single column has no delimiter, so its commas are text.
_NO_DELIMITER = "\x1f"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
# Fewer quoted cells than this do not show that a spreadsheet quoted them for their commas.
_MIN_COMMA_QUOTED_CELLS = 3


@dataclass(frozen=True)
class TableDialect:
    """How a delimited file is written.

    Attributes:
        header_index: The number of lines before the column names.
        is_raw: Whether quotation marks are text.
        skips_initial_space: Whether spaces after a delimiter are not part of the cell.
    """

    header_index: int
    delimiter: str
    is_raw: bool
    skips_initial_space: bool

    def parse_rows(self, lines: Iterable[str]) -> Iterator[tuple[list[str], int]]:
        """Yield each row's cells, and the number of lines up to its end."""
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.is_raw else csv.QUOTE_MINIMAL,
            skipinitialspace=self.skips_initial_space,
            strict=True,
        )
        return ((cells, reader.line_num) for cells in reader)


def detect_dialect(file: IO[str], path: Path, is_known_name: NameFilter) -> TableDialect | None:
    """Return None for a blank file."""
    head = list(islice(read_lines(file, path), MAX_HEADER_ROW))
    if not any(map(str.strip, head)):
        return None
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header_index, delimiter = _find_header(head, is_known_name)
    file.seek(0)
    is_raw = delimiter == "\t" and _is_raw_tsv(islice(read_lines(file, path), header_index, None), path)
    # A completion's leading space matters, unless the column names have one too.
    skips_initial_space = head[header_index].count(delimiter + " ") == head[header_index].count(delimiter)
    return TableDialect(header_index, delimiter, is_raw, skips_initial_space)


def read_delimited(file: IO[str], path: Path, is_known_name: NameFilter) -> Records:
    dialect = detect_dialect(file, path, is_known_name)
    if dialect is None:
        return
    header_index, delimiter = dialect.header_index, dialect.delimiter
    file.seek(0)
    parsed_rows = dialect.parse_rows(islice(read_lines(file, path), header_index, None))

    def read_rows() -> Iterator[tuple[str, list[str]]]:
        location = f"{path}, line {header_index + 1}"
        try:
            for cells, line_count in parsed_rows:
                yield location, list(map(_mark_decimal_comma, cells)) if delimiter == ";" else cells
                location = f"{path}, line {header_index + line_count + 1}"
        except csv.Error as error:
            cause = (
                ROW_TOO_LARGE if "field limit" in str(error) else f"a quotation mark is misplaced ({error})"
            )
            raise InputError(f"{location}: {cause}") from error

    rows = read_rows()
    yield from read_table(*next(rows), rows)


def _find_header(lines: list[str], is_known_name: NameFilter) -> tuple[int, str]:
    """Return the index of the line of column names, and the delimiter."""
    declared = _SEPARATOR_LINE.fullmatch(lines[0])
    scores = {}
    for index, line in enumerate(lines):
        if index == 0 and declared:
            continue
        for delimiter in (declared[1],) if declared else (_NO_DELIMITER, *_DELIMITERS):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            scores[index, delimiter] = (score_header(cells, is_known_name), -index, len(cells))
    return max(scores, key=scores.__getitem__, default=(0, ","))


def _mark_decimal_comma(cell: str) -> str:
    return DecimalCommaText(cell) if AMBIGUOUS_COMMA.fullmatch(cell) else cell


def _is_raw_tsv(lines: Iterable[str], path: Path) -> bool:
    """Return whether quotation marks are text, as in `"\\t".join(cells)`, rather than CSV quoting."""
    rows = (line.rstrip("\n").split("\t") for line in lines if line.strip())
    header = next(rows)
    if any(name.startswith('"') for name in header):
        return False
    counts: Counter[str] = Counter()
    example = ""
    for cells in rows:
        if len(cells) != len(header):
            if any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells):
                return False  # A quoted cell continues after a tab or a newline.
            continue
        for cell in cells:
            kind = _classify_quoting(cell)
            counts[kind] += 1
            if kind == "quoted comma":
                example = cell
        if _classify_quoting(cells[-1]) == "unclosed" and _continues_quoted_cell(rows, len(header)):
            return False
    if counts["literal quote"] or counts["unclosed"]:
        return True
    if counts["escaped quote"]:
        return False
    if counts["needless quotes"] or counts["bare comma"]:
        return True
    if 0 < counts["quoted comma"] < _MIN_COMMA_QUOTED_CELLS:
        raise InputError(
            f"{path}: the quotation marks in {example!r:.60} may be text or CSV quoting; "
            "save the file as CSV, xlsx or JSON Lines"
        )
    return False


def _continues_quoted_cell(rows: Iterator[list[str]], column_count: int) -> bool:
    """Return whether the next line is too short to be a separate row."""
    return len(next(rows, [""] * column_count)) != column_count


def _classify_quoting(cell: str) -> str:
    if quoted := _QUOTED_CELL.fullmatch(cell):
        if '"' in quoted[1]:
            return "escaped quote"
        return "quoted comma" if "," in quoted[1] else "needless quotes"
    if cell.startswith('"') and '"' not in cell[1:].replace('""', ""):
        return "unclosed"
    if '"' in cell:
        return "literal quote"
    return "bare comma" if "," in cell else "plain"

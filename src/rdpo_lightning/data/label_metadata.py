"""The optional columns that describe a row's label: its rater, its id, its review and a judge's scores."""

import math
from dataclasses import replace

from ..errors import require
from .columns import Columns, list_names
from .values import (
    Record,
    decode_cell,
    format_number,
    get_optional_field,
    is_blank,
    normalize_label,
    parse_list,
    parse_number,
)

# For each option, the column names that are recognized, in order of preference.
_COLUMN_NAMES = {
    "rater": ("rater", "rater_id", "annotator", "annotator_id", "worker", "worker_id", "workerid"),
    "id": ("id", "uid", "uuid", "pair_id", "row_id", "example_id", "sample_id"),
    "reviewed": ("reviewed", "is_reviewed"),
}
_TRUE_LABELS = ("true", "yes", "y", "1")
_FALSE_LABELS = ("false", "no", "n", "0")
# The completion indices of a pair, in ascending order.
IndexPair = tuple[int, int]


def add_metadata_columns(columns: Columns, record: Record) -> Columns:
    """Fill in `rater`, `id` and `reviewed`, where they are unset, from the names in a record."""
    available = record.keys() - columns.get_top_level_names()
    rater, id_, reviewed = (
        getattr(columns, option) or next((name for name in names if name in available), None)
        for option, names in _COLUMN_NAMES.items()
    )
    return replace(columns, rater=rater, id=id_, reviewed=reviewed)


def read_rater(record: Record, name: str | None, is_strict: bool) -> str | None:
    """Return the rater's name. A value that is not text or a number is an error only if `is_strict`."""
    value = get_optional_field(record, name)
    if value is None:
        return None
    if isinstance(value, str):
        return value.strip()
    number = format_number(value)
    require(number or not is_strict, f"'{name}' must name one rater, got {value!r:.60}")
    # pandas stores integers as floats if their column has a blank cell.
    return number.removesuffix(".0") if number else None


def read_id(record: Record, name: str | None) -> str | int | None:
    value = get_optional_field(record, name)
    return value if value is None or isinstance(value, str | int) else format_number(value) or str(value)


def read_review(record: Record, name: str | None, is_strict: bool) -> tuple[bool, frozenset[IndexPair]]:
    """Return whether the whole row is reviewed, and otherwise the pairs that are."""
    value = get_optional_field(record, name)
    review = parse_review(value)
    require(
        review or not is_strict,
        f"'{name}' must be true, false, blank or a list of pairs such as [[0, 2]], got {value!r:.60}",
    )
    return review or (False, frozenset())


def parse_review(value: object) -> tuple[bool, frozenset[IndexPair]] | None:
    """Return the result of `read_review` for a cell, or None if the cell has another meaning."""
    if is_blank(value):
        return False, frozenset()
    if (label := normalize_label(value)) in (*_TRUE_LABELS, *_FALSE_LABELS):
        return label in _TRUE_LABELS, frozenset()
    pairs = decode_cell(value) if isinstance(value, str) else value
    if isinstance(pairs, list) and all(map(_is_index_pair, pairs)):
        return False, frozenset((min(pair), max(pair)) for pair in pairs)
    return None


def _is_index_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(item) is int for item in value)


def read_judge_scores(record: Record, names: list[str] | str | None, count: int) -> list[float] | None:
    """Return a score for each of `count` completions, NaN where blank, or None if all are blank."""
    values = [get_optional_field(record, name) for name in list_names(names)]
    if all(value in (None, []) for value in values):
        return None
    label = "' or '".join(list_names(names))
    if len(values) == 1:
        values = parse_list(values[0], label)
    require(len(values) == count, f"has {count} responses, but {len(values)} values in '{label}'")
    return [math.nan if is_blank(value) else parse_number(value, label) for value in values]

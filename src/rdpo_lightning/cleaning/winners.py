"""The values that could name the other response in a winner column, in the file's own vocabulary."""

import re
from collections import Counter
from contextlib import suppress

from ..data.columns import Columns
from ..data.values import Record, normalize_label, normalize_name, parse_list, parse_number
from .fields import get_raw_field

_OPPOSITE_WORDS = {"a": "b", "first": "second", "left": "right"}
_OPPOSITE_WORDS |= {second: first for first, second in _OPPOSITE_WORDS.items()}


def list_winner_values(
    value: object, record: Record, columns: Columns, winners: Counter[object]
) -> list[object]:
    """Return candidates to replace `value`, the best first. The caller parses them to find a right one.

    Args:
        winners: How often each value occurs in the file's winner column.
    """
    if columns.scale:  # The strength of the preference is kept.
        grade = round(sum(columns.scale) - parse_number(value, str(columns.winner)), 9)
        text = f"{grade + 0.0:.15g}"
        has_comma = isinstance(value, str) and "," in value
        derived = [_convert_like(value, text.replace(".", ",") if has_comma else text)]
    elif columns.labels:
        derived = [_convert_like(value, label) for label in columns.labels]
    else:
        names = columns.completion_names
        cells = [get_raw_field(record, name) for name in names]
        if value in (cells := cells if len(names) > 1 else parse_list(cells[0], names[0])):
            return cells
        column_names = [key for key in record if normalize_name(key) in names]
        derived = [re.sub(r"[A-Z]?[a-z]+|[A-Z]+", _replace_word, str(value)), *column_names]
    known = [item for item, _ in winners.most_common()]
    labels = set(map(normalize_label, derived))
    respelled = [item for item in known if normalize_label(item) in labels]
    others = [] if columns.scale else known
    return [*(item for item in derived if item in winners), *respelled, *derived[:1], *others, *derived[1:]]


def _replace_word(match: re.Match[str]) -> str:
    opposite = _OPPOSITE_WORDS.get(match[0].lower())
    return _match_case(match[0], opposite) if opposite else match[0]


def _match_case(example: str, text: str) -> str:
    if example.isupper():
        return text.upper()
    return text.capitalize() if example[:1].isupper() else text


def _convert_like(example: object, label: str) -> object:
    """Return a normalized label in the type and the case of another value of its column."""
    if isinstance(example, bool):
        return label == "true"
    if isinstance(example, int | float):
        with suppress(ValueError):
            return float(label) if isinstance(example, float) or "." in label else int(label)
    return _match_case(str(example), label)

"""From the decisions about one row to its new record."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ..data.label_metadata import parse_review
from ..data.rows import Row, RowParser
from ..data.values import Record, get_optional_field, is_blank, normalize_keys
from ..errors import InputError, require
from .decisions import Decision
from .fields import replace_field
from .flips import flip_pairs

ConflictPolicy = Literal["error", "skip", "drop"]
DEFAULT_REVIEWED_COLUMN = "reviewed"


@dataclass
class Vocabulary:
    """The values that a file uses, which new values imitate.

    Attributes:
        winners: How often each value occurs in the winner column, except for a completion's text.
        reviews: The values of the reviewed column.
        has_ranked_rows: Whether a row has more than two completions.
    """

    winners: Counter[object] = field(default_factory=Counter)
    reviews: dict[str, object] = field(default_factory=dict)
    has_ranked_rows: bool = False

    def add_row(self, row: Row) -> None:
        columns = row.format.columns
        winner = get_optional_field(row.record, columns.winner)
        if isinstance(winner, str | int | float) and winner not in row.completions:
            self.winners[winner] += 1
        review = get_optional_field(row.record, columns.reviewed)
        if not is_blank(review):
            self.reviews.setdefault(repr(review), review)
        self.has_ranked_rows |= len(row.completions) > 2

    def get_true_value(self) -> object:
        """Return what marks a whole row as reviewed, in the type that the column has."""
        for value in self.reviews.values():
            require(
                parse_review(value),
                f"the file's reviewed column has the value {value!r:.60}, so it has another meaning; "
                "name a new column with --data.columns.reviewed",
            )
        values = sorted(self.reviews.values(), key=lambda value: parse_review(value) != (True, frozenset()))
        if not values:  # A ranked row's reviewed pairs are text, and a Parquet column has one type.
            return "true" if self.has_ranked_rows else True
        if parse_review(values[0]) == (True, frozenset()):
            return values[0]
        return type(values[0])(1) if isinstance(values[0], int | float) else "true"


@dataclass(frozen=True)
class RowOutcome:
    """What becomes of a row.

    Attributes:
        record: None if the row is removed.
        applied: The decisions that the record reflects. The others conflict with the row's other pairs.
    """

    record: Record | None
    applied: list[Decision]


@dataclass(frozen=True)
class RowCleaner:
    parser: RowParser
    vocabulary: Vocabulary
    on_conflict: ConflictPolicy

    def apply_decisions(self, record: Record, row: Row, decisions: list[Decision]) -> RowOutcome:
        """Apply at most one decision for each pair of a row."""
        if outcome := self._apply_exactly(record, row, decisions):
            return outcome
        reviewed = [decision for decision in decisions if decision.is_reviewed]
        # The threshold never costs a reviewed label.
        if (reviewed or row.reviewed_pairs) and (outcome := self._apply_exactly(record, row, reviewed)):
            return outcome
        changes = " and ".join(
            f"{item.action} {list(item.indices)}" for item in decisions if item.action != "keep"
        )
        if len(row.completions) == 2:
            raise InputError(
                f"{row.location}: cannot {changes} in its layout ({row.format.name}); drop it instead"
            )
        require(
            self.on_conflict != "error",
            f"{row.location} compares {len(row.completions)} responses, and cannot {changes} without "
            "changing its other pairs; pass --on_conflict skip to skip such changes, or drop to drop the row",
        )
        if self.on_conflict == "drop":
            return RowOutcome(None, [])
        kept = [decision for decision in reviewed if decision.action == "keep"]
        return RowOutcome(self._mark_reviewed(record, row, row, kept), kept)

    def _apply_exactly(self, record: Record, row: Row, decisions: list[Decision]) -> RowOutcome | None:
        """Return None if the row's layout cannot express the decisions."""
        dropped = {decision.indices for decision in decisions if decision.action == "drop"}
        if dropped:
            pairs = {(i, j) for i, j in row.list_comparisons("all") if row.merits[i] > row.merits[j]}
            return RowOutcome(None, decisions) if dropped == pairs else None
        new_row = row
        if flipped := {decision.indices for decision in decisions if decision.action == "flip"}:
            result = flip_pairs(record, row, flipped, self.parser, self.vocabulary.winners)
            if result is None:
                return None
            record, new_row = result
        return RowOutcome(self._mark_reviewed(record, row, new_row, decisions), decisions)

    def _mark_reviewed(self, record: Record, row: Row, new_row: Row, decisions: list[Decision]) -> Record:
        """Add the reviewed decisions to the reviewed column of `record`, which parses as `new_row`."""
        pairs = row.reviewed_pairs | {decision.indices for decision in decisions if decision.is_reviewed}
        if row.is_reviewed or not pairs:
            return record
        value = self.vocabulary.get_true_value()
        if len(row.completions) > 2:
            is_reordered = new_row.completions != row.completions
            indices = [
                new_row.completions.index(completion) if is_reordered else index
                for index, completion in enumerate(row.completions)
            ]
            new_pairs = {tuple(sorted((indices[first], indices[second]))) for first, second in pairs}
            value = json.dumps(sorted(new_pairs))
        name = row.format.columns.reviewed
        require(
            name or DEFAULT_REVIEWED_COLUMN not in row.record,
            f"the column '{DEFAULT_REVIEWED_COLUMN}' has another use; "
            "name a new one with --data.columns.reviewed",
        )
        name = name or DEFAULT_REVIEWED_COLUMN
        is_task = row.format.name == "Label Studio" and "data" in normalize_keys(record)
        return replace_field(record, f"data.{name}" if is_task else name, value)

"""Writing a copy of a data file with review decisions and an audit's threshold applied."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

from ..configs import locate
from ..data.columns import Columns, list_names
from ..data.formatting import profile_source
from ..data.rows import Row, RowParser
from ..data.sources import DatasetSource, build_name_filter, find_splits
from ..data.values import Record, is_blank
from ..errors import ColumnError, InputError, prefix_errors, require, require_choice
from ..storage.outputs import Outputs
from .decisions import ACTIONS, Decision, read_audit, read_decisions
from .editors import check_output_format, edit_file
from .editors.changes import Changes, RecordChange, list_added_columns
from .flips import describe_preferences
from .rows import ConflictPolicy, RowCleaner, Vocabulary

DEFAULT_THRESHOLD = 0.8
_PARTICIPLES = {"keep": "kept", "flip": "flipped", "drop": "dropped"}
# A record, its row, and the decision about each of its pairs that has one.
DecidedRow = tuple[Record, Row, list[Decision]]


@dataclass(frozen=True)
class CleaningSummary:
    """The result of `clean_labels`.

    Attributes:
        decision_counts: The number of applied review decisions, under "keep", "flip" and "drop".
        threshold_counts: The number of pairs that the threshold changed, under "flip" or "drop".
        conflict_count: The number of pairs whose change their row's other pairs did not allow.
    """

    output: Path
    input_row_count: int
    output_row_count: int
    decision_counts: Counter[str]
    threshold_counts: Counter[str]
    conflict_count: int

    def __str__(self) -> str:
        lines = []
        for label, counts in [("by decision", self.decision_counts), ("by threshold", self.threshold_counts)]:
            if counts:
                items = [f"{counts[action]} {_PARTICIPLES[action]}" for action in ACTIONS if counts[action]]
                lines.append(f"Pairs {label}: {', '.join(items)}")
        if self.conflict_count:
            lines.append(f"Pairs in conflict with their row's other pairs: {self.conflict_count}")
        lines = lines or ["No pair is changed."]
        return "\n".join(
            [*lines, f"Wrote {self.output_row_count} of {self.input_row_count} rows to {self.output}"]
        )


def clean_labels(
    path: str | Path,
    output: str | Path,
    decisions: str | Path | None = None,
    audit: str | Path | None = None,
    threshold: float | None = None,
    action: Literal["drop", "flip"] | None = None,
    on_conflict: ConflictPolicy = "error",
    source: str | None = None,
    columns: Columns | None = None,
    subset: list[str] | str | None = None,
) -> CleaningSummary:
    """Write a copy of a data file in its own format, with wrong labels flipped or dropped.

    Args:
        path: The data file that was audited. It is never changed.
        output: Write the copy to this file, which must have the same extension.
        decisions: Apply this decisions.jsonl, which the audit's review page downloads.
        audit: Also change the pairs that the audit in this directory rates above `threshold`.
        threshold: Change a pair if the probability that its label is wrong is above this value. The default
            is 0.8.
        action: Either "drop" the pairs above `threshold`, which is the default, or "flip" them.
        on_conflict: If a row with more than two completions cannot express its changes, raise an "error",
            "skip" the changes, or "drop" the row.
        source: If a mixture was audited, give the file's name in that mixture.
        columns: The column mapping that was audited.
        subset: The sheets of a workbook, or the keys of a JSON object, that were audited.
    """
    require(decisions or audit, "clean needs --decisions, --audit or both, got neither")
    require(audit or (threshold is None and action is None), "--threshold and --action need --audit")
    threshold = DEFAULT_THRESHOLD if threshold is None else threshold
    require(0 <= threshold <= 1, f"--threshold must be between 0 and 1, got {threshold}")
    require_choice("--action", action or "drop", ("drop", "flip"))
    require_choice("--on_conflict", on_conflict, get_args(ConflictPolicy))
    path, output, columns = locate(path), Path(output).expanduser(), columns or Columns()
    require(
        path.is_file(),
        f"--data.path must be the one data file that was audited, got {path}; "
        "save a hub data set or several files as one file first",
    )
    check_output_format(path, output)
    input_paths, all_decisions = [path], []
    if audit:
        input_paths.append(Path(audit).expanduser() / "pairs.jsonl")
        all_decisions += read_audit(Path(audit).expanduser(), source, threshold, action or "drop")
    if decisions:
        input_paths.append(Path(decisions).expanduser())
        all_decisions += read_decisions(input_paths[-1], source)
    outputs = Outputs("clean", [output], input_paths)

    dataset = find_splits(path, list_names(subset))["train"]
    parser = profile_source(dataset.read_records(columns), columns, lambda _: False, False).build_parser(
        columns
    )
    decided_rows, vocabulary, row_count = _match_decisions(dataset, parser, all_decisions)
    cleaner = RowCleaner(parser, vocabulary, on_conflict)
    changes: Changes = {}
    applied: list[Decision] = []
    for record, row, row_decisions in decided_rows:
        outcome = cleaner.apply_decisions(record, row, row_decisions)
        changes[row.index] = RecordChange(record, outcome.record) if outcome.record else None
        applied += outcome.applied
    output_row_count = row_count - list(changes.values()).count(None)
    require(output_row_count, f"none of the {row_count} rows of {path} would be left")

    content = edit_file(path, output, changes, build_name_filter(columns), dataset.sections)
    with TemporaryDirectory() as directory, prefix_errors(f"cannot write {output} faithfully"):
        temporary_path = Path(directory) / output.name
        temporary_path.write_bytes(content)
        _verify_output(dataset, replace(dataset, shards=[temporary_path]), parser, changes)
    outputs.write({output.name: content})
    return CleaningSummary(
        output,
        row_count,
        output_row_count,
        Counter(str(decision.action) for decision in applied if decision.is_reviewed),
        Counter(str(decision.action) for decision in applied if not decision.is_reviewed),
        sum(len(row_decisions) for *_, row_decisions in decided_rows) - len(applied),
    )


def _match_decisions(
    dataset: DatasetSource, parser: RowParser, decisions: list[Decision]
) -> tuple[list[DecidedRow], Vocabulary, int]:
    """Verify every decision, and return the rows to change, the file's vocabulary and its row count."""
    decisions_by_row: dict[int, list[Decision]] = defaultdict(list)
    for decision in decisions:
        decisions_by_row[decision.row_index].append(decision)
    decided_rows, vocabulary, row_count = [], Vocabulary(), 0
    for row_count, (location, record) in enumerate(dataset.read_records(parser.mapping), start=1):
        row_decisions = decisions_by_row.pop(row_count - 1, [])
        try:
            row = parser.parse(row_count - 1, location, record)
        except InputError as error:
            if row_decisions or isinstance(error, ColumnError):
                raise InputError(f"{location}: {error}") from error
            continue
        vocabulary.add_row(row)
        effective: dict[tuple[int, int], Decision] = {}
        for decision in sorted(row_decisions, key=lambda decision: decision.is_reviewed):
            decision.check_row(row)
            if decision.is_reviewed or (decision.action and not row.is_pair_reviewed(decision.indices)):
                effective[decision.indices] = decision
        if effective:
            decided_rows.append((record, row, list(effective.values())))
    for row_index, (decision, *_) in decisions_by_row.items():
        raise InputError(
            f"{decision.location} is about row {row_index}, but {dataset.name} has {row_count} rows; "
            "pass the file that was audited"
        )
    return decided_rows, vocabulary, row_count


def _verify_output(
    dataset: DatasetSource, output: DatasetSource, parser: RowParser, changes: Changes
) -> None:
    """Read the output as training will, and raise unless every row is as intended."""

    def list_kept_rows() -> Iterator[tuple[str, object, RecordChange | None]]:
        for index, (location, record) in enumerate(dataset.read_records(parser.mapping)):
            if index not in changes or changes[index]:
                yield location, record, changes.get(index)

    added_names = list_added_columns(changes)
    for kept, written in zip_longest(list_kept_rows(), output.read_records(parser.mapping)):
        if kept is None or written is None:
            raise InputError("it would be read with another number of rows")
        (location, expected, change), (_, actual) = kept, written
        ignored_names, is_same_label = added_names, True
        if change:
            rows = [parser.parse(0, location, record) for record in (change.new, actual)]
            labels = [(describe_preferences(row), row.is_reviewed, row.reviewed_pairs) for row in rows]
            expected, is_same_label = change.new, labels[0] == labels[1]
            # A table spells a new number or boolean its own way, so those are compared only as labels.
            ignored_names = added_names + [
                name for name in change.changed_columns if not isinstance(change.new[name], dict | list)
            ]
        require(
            is_same_label and _list_values(expected, ignored_names) == _list_values(actual, ignored_names),
            f"{location} would be read differently; convert the file to JSON Lines or to CSV in UTF-8",
        )


def _list_values(record: object, ignored_names: list[str]) -> list[str] | None:
    """Return a record's values in a comparable form, or None for a malformed record."""
    if not isinstance(record, dict):
        return None
    values = (value for name, value in record.items() if name not in ignored_names and not is_blank(value))
    return [json.dumps(value, sort_keys=True, default=str) for value in values]

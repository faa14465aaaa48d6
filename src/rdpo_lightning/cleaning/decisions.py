"""What to do with each pair, from a review's decisions and from an audit's probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..data.rows import Row
from ..data.sources import read_records
from ..data.values import Record
from ..errors import InputError, prefix_errors, require, require_choice

Action = Literal["keep", "flip", "drop"]
ACTIONS: tuple[Action, ...] = ("keep", "flip", "drop")


@dataclass(frozen=True, slots=True)
class Decision:
    """One line of `decisions.jsonl` or of an audit's `pairs.jsonl`.

    Attributes:
        location: Its file and line.
        row_index: The row in the data file.
        indices: The chosen and the rejected completion.
        action: None for an audited pair at or below the threshold, which is only verified.
        is_reviewed: Whether a reviewer decided, instead of the threshold.
    """

    location: str
    row_index: int
    indices: tuple[int, int]
    pair_hash: str
    action: Action | None
    is_reviewed: bool

    def check_row(self, row: Row) -> None:
        """Raise unless the row has this pair's texts and label."""
        chosen, rejected = self.indices
        require(
            max(self.indices) < len(row.completions) and row.hash_pair(chosen, rejected) == self.pair_hash,
            f"{self.location}: its pair_hash does not match {row.location}; pass the file and the "
            "--data.columns options that were audited",
        )
        require(
            row.merits[chosen] > row.merits[rejected],
            f"{self.location}: response {chosen} is no longer preferred to response {rejected} in "
            f"{row.location}; pass the file that was audited, without --data.corruption",
        )


def read_decisions(path: Path, source: str | None) -> list[Decision]:
    """Return a review's decisions, each once. In a mixture, `source` selects those of one source."""
    decisions: dict[tuple[int, tuple[int, int]], Decision] = {}
    for location, line in _read_lines(path, source):
        with prefix_errors(location):
            require_choice("'decision'", line.get("decision"), ACTIONS)
            decision = _parse_line(location, line, line["decision"], is_reviewed=True)
            earlier = decisions.setdefault((decision.row_index, decision.indices), decision)
            require(
                (earlier.action, earlier.pair_hash) == (decision.action, decision.pair_hash),
                f"contradicts {earlier.location} about the same pair; remove one of them",
            )
    return list(decisions.values())


def read_audit(directory: Path, source: str | None, threshold: float, action: Action) -> list[Decision]:
    """Return every audited pair, with `action` for those whose `p_wrong` is above `threshold`."""
    path = directory / "pairs.jsonl"
    require(path.is_file(), f"--audit must be the --output directory of `rdpo audit`, but {path} is missing")
    decisions = []
    for location, line in _read_lines(path, source):
        with prefix_errors(location):
            require("pair_hash" in line, "has no 'pair_hash'; run `rdpo audit` again with this version")
        require(
            isinstance(line.get("p_wrong"), int | float),
            f"--audit {directory} is uninformative: it has no probabilities to compare with --threshold; "
            "review its pairs in report.html, and pass --decisions alone",
        )
        with prefix_errors(location):
            decisions.append(
                _parse_line(location, line, action if line["p_wrong"] > threshold else None, False)
            )
    return decisions


def _read_lines(path: Path, source: str | None) -> Iterator[tuple[str, Record]]:
    """Yield the location and the object of each line that is about `source`."""
    require(path.is_file(), f"no such file: {path}")
    other_sources: dict[str, None] = {}
    has_source = False
    for location, line in read_records(path):
        if isinstance(line, InputError):
            raise InputError(f"{location}: {line}")
        require(isinstance(line, dict), f"{location}: expected an object, got {type(line).__name__}")
        if line.get("source") == source:
            has_source = True
            yield location, line
        else:
            other_sources[str(line.get("source") or "unset")] = None
    require(
        not other_sources or (has_source and source),
        f"--source must be {' or '.join(other_sources)} for {path}, got {source or 'none'}",
    )


def _parse_line(location: str, line: Record, action: Action | None, is_reviewed: bool) -> Decision:
    row_name = "source_row" if line.get("source") else "row"
    row_index, indices, pair_hash = (line.get(name) for name in (row_name, "responses", "pair_hash"))
    if not (isinstance(row_index, int) and _is_index(row_index)):
        raise InputError(f"'{row_name}' must be a row index, got {row_index!r:.60}")
    if not (isinstance(indices, list) and len(indices) == 2 and all(map(_is_index, indices))):
        raise InputError(f"'responses' must be two indices such as [0, 1], got {indices!r:.60}")
    if not isinstance(pair_hash, str):
        raise InputError(f"'pair_hash' must be the text from the audit's pairs.jsonl, got {pair_hash!r:.60}")
    return Decision(location, row_index, (indices[0], indices[1]), pair_hash, action, is_reviewed)


def _is_index(value: object) -> bool:
    return type(value) is int and value >= 0

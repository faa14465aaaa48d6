"""Decisions and audits about a data file, as `rdpo audit` and its page write them."""

from pathlib import Path

from rdpo_lightning import Columns, InputError, clean_labels
from rdpo_lightning.data.rows import RowParser
from rdpo_lightning.data.sources import find_splits

from .rows import write_rows


def list_pairs(path, columns=None):
    """Return a line of pairs.jsonl for each comparison that is not a tie."""
    parser, pairs = RowParser(columns or Columns()), []
    for index, (location, record) in enumerate(find_splits(path)["train"].read_records(columns)):
        try:
            row = parser.parse(index, location, record)
        except InputError:
            continue
        pairs += [
            {
                "row": index,
                "responses": list(indices),
                "pair_hash": row.hash_pair(*indices),
                "reviewed": row.is_pair_reviewed(indices),
            }
            for indices in row.list_comparisons("all")
            if row.merits[indices[0]] > row.merits[indices[1]]
        ]
    return pairs


def write_audit(path, probabilities, columns=None):
    Path("audit").mkdir(exist_ok=True)
    pairs = zip(list_pairs(path, columns), probabilities, strict=True)
    write_rows(Path("audit/pairs.jsonl"), [pair | {"p_wrong": probability} for pair, probability in pairs])
    return "audit"


def write_decisions(path, actions, columns=None):
    """`actions` has one item for each pair of `list_pairs`. None leaves the pair undecided."""
    pairs = zip(list_pairs(path, columns), actions, strict=True)
    return write_rows(
        Path("decisions.jsonl"), [pair | {"decision": action} for pair, action in pairs if action]
    )


def apply_decisions(path, actions, columns=None, **options):
    """Return the path of the cleaned file."""
    decisions = write_decisions(path, actions, columns)
    return clean_labels(path, f"clean-{path}", decisions, columns=columns, **options).output


def flip_by_threshold(path, flags, columns=None):
    """Return the path of a file with the flagged pairs flipped, and no review recorded."""
    audit = write_audit(path, list(map(float, flags)), columns)
    return clean_labels(path, f"flip-{path}", audit=audit, action="flip", columns=columns).output

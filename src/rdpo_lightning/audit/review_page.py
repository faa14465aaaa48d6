"""`report.html`: which pairs it embeds, and the values of its template."""

import json
from typing import TYPE_CHECKING

from ..data.values import Record
from ..reports.pages import render_page, render_png
from .clean_command import PLACEHOLDER_PATH, build_clean_command, get_data_file
from .plot import plot_separate_panels

if TYPE_CHECKING:
    from .audit import Audit

MAX_PAGE_PAIRS = 10_000
MAX_PAGE_CHARACTERS = 15_000_000
MAX_PAGE_RATERS = 200
# The fields of a line of decisions.jsonl, besides `decision`.
_IDENTITY_KEYS = ("row", "source", "source_row", "responses", "id", "pair_hash")


def rank_page_pairs(audit: Audit) -> list[int]:
    """Return at most `MAX_PAGE_PAIRS` positions in `audit.pairs`, by their best rank in any of the orders."""
    columns = ["p_wrong", "review_value", "uncertainty"] if audit.labels.informative else ["uncertainty"]
    best_ranks = audit.pairs[columns].rank(method="first", ascending=False).min(axis=1)
    return best_ranks.to_numpy().argsort(kind="stable")[:MAX_PAGE_PAIRS].tolist()


def render_review_page(audit: Audit, records: dict[int, Record]) -> bytes:
    """Render the page with as many of `records` as fit in `MAX_PAGE_CHARACTERS`. No text is abbreviated.

    Args:
        records: Lines of `pairs.jsonl` by their position in `audit.pairs`, as `rank_page_pairs` orders them.
    """
    indices, character_count = [], 0
    for index, record in records.items():
        if character_count >= MAX_PAGE_CHARACTERS:
            break
        indices.append(index)
        character_count += sum(len(record[key]) for key in ("prompt", "chosen", "rejected"))
    source = audit.data.get_preference_source(audit.role)
    return render_page(
        "audit.html",
        "review.js",
        audit=audit,
        name=audit.data.sources[audit.role].name,
        dataset=audit.data.datasets[audit.role],
        dataset_hash=source.compute_hash(),
        plots={name: render_png(figure, dpi=160) for name, figure in plot_separate_panels(audit).items()},
        styles=audit.styles.to_dict("records"),
        raters=audit.raters.head(MAX_PAGE_RATERS).to_dict("records"),
        pairs=[_convert_to_page_pair(records[index]) for index in sorted(indices)],
        omitted_pairs=audit.pairs.reset_index(drop=True).drop(indices),
        commands=[
            (part.source.name, get_data_file(part), build_clean_command(part)) for part in source.parts
        ],
        placeholder_path=PLACEHOLDER_PATH,
    )


def _convert_to_page_pair(record: Record) -> Record:
    """JavaScript rounds integers above 2^53, so the script gets the id and the identity as text."""
    identity = json.dumps({key: record[key] for key in _IDENTITY_KEYS if key in record})
    return record | {"identity": identity, "id": None if record["id"] is None else str(record["id"])}

"""An audit's results as JSON values."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from ..data.values import Record
from .texts import iterate_pair_texts

if TYPE_CHECKING:
    from .audit import Audit

_RATE_KEYS = ("error_rate", "error_interval", "noise_rate", "noise_interval")


def convert_to_records(table: pd.DataFrame) -> list[Record]:
    """Return the rows of `table`, with None for NaN, which JSON does not have."""
    return [
        {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in row.items()}
        for row in table.to_dict("records")
    ]


def iterate_pair_records(audit: Audit) -> Iterator[Record]:
    """Yield the lines of `pairs.jsonl`, in the order of `audit.pairs`."""
    texts = iterate_pair_texts(audit.data, audit.role, audit.pairs)
    for record, text in zip(convert_to_records(audit.pairs), texts, strict=True):
        yield record | text._asdict()


def build_summary(audit: Audit) -> Record:
    """Return the content of `summary.json`. The rates of an uninformative audit are None."""
    labels = audit.labels
    return {
        "source": audit.data.sources[audit.role].name,
        "pairs": len(audit.pairs),
        "dropped": audit.data.datasets[audit.role].dropped,
        "informative": labels.informative,
        "agreement": labels.agreement,
        **{key: getattr(labels, key) if labels.informative else None for key in _RATE_KEYS},
        "auroc": audit.auroc if labels.informative else None,
        "styles": convert_to_records(audit.styles),
        "raters": convert_to_records(audit.raters),
    }

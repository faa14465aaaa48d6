"""The text of audited pairs, read again from the data."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ..data.messages import format_content
from ..datamodules.preference import PreferenceDataModule


class PairText(NamedTuple):
    """What the data file has for one pair. `id` is the user's own, and `pair_hash` is `Row.hash_pair`."""

    id: str | int | None
    prompt: str
    chosen: str
    rejected: str
    pair_hash: str


def iterate_pair_texts(data: PreferenceDataModule, role: str, pairs: pd.DataFrame) -> Iterator[PairText]:
    """Yield the text of each of `pairs`, in order."""
    rows = data.read_rows(set(pairs.row), role) if len(pairs) else {}
    for row_index, completion_indices in zip(pairs.row, pairs.responses, strict=True):
        row = rows[row_index]
        contents = [row.prompt, *(row.completions[index] for index in completion_indices)]
        prompt, chosen, rejected = (format_content(content, with_roles=True) for content in contents)
        yield PairText(row.id, prompt, chosen, rejected, row.hash_pair(*completion_indices))


def read_pair_texts(data: PreferenceDataModule, role: str, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the `prompt`, `chosen` and `rejected` of `pairs`, with the same index."""
    texts = [(text.prompt, text.chosen, text.rejected) for text in iterate_pair_texts(data, role, pairs)]
    return pd.DataFrame(texts, pairs.index, ["prompt", "chosen", "rejected"])

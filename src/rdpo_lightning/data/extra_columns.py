"""Token spans that an objective needs the log-probability of, besides a pair's two completions.

Each is a further record in the table of completions, so packing, the reference's cache and evaluation treat
it like any other. It belongs to the pair, so a completion that pairs share can have several prefixes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ..objectives import ExtraColumn
from .split import Split


def add_extra_columns(split: Split, names: Sequence[ExtraColumn]) -> Split:
    """Return a split that scores these columns after each pair's completions."""
    for name in names:
        records = _build_prompts(split) if name == "prompt" else _build_shared_prefixes(split)
        records["hash"] = [
            xxh3_64_intdigest(split.token_ids[start : start + length].tobytes())
            for start, length in records[["start", "length"]].tolist()
        ]
        split = replace(
            split,
            completions=np.concatenate([split.completions, records]),
            extra_indices=split.extra_indices | {name: len(split.completions) + np.arange(len(records))},
        )
    return split


def _build_shared_prefixes(split: Split) -> NDArray:
    """Return [pairs] records of the longer completion, up to as many scored tokens as the shorter one has."""
    lengths = split.get_completion_field("scored_length")
    records = split.completions[split.examples["completions"][np.arange(len(split)), lengths.argmax(1)]]
    records["scored_length"] = lengths.min(1)
    records["length"] = [
        np.flatnonzero(split.token_ids[start : start + length] >= 0)[scored_length - 1] + 1
        for start, length, scored_length in records[["start", "length", "scored_length"]].tolist()
    ]
    return records


def _build_prompts(split: Split) -> NDArray:
    """Return [pairs] records of the prompt as a completion of its first token."""
    records = split.completions[split.examples["completions"][:, 0]]
    records["scored_length"] = records["prompt_length"] - 1
    # A record cannot be empty, so a prompt of one token is its own completion, with a `scored_length` of 0.
    records["start"] = records["prompt_start"] + (records["scored_length"] > 0)
    records["length"] = records["scored_length"].clip(min=1)
    records["prompt_length"] = 1
    # Evaluation sorts by this key, and `limit_val_batches` needs a pair's columns in adjacent batches.
    records["prompt_hash"] ^= 1
    return records

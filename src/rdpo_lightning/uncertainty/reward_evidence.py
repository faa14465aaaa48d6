"""A reward model's scores of a split's pairs, as outside evidence about their labels."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..data.formatting import Formatting
from ..data.rows import Row
from ..data.split import Split
from ..distributed.device import DeviceContext
from ..generation.reward_scorer import RewardScorer
from ..storage.cache import Cache
from ..storage.hashing import hash_bytes

_SCORE_FILE = "scores.safetensors"


def load_reward_scorer(name: str | Path, option: str, trust_remote_code: bool = False) -> RewardScorer:
    """Return the scorer of a model with one output, or with a class named "positive"."""
    return RewardScorer(name, None, f'the class "positive" of {option}', trust_remote_code)


def score_pairs(
    scorer: RewardScorer,
    split: Split,
    read_rows: Callable[[], dict[int, Row]],
    formatting: Formatting,
    cache: Cache,
    device_context: DeviceContext,
) -> Tensor:
    """Return [pairs, 2] scores, from the cache if possible. `read_rows` returns the split's rows by index."""
    # The reward model reads whole texts, so completions that are equal once truncated are still distinct.
    keys = torch.from_numpy(split.get_completion_field("untruncated_hash").astype("int64"))
    prompt_ids = torch.from_numpy(split.examples["prompt_id"].copy())[:, None].expand_as(keys)
    distinct_keys, inverse = (
        torch.stack([prompt_ids, keys], -1).view(-1, 2).unique(dim=0, return_inverse=True)
    )
    is_conversational = formatting.template != "plain"

    def write(directory: Path) -> None:
        first_indices = inverse.new_zeros(len(distinct_keys))
        first_indices.scatter_reduce_(0, inverse, torch.arange(len(inverse)), "amin", include_self=False)
        rows = read_rows()
        row_indices = split.examples["row"][first_indices.numpy() // 2]
        completion_indices = split.get_completion_field("index_in_row").ravel()[first_indices.numpy()]
        exchanges = [
            rows[row_index].with_completions([rows[row_index].completions[completion_index]])
            for row_index, completion_index in zip(row_indices, completion_indices, strict=True)
        ]
        scores = scorer.score(exchanges, device_context, is_conversational)
        save_file({"scores": scores.float().cpu()}, directory / _SCORE_FILE)

    key = [scorer.loader.get_revision(), hash_bytes(distinct_keys.numpy().tobytes()), is_conversational]
    key += [str(device_context.dtype), device_context.device.type]
    tensors = cache.load_or_build("rewards", key, write, lambda directory: load_file(directory / _SCORE_FILE))
    return tensors["scores"][inverse].view(-1, 2)

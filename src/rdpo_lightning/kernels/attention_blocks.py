"""A packed row's attention mask, as blocks of queries with the keys that they can see."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..distributed.device import copy_to_device

# A block skips the keys after it, and its scores stay in the CPU cache.
CPU_QUERIES_PER_BLOCK = 128
GPU_QUERIES_PER_BLOCK = 512


@dataclass(frozen=True)
class AttentionBlock:
    """Consecutive queries, and the keys that any of them can see.

    Attributes:
        key_slices: The slices of the row that hold those keys.
        masks: Slices of the gathered keys, each with its additive fp32 [queries, 1, keys] mask. Keys that
            every query sees have no mask, which keeps a row's masks linear in its length.
    """

    query_slice: slice
    key_slices: list[slice]
    masks: list[tuple[slice, Tensor]]

    def gather_keys(self, values: Tensor) -> Tensor:
        """Select [..., keys, head_dim] from [..., row, head_dim]."""
        chunks = [values[..., key_slice, :] for key_slice in self.key_slices]
        return torch.cat(chunks, -2) if len(chunks) > 1 else chunks[0]


def get_attention_blocks(
    sequence_bounds: Tensor, window: int | None, device: torch.device
) -> list[AttentionBlock]:
    """Return the blocks for `TreeAttentionMetadata.sequence_bounds`. All layers share the result."""
    if not len(sequence_bounds):
        raise ValueError("blocked attention needs sequence_bounds, but this row was padded for a CUDA graph")
    block_size = CPU_QUERIES_PER_BLOCK if device.type == "cpu" else GPU_QUERIES_PER_BLOCK
    return _build_blocks(sequence_bounds.numpy().tobytes(), window, device, block_size)


@lru_cache(maxsize=4)
def _build_blocks(
    bounds_bytes: bytes, window: int | None, device: torch.device, block_size: int
) -> list[AttentionBlock]:
    bounds = np.frombuffer(bounds_bytes, np.int64).reshape(-1, 4)
    visible_ranges = _compute_visible_ranges(bounds, window)
    # On a GPU a kernel launch costs more than masked scores, so there a block may span trees.
    tree_starts = np.unique(bounds[:, 0]).tolist() if device.type == "cpu" else [0]
    blocks = []
    for start, end in pairwise([*tree_starts, len(visible_ranges)]):
        block_count = -((start - end) // block_size)
        edges = (start + (end - start) * index // block_count for index in range(block_count + 1))
        blocks += [
            _build_block(visible_ranges[first:last], first, block_size // 4, device)
            for first, last in pairwise(edges)
        ]
    return blocks


def _compute_visible_ranges(bounds: NDArray, window: int | None) -> NDArray:
    """Return [row, 4]: each query's range of keys in its prompt, and its range in its sequence."""
    prefix_start, prefix_end, start, _ = bounds.repeat(bounds[:, 3] - bounds[:, 2], axis=0).T
    end = np.arange(len(start)) + 1
    if window:
        prefix_start = np.maximum(prefix_start, prefix_end - window + end - start)
        start = np.maximum(start, end - window)
    return np.column_stack([prefix_start, prefix_end, start, end])


def _build_block(visible_ranges: NDArray, first: int, min_gap: int, device: torch.device) -> AttentionBlock:
    prefix_start, prefix_end, start, end = visible_ranges.T[:, :, None]
    first_key = int(min(prefix_start.min(), start.min()))
    keys = np.arange(first_key, end.max())
    is_visible = (prefix_start <= keys) & (keys < prefix_end) | (start <= keys) & (keys < end)
    key_slices = _find_true_runs(is_visible.any(0), min_gap)
    is_visible = np.hstack([is_visible[:, key_slice] for key_slice in key_slices])
    masks = []
    for mask_slice in _find_true_runs(~is_visible.all(0), min_gap):
        flags = copy_to_device(torch.from_numpy(is_visible[:, None, mask_slice].copy()), device)
        masks.append((mask_slice, torch.where(flags, 0.0, -torch.inf)))
    return AttentionBlock(
        slice(first, first + len(visible_ranges)),
        [slice(first_key + key_slice.start, first_key + key_slice.stop) for key_slice in key_slices],
        masks,
    )


def _find_true_runs(flags: NDArray, min_gap: int) -> list[slice]:
    """Return slices that cover every true flag. A gap of up to `min_gap` is not worth a further kernel."""
    indices = np.flatnonzero(flags)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > min_gap + 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]

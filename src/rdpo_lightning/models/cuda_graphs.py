"""Replaying a model's blocks as CUDA graphs, on rows that are padded to a few sizes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from transformers import PreTrainedModel

from ..data.packing import PackedBatch, TreeAttentionMetadata
from ..distributed.device import copy_to_device, get_autocast_dtype
from .forward_paths import run_packed_row

_SEQUENCE_MULTIPLE = 64
# The padding keys are divided among at least this many sequences, so that none is long.
_MIN_PADDING_SEQUENCES = 16
_LENGTHS_PER_OCTAVE = 8
_MIN_LENGTH_STEP = 256
_MIN_MAX_SEQLEN = 1024


class RowShape(NamedTuple):
    """Everything about a row that a graph is specific to."""

    row_length: int
    sequence_count: int
    key_count: int
    max_seqlen: int


def pad_row(batch: PackedBatch) -> tuple[RowShape, tuple[Tensor, ...]]:
    """Append padding sequences, which no token of the batch attends to.

    Returns the shape, and the padded `input_ids`, `position_ids`, `cu_seqlens_q`, `cu_seqlens_k` and
    `key_indices`. Every key belongs to a sequence, since the kernel would leave its gradient unwritten.
    """
    metadata, token_count = batch.attention, len(batch.input_ids)
    sequence_count, key_count = len(metadata.sequence_bounds), len(metadata.key_indices)
    padding_count = _round_up(sequence_count + _MIN_PADDING_SEQUENCES, _SEQUENCE_MULTIPLE) - sequence_count
    length_step = max(2 ** (token_count.bit_length() - 1) // _LENGTHS_PER_OCTAVE, _MIN_LENGTH_STEP)
    row_length = _round_up(token_count + padding_count, length_step)
    padded_key_count = _round_up(key_count + row_length - token_count, row_length // 2)

    def split_evenly(start: int, end: int) -> np.ndarray:
        return start + np.arange(1, padding_count + 1) * (end - start) // padding_count

    query_ends = split_evenly(token_count, row_length)
    extra_key_count = padded_key_count - key_count - (row_length - token_count)
    key_ends = split_evenly(0, extra_key_count) + query_ends - token_count + key_count
    longest = max(metadata.max_seqlen_k, int(np.diff(key_ends, prepend=key_count).max()), _MIN_MAX_SEQLEN)
    query_tail, key_tail = (
        copy_to_device(torch.from_numpy(ends.astype(np.int32)), batch.input_ids.device)
        for ends in (query_ends, key_ends)
    )
    shape = RowShape(
        row_length, sequence_count + padding_count, padded_key_count, 2 ** (longest - 1).bit_length()
    )
    return shape, (
        F.pad(batch.input_ids, (0, row_length - token_count)),
        F.pad(batch.position_ids, (0, row_length - token_count)),
        torch.cat([metadata.cu_seqlens_q, query_tail]),
        torch.cat([metadata.cu_seqlens_k, key_tail]),
        F.pad(metadata.key_indices, (0, padded_key_count - key_count)),
    )


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class PaddedBackbone(nn.Module):
    """Maps the tensors of `pad_row` to [row, hidden size] final hidden states."""

    def __init__(self, model: PreTrainedModel, metadata: TreeAttentionMetadata, max_seqlen: int) -> None:
        super().__init__()
        self.model = model
        # Without bounds the blocked kernel raises. Its masks could not be replayed for another row.
        self._metadata = replace(
            metadata, max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen, sequence_bounds=torch.empty(0, 4)
        )

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        key_indices: Tensor,
    ) -> Tensor:
        metadata = replace(
            self._metadata, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, key_indices=key_indices
        )
        return run_packed_row(self.model, input_ids, position_ids, metadata)


class GraphedBackbone:
    """Captures a forward and a backward graph for each `RowShape` on first use. They share one memory pool.

    A forward pass must therefore be followed by its backward pass before the next one starts.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._pool = torch.cuda.graph_pool_handle()
        self._backbones: dict[RowShape, nn.Module] = {}
        self._parameters = [
            parameter for parameter in model.base_model.parameters() if parameter.requires_grad
        ]

    def compute_hidden_states(self, batch: PackedBatch) -> Tensor:
        """Return the [scored tokens, hidden size] final hidden states that predict `batch.target_ids`."""
        shape, inputs = pad_row(batch)
        if shape not in self._backbones:
            backbone = PaddedBackbone(self._model, batch.attention, shape.max_seqlen)
            with torch.autocast("cuda", get_autocast_dtype(batch.input_ids.device), cache_enabled=False):
                torch.cuda.make_graphed_callables(backbone, inputs, allow_unused_input=True, pool=self._pool)
            self._backbones[shape] = backbone
        hidden_states = self._backbones[shape](*inputs)
        hidden_states.register_hook(self._allocate_gradients)
        return hidden_states.index_select(0, batch.predictor_indices)

    def _allocate_gradients(self, _output_gradient: Tensor) -> None:
        """Otherwise autograd would adopt the graph's buffer as `grad`, which the next replay overwrites."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

"""Running a batch without packing: as rows of prompt and completion, sorted by length and right-padded.

A causal model does not read the padding, so it needs no attention mask, and can use its fused kernels.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
lazy from torch.distributed.fsdp import FSDPModule
lazy from transformers import PreTrainedModel

from ..data.packing import PackedBatch, list_tree_boundaries
from ..distributed.collectives import all_reduce_on_host
from ..distributed.device import copy_to_device
from ..internals.transformers import skip_packed_sequence_detection
from ..kernels.logps import gather_target_logps
from .architecture import get_output_head, get_text_backbone, is_reward_model

# The padding tokens that one pass may have. They cost about as much as a further pass would.
CPU_MAX_PADDING = 64
GPU_MAX_PADDING = 2048
# One row of the first two tokens. Some recurrent layers take a single token for a decoding step.
_PLACEHOLDER_LENGTH = 2


@dataclass(frozen=True)
class PaddingMode:
    """What the probe has shown to give the results of the model's forward method on one sequence.

    Attributes:
        allows_padding: Whether a pass may have several rows.
        defers_head: Whether the head may run afterwards, on the scored tokens alone.
        length_threshold: Rows up to this length never share a pass with longer ones, whose position encoding
            differs.
    """

    allows_padding: bool = False
    defers_head: bool = False
    length_threshold: float = math.inf


class PaddedPass(NamedTuple):
    """One call of the model.

    Attributes:
        token_indices: [rows, length] each token's index in the packed row.
        token_mask: [rows, length] False for padding.
    """

    token_indices: Tensor
    token_mask: Tensor


_current_pass: ContextVar[PaddedPass | None] = ContextVar("current_pass", default=None)


def get_current_pass() -> PaddedPass | None:
    """Return the pass that a layer is computing or recomputing, or None if the batch is packed."""
    return _current_pass.get()


@contextmanager
def enter_pass(padded_pass: PaddedPass | None) -> Iterator[None]:
    token = _current_pass.set(padded_pass)
    try:
        yield
    finally:
        _current_pass.reset(token)


def group_by_length(lengths: Sequence[int], max_padding: int, mode: PaddingMode) -> list[list[int]]:
    """Return each pass's indices into `lengths`, the longest first."""
    groups: list[list[int]] = []
    padded_length = padding_count = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padding_count += padded_length - lengths[index]
        crosses_threshold = lengths[index] <= mode.length_threshold < padded_length
        if not (groups and mode.allows_padding) or padding_count > max_padding or crosses_threshold:
            groups.append([])
            padded_length, padding_count = lengths[index], 0
        groups[-1].append(index)
    return groups


def plan_passes(batch: PackedBatch, mode: PaddingMode) -> tuple[list[PaddedPass], Tensor]:
    """Return the passes, and [scored tokens] indices of the predictors among all the passes' tokens."""
    device = batch.input_ids.device
    sequences = [
        np.r_[prompt_start : boundaries[0], start:end]
        for prompt_start, *boundaries in list_tree_boundaries(batch.attention.tree_lengths)
        for start, end in pairwise(boundaries)
    ]
    max_padding = CPU_MAX_PADDING if device.type == "cpu" else GPU_MAX_PADDING
    passes, sequence_offsets, token_count = [], np.empty(len(sequences), np.int64), 0
    for group in group_by_length(list(map(len, sequences)), max_padding, mode):
        token_indices = np.full((len(group), len(sequences[group[0]])), -1, np.int64)
        for row, index in zip(token_indices, group, strict=True):
            row[: len(sequences[index])] = sequences[index]
            sequence_offsets[index] = token_count
            token_count += len(row)
        passes.append(_build_pass(token_indices, device))
    offsets = copy_to_device(torch.from_numpy(sequence_offsets), device)
    return passes, offsets[batch.target_completions] + batch.position_ids[batch.predictor_indices]


def run_unpacked(
    model: PreTrainedModel, batch: PackedBatch, mode: PaddingMode
) -> tuple[Tensor | None, Tensor]:
    """Return [scored tokens] log-probabilities, and [scored tokens, hidden size] final hidden states.

    The former are None if the head is still to be applied.
    """
    passes, predictor_indices = plan_passes(batch, mode)
    if dist.is_initialized() and any(isinstance(module, FSDPModule) for module in model.modules()):
        # Each pass gathers the blocks, so every rank must make the same number, forward and backward.
        pass_count = int(all_reduce_on_host(torch.tensor(len(passes)), dist.ReduceOp.MAX))
        placeholder = _build_pass(np.full((1, _PLACEHOLDER_LENGTH), -1, np.int64), batch.input_ids.device)
        passes += [placeholder] * (pass_count - len(passes))
    token_counts = [padded_pass.token_indices.numel() for padded_pass in passes]
    target_ids = batch.target_ids.new_zeros(sum(token_counts)).scatter(0, predictor_indices, batch.target_ids)
    hidden_states, logps = [], []
    for padded_pass, pass_target_ids in zip(passes, target_ids.split(token_counts), strict=True):
        input_ids = batch.input_ids[padded_pass.token_indices]
        with enter_pass(padded_pass), skip_packed_sequence_detection():
            if mode.defers_head:
                pass_states = get_text_backbone(model)(input_ids=input_ids, use_cache=False)[0]
            else:
                logits, pass_states = _run_with_head(model, input_ids)
                if not is_reward_model(model):  # Its logits are pooled, so its head is always deferred.
                    logps.append(gather_target_logps(logits.flatten(0, 1), pass_target_ids))
        hidden_states.append(pass_states.flatten(0, 1))
    return (
        torch.cat(logps).index_select(0, predictor_indices) if logps else None,
        torch.cat(hidden_states).index_select(0, predictor_indices),
    )


def _build_pass(token_indices: np.ndarray, device: torch.device) -> PaddedPass:
    """An index of -1 marks padding, which repeats the packed row's first token."""
    indices = copy_to_device(torch.from_numpy(token_indices), device)
    return PaddedPass(indices.clamp(min=0), indices >= 0)


def _run_with_head(model: PreTrainedModel, input_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the model's [rows, length, vocabulary] logits, and the input of its head."""
    head_inputs: list[Tensor] = []
    with get_output_head(model).register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
        logits = model(input_ids=input_ids, use_cache=False).logits
    return logits, head_inputs[0]

"""Tree attention as plain matrix multiplications on blocks of queries, on any device and in any precision.

On a CPU this is faster than torch's fused kernel, whose backward pass is slow in bf16.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..internals.torch import backpropagate_softmax
from .attention_blocks import AttentionBlock, get_attention_blocks

# A block with more keys has its probabilities recomputed, so that memory stays linear in the length.
MAX_SAVED_KEYS = 512


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequence_bounds: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    dtype: torch.dtype,
    sinks: Tensor | None = None,
) -> Tensor:
    """Map [1, heads or kv heads, row, head_dim] inputs to [1, row, heads, head_dim] in `dtype`."""
    if torch.compiler.is_compiling():
        return _run_forward_operator(query, key, value, sequence_bounds, scale, window, softcap, dtype, sinks)
    kernel = _Kernel(get_attention_blocks(sequence_bounds, window, value.device), scale, softcap, sinks)
    return _EagerAttention.apply(query, key, value, sinks, kernel, dtype)


def normalize_scores(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax over the last dimension, in whose denominator each sink is one more score."""
    probabilities = scores.softmax(-1)
    if sinks is None:
        return probabilities
    return probabilities * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)


@dataclass(frozen=True)
class _Kernel:
    """The two passes, on the results of `prepare_inputs`."""

    blocks: list[AttentionBlock]
    scale: float
    softcap: float | None
    sinks: Tensor | None

    def prepare_inputs(
        self, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return grouped fp32 queries, [kv heads, row, head_dim] fp32 keys, and such values in `dtype`."""
        query = _group_heads(query.transpose(1, 2), key.shape[1], torch.float32)
        key = key[0].float().contiguous()
        if value.dtype != dtype and not self.softcap and self.sinks is None:
            # In a block that is kept in fp32, the keys share a large offset. The softmax ignores it, but
            # rounding in the backward pass would not.
            key = key - key.mean(1, keepdim=True)
        return query, key, value[0].to(dtype).contiguous()

    def run_forward(
        self, query: Tensor, key: Tensor, value: Tensor, max_saved_keys: int
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the output, and the probabilities of each block that has at most `max_saved_keys`."""
        outputs, saved_probabilities = [], []
        with torch.autocast(value.device.type, enabled=False):
            for block in self.blocks:
                probabilities = self._compute_probabilities(block, query, key, value.dtype)
                outputs.append(torch.bmm(probabilities, block.gather_keys(value)))
                is_saved = probabilities.shape[2] <= max_saved_keys and not self.softcap
                saved_probabilities.append(probabilities if is_saved else None)
        return _ungroup_heads(outputs, query.shape[2]), saved_probabilities

    def run_backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        saved_probabilities: list[Tensor | None],
        output_gradient: Tensor,
    ) -> list[Tensor]:
        """Return the gradients of the query, key, value and any sinks that `compute_attention` was given."""
        rounded_query, rounded_key = query.to(value.dtype), key.to(value.dtype)
        output_gradient = _group_heads(output_gradient, len(key), value.dtype)
        query_gradients, sink_gradients = [], []
        key_gradient, value_gradient = torch.zeros_like(key), torch.zeros_like(value, dtype=key.dtype)
        for block, probabilities in zip(self.blocks, saved_probabilities, strict=True):
            if probabilities is None:
                probabilities = self._compute_probabilities(block, query, key, value.dtype)
            block_gradient = output_gradient[:, block.query_slice].flatten(1, 2).contiguous()
            probability_gradient = torch.bmm(block_gradient, block.gather_keys(value).contiguous().mT)
            score_gradient = backpropagate_softmax(probability_gradient, probabilities)
            if self.sinks is not None:  # A softmax's score gradients sum to 0, the sink's included.
                row_sums = score_gradient.sum(-1, dtype=torch.float32)
                sink_gradients.append(-row_sums.unflatten(1, (-1, query.shape[2])).sum(1).flatten())
            if self.softcap:
                score_gradient *= 1 - (self._compute_scores(block, query, key) / self.softcap).square()
            block_query = rounded_query[:, block.query_slice].flatten(1, 2)
            query_gradients.append(torch.bmm(score_gradient, block.gather_keys(rounded_key)))
            _scatter_add_keys(key_gradient, block, torch.bmm(score_gradient.mT, block_query))
            _scatter_add_keys(value_gradient, block, torch.bmm(probabilities.mT, block_gradient))
        query_gradient = _ungroup_heads(query_gradients, query.shape[2]).mul_(self.scale).transpose(1, 2)
        gradients = [query_gradient, key_gradient.mul_(self.scale)[None], value_gradient[None]]
        return gradients if self.sinks is None else [*gradients, torch.stack(sink_gradients).sum(0)]

    def _compute_scores(self, block: AttentionBlock, query: Tensor, key: Tensor) -> Tensor:
        """Return [kv heads, queries × heads / kv heads, keys]. As in a fused kernel, they are fp32."""
        block_query = query[:, block.query_slice].flatten(1, 2)
        scores = torch.baddbmm(
            query.new_empty(()), block_query, block.gather_keys(key).mT, beta=0, alpha=self.scale
        )
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def _compute_probabilities(
        self, block: AttentionBlock, query: Tensor, key: Tensor, dtype: torch.dtype
    ) -> Tensor:
        scores = self._compute_scores(block, query, key)
        scores_by_query = scores.unflatten(1, (-1, query.shape[2]))
        for key_slice, mask in block.masks:
            scores_by_query[..., key_slice].add_(mask)
        sinks = None if self.sinks is None else self.sinks.view(len(key), 1, -1, 1)
        return normalize_scores(scores_by_query, sinks).flatten(1, 2).to(dtype)


def _group_heads(values: Tensor, num_kv_heads: int, dtype: torch.dtype) -> Tensor:
    """Reshape [1, row, heads, head_dim] to [kv heads, row, heads / kv heads, head_dim].

    A block's queries are then one matrix for each kv head.
    """
    grouped = values[0].unflatten(1, (num_kv_heads, -1)).transpose(0, 1)
    return grouped.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _ungroup_heads(block_values: list[Tensor], heads_per_group: int) -> Tensor:
    """Join each block's [kv heads, queries × heads / kv heads, head_dim] into [1, row, heads, head_dim]."""
    rows = [values.unflatten(1, (-1, heads_per_group)).transpose(0, 1) for values in block_values]
    return torch.cat(rows).flatten(1, 2)[None]


def _scatter_add_keys(total: Tensor, block: AttentionBlock, block_values: Tensor) -> None:
    chunks = block_values.split([key_slice.stop - key_slice.start for key_slice in block.key_slices], 1)
    for key_slice, chunk in zip(block.key_slices, chunks, strict=True):
        total[:, key_slice].add_(chunk)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: _Kernel,
        dtype: torch.dtype,
    ) -> Tensor:
        query, key, value = kernel.prepare_inputs(query, key, value, dtype)
        needs_gradient = any(ctx.needs_input_grad)
        output, probabilities = kernel.run_forward(query, key, value, MAX_SAVED_KEYS if needs_gradient else 0)
        if needs_gradient:
            saved_dtype = torch.float32 if any(saved is None for saved in probabilities) else dtype
            ctx.save_for_backward(query.to(saved_dtype), key.to(saved_dtype), value, *probabilities)
            ctx.kernel = kernel
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *probabilities = ctx.saved_tensors
        gradients = ctx.kernel.run_backward(query, key, value, probabilities, output_gradient)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


# The number of blocks varies with the row, so in compiled code each pass is one opaque operator.
@torch.library.custom_op("rdpo::blocked_attention", mutates_args=())
def _run_forward_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequence_bounds: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    dtype: torch.dtype,
    sinks: Tensor | None,
) -> Tensor:
    kernel = _Kernel(get_attention_blocks(sequence_bounds, window, value.device), scale, softcap, sinks)
    output, _ = kernel.run_forward(*kernel.prepare_inputs(query, key, value, dtype), max_saved_keys=0)
    return output.contiguous()


@torch.library.custom_op("rdpo::blocked_attention_backward", mutates_args=())
def _run_backward_operator(
    output_gradient: Tensor,
    inputs: list[Tensor],
    sequence_bounds: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    query, key, value = inputs[:3]
    sinks = inputs[3] if len(inputs) > 3 else None
    kernel = _Kernel(get_attention_blocks(sequence_bounds, window, value.device), scale, softcap, sinks)
    prepared_inputs = kernel.prepare_inputs(query, key, value, output_gradient.dtype)
    gradients = kernel.run_backward(*prepared_inputs, [None] * len(kernel.blocks), output_gradient)
    return [
        torch.empty_like(tensor).copy_(gradient) for tensor, gradient in zip(inputs, gradients, strict=True)
    ]


@_run_forward_operator.register_fake
def _allocate_output(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3], dtype=arguments[4])


@_run_backward_operator.register_fake
def _allocate_gradients(output_gradient: Tensor, inputs: list[Tensor], *_: object) -> list[Tensor]:
    return list(map(torch.empty_like, inputs))


def _save_operator_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], inputs[-1])
    ctx.options = inputs[4:-2]


def _backpropagate_operator(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, sequence_bounds, sinks = ctx.saved_tensors
    if sinks is not None:
        inputs.append(sinks)
    gradients = _run_backward_operator(output_gradient, inputs, sequence_bounds, *ctx.options)
    return *gradients[:3], *[None] * 5, None if sinks is None else gradients[3]


_run_forward_operator.register_autograd(_backpropagate_operator, setup_context=_save_operator_inputs)

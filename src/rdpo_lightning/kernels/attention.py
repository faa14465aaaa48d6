"""Attention over a packed row. Its cost is quadratic in each tree's length, not in the row's."""

import logging
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.packing import TreeAttentionMetadata
from . import blocked_attention, varlen_attention

log = logging.getLogger(__name__)
# Relative to each result's norm. Half precision stays below a third of it, and a wrong mask is far above.
_KERNEL_TOLERANCE = 0.03


def compute_tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: TreeAttentionMetadata,
    scale: float,
    window: int | None,
    softcap: float | None,
    dtype: torch.dtype,
    sinks: Tensor | None = None,
) -> Tensor:
    """Map [1, heads or kv heads, row, head_dim] inputs to [1, row, heads, head_dim] with the best kernel.

    `dtype` is the precision of the forward pass, which differs from the inputs' in a layer kept in fp32.
    `sinks` are [heads] scores of a further key that every query sees, and whose value is 0.
    """
    if not softcap and sinks is None and varlen_attention.is_supported(value):
        shape = (query.shape[1], key.shape[1], query.shape[3], value.shape[3])
        if _is_varlen_verified(value.device, value.dtype, shape, window):
            return varlen_attention.compute_attention(query, key, value, metadata, scale, window)
    return blocked_attention.compute_attention(
        query, key, value, metadata.sequence_bounds, scale, window, softcap, dtype, sinks
    )


def compute_masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention under an additive mask. `sinks` broadcast to [..., queries, 1]."""
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, mask.to(value.dtype), scale=scale)
    scores = (query @ key.mT).float() * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    return blocked_attention.normalize_scores(scores + mask, sinks).to(value.dtype) @ value


@torch.compiler.assume_constant_result
def _is_varlen_verified(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], window: int | None
) -> bool:
    """The compiler calls this while it traces, and does not trace the verification."""
    return verify_varlen_kernel(device, dtype, shape, window)


@cache
def verify_varlen_kernel(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], window: int | None
) -> bool:
    """Return whether the variable-length kernel gives the fallback's output and gradients for this layer.

    `shape` is (heads, kv heads, head_dim, value head_dim).
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # Without this, a surrounding activation checkpoint would count the tensors that these passes save.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        try:
            failure = "" if _matches_fallback(device, dtype, shape, window) else "different results"
        except Exception as error:  # After any failure the fallback is used.
            failure = type(error).__name__
    if failure:
        log.warning("Using blocked attention, which is slower: the variable-length kernel gave %s.", failure)
    return not failure


def _matches_fallback(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], window: int | None
) -> bool:
    num_heads, num_kv_heads, head_dim, value_dim = shape
    # These are long enough to cross the kernel's tiles, and for the window to take effect.
    tree_lengths = [[3, 5, 0, 2], [(window or 0) + 150, 140, 7], [1, 4, 4]]
    metadata = TreeAttentionMetadata.build(tree_lengths).to(device)
    row_length, generator = sum(map(sum, tree_lengths)), torch.Generator().manual_seed(0)
    sizes = [
        (num_heads, head_dim),
        (num_kv_heads, head_dim),
        (num_kv_heads, value_dim),
        (num_heads, value_dim),
    ]
    *inputs, output_gradient = (
        torch.randn(1, heads, row_length, size, generator=generator).to(device, dtype)
        for heads, size in sizes
    )

    scale = 2 * head_dim**-0.5

    def run_kernel(kernel: Callable[..., Tensor], input_dtype: torch.dtype, *options: object) -> list[Tensor]:
        leaves = [tensor.detach().to(input_dtype).requires_grad_() for tensor in inputs]
        output = kernel(*leaves, *options)
        return [output, *torch.autograd.grad(output, leaves, output_gradient.to(input_dtype).transpose(1, 2))]

    blocked_options = (metadata.sequence_bounds, scale, window, None, torch.float32)
    results = zip(
        run_kernel(varlen_attention.compute_attention, dtype, metadata, scale, window),
        run_kernel(blocked_attention.compute_attention, torch.float32, *blocked_options),
        strict=True,
    )
    return all(
        (actual - expected).norm() < _KERNEL_TOLERANCE * expected.norm() for actual, expected in results
    )

"""A linear layer in half precision whose fp32 weight gets its gradient straight from the accumulator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# For a smaller weight, such as an adapter's, calling the operator takes longer than the copy that it saves.
MIN_WEIGHT_SIZE = 2**20


def is_supported(weight: Tensor) -> bool:
    """Only CUDA has such a matrix multiplication, and only compiled code is checked at start-up."""
    return torch.compiler.is_compiling() and weight.is_cuda and weight.numel() >= MIN_WEIGHT_SIZE


@torch.library.custom_op("rdpo::mm_to_fp32", mutates_args=())
def multiply_to_fp32(left: Tensor, right: Tensor) -> Tensor:
    """An opaque operator, so that the compiler calls cuBLAS as uncompiled code would."""
    return torch.mm(left, right, out_dtype=torch.float32)


@multiply_to_fp32.register_fake
def _allocate_result(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)


class MixedLinear(torch.autograd.Function):
    """Computes what autocast does, but never rounds the weight's gradient and so never copies it back."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        inputs, weight = inputs.to(dtype), weight.to(dtype)
        ctx.save_for_backward(inputs, weight)
        ctx.has_bias = bias is not None
        return F.linear(inputs, weight, None if bias is None else bias.to(dtype))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = output_gradient.flatten(0, -2)
        bias_gradient = rows.sum(0, dtype=torch.float32) if ctx.has_bias else None
        return output_gradient @ weight, multiply_to_fp32(rows.T, inputs.flatten(0, -2)), bias_gradient, None

"""A half-precision linear layer that keeps the digits of its fp32 weight that rounding would remove."""

from typing import Any

import torch
from torch import Tensor

from .layers import Fp32Linear


class SplitLinear(Fp32Linear):
    """Multiplies [rows, in] inputs by the rounded weight and by the remainder, and rounds their sum once.

    The backward pass uses the rounded weight alone.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        inputs = inputs.to(dtype)
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.dtype = dtype
        # This rounds to bf16's digits, which fp16 has too. The compiler would remove a cast and its inverse.
        rounded = ((weight.view(torch.int32) + 2**15) & -(2**16)).view(torch.float32)
        outputs = inputs @ (weight - rounded).to(dtype).T
        if bias is not None:
            outputs += bias
        return outputs.addmm_(inputs, rounded.to(dtype).T)

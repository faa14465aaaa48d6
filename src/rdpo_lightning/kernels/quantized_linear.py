"""Matrix multiplication with a weight in one of bitsandbytes' 4-bit formats."""

from typing import Any

import torch
from torch import Tensor

from .layers import Fp32Linear


@torch.library.custom_op("rdpo::multiply_quantized", mutates_args=())
def multiply_quantized(
    inputs: Tensor,
    codes: Tensor,
    scales: Tensor,
    block_size: int,
    quant_type: str,
    shape: list[int],
    stored_dtype: torch.dtype,
    transposes: bool,
) -> Tensor:
    """Return `inputs @ weight.T` if `transposes`, else `inputs @ weight`, for a frozen weight of `shape`.

    Each pass dequantizes the weight. This is one operator so that the compiler does not save the result.
    """
    weight = torch.ops.bitsandbytes.dequantize_4bit(
        codes, scales, block_size, quant_type, shape, stored_dtype
    ).to(inputs.dtype)
    with torch.autocast(inputs.device.type, enabled=False):
        return Fp32Linear.apply(inputs.contiguous(), weight if transposes else weight.T, None, inputs.dtype)


@multiply_quantized.register_fake
def _allocate_output(inputs: Tensor, *arguments: Any) -> Tensor:
    *_, shape, _, transposes = arguments
    return inputs.new_empty(*inputs.shape[:-1], shape[0] if transposes else shape[1])


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, *ctx.weight_format, ctx.transposes = inputs
    ctx.save_for_backward(codes, scales)


def _backpropagate(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradient = multiply_quantized(output_gradient, *ctx.saved_tensors, *ctx.weight_format, not ctx.transposes)
    return gradient, *[None] * 7


multiply_quantized.register_autograd(_backpropagate, setup_context=_save_weight)

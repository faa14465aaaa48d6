"""torch's private API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def has_cpu_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `inputs @ weight.T + bias`, computed by oneDNN rather than MKL."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def backpropagate_softmax(output_gradient: Tensor, output: Tensor) -> Tensor:
    """Return the gradient of the input of a softmax over the last dimension."""
    return torch._softmax_backward_data(output_gradient, output, -1, output.dtype)


def scale_in_place(tensors: list[Tensor], factor: float | Tensor) -> None:
    """Multiply all tensors with one kernel launch."""
    torch._foreach_mul_(tensors, factor)


@contextmanager
def substitute_parameters(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Temporarily replace some of a module's direct parameters with plain tensors."""
    parameters: dict[str, Any] = module._parameters
    originals = parameters.copy()
    parameters.update(tensors)
    try:
        yield
    finally:
        parameters.update(originals)

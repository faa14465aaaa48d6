"""torch's operations on lists of tensors, which on CUDA launch a few kernels instead of one per tensor."""

import torch
from torch import Tensor


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def add_to_all(targets: list[Tensor], terms: list[Tensor], factor: float = 1) -> None:
    """Add `factor` times each term to its target, in place."""
    torch._foreach_add_(targets, terms, alpha=factor)


def add_scalar_to_all(targets: list[Tensor], scalar: float) -> None:
    torch._foreach_add_(targets, scalar)

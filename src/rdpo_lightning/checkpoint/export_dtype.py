"""Choosing an export's dtype from the error that rounding adds to the training update."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor

log = logging.getLogger(__name__)
ExportDtype = Literal["auto", "float32", "bfloat16", "float16"]
# benchmarks/export_dtype.py relates this ratio to the change in log-probability margins.
MAX_ROUNDING_RATIO = 0.25
_VALUES_PER_CHUNK = 2**20
# Each trained parameter θ, with its initial value θ₀.
ParameterPairs = Iterable[tuple[Tensor, Tensor]]


def compute_rounding_ratio(parameters: ParameterPairs, dtype: torch.dtype) -> float:
    """Return ‖round(θ) − θ‖ / ‖θ − θ₀‖ over all parameters.

    It is 1 if rounding to `dtype` restores θ₀, and infinite if a value overflows.
    """
    squared_error = squared_update = 0.0
    for pair in parameters:
        trained_chunks, initial_chunks = (tensor.flatten().split(_VALUES_PER_CHUNK) for tensor in pair)
        for trained, initial in zip(trained_chunks, initial_chunks, strict=True):
            values = trained.float()
            squared_error += (values.to(dtype).float() - values).square().sum().item()
            squared_update += (values - initial.float()).square().sum().item()
    if not squared_update:
        return math.inf if squared_error else 0.0
    return math.sqrt(squared_error / squared_update)


def choose_dtype(
    option: ExportDtype, base_dtype: torch.dtype, iterate_parameters: Callable[[torch.dtype], ParameterPairs]
) -> torch.dtype:
    """Resolve `--dtype`, and log the reason. `iterate_parameters` yields those that a dtype rounds."""
    dtype = base_dtype if option == "auto" else getattr(torch, option)
    name = str(dtype).removeprefix("torch.")
    choice = f"{name}, like the base model" if option == "auto" else f"{name}, as --dtype requests"
    if dtype.itemsize >= torch.float32.itemsize:
        log.info("The export is in %s.", choice)
        return dtype
    ratio = compute_rounding_ratio(iterate_parameters(dtype), dtype)
    measurement = f"the rounding error is {ratio:.1%} of the update's norm"
    limit = f"{MAX_ROUNDING_RATIO:.0%}"
    if ratio <= MAX_ROUNDING_RATIO:
        log.info("The export is in %s: %s, within the limit of %s.", choice, measurement, limit)
    elif option == "auto":
        log.info("The export is in float32: in %s, %s, above the limit of %s.", name, measurement, limit)
        return torch.float32
    else:
        log.warning("The export is in %s, although %s, above the limit of %s.", choice, measurement, limit)
    return dtype

"""Turning on an execution option only where it gives the same results on every rank."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..distributed.collectives import all_gather_list
from ..distributed.device import DeviceContext
from .scorer import Scorer

log = logging.getLogger(__name__)
# Maps the scorer's current options to lists of tensors to compare.
_Pass = Callable[[], list[list[Tensor]]]


def enable_if_equal(
    scorer: Scorer, options: dict[str, bool], run_pass: _Pass, name: str, device_context: DeviceContext
) -> bool:
    """Apply these fields of `ExecutionOptions`, or log why not. Every rank must call this."""
    tolerance = 1e-3 if device_context.dtype == torch.float32 else 0.15

    def is_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
        errors = [tensor.sub_(reference) for tensor, reference in zip(actual, expected, strict=True)]
        return bool(nn.utils.get_total_norm(errors) <= tolerance * nn.utils.get_total_norm(expected))

    scorer.configure(**dict.fromkeys(options, False))
    fallback_options, expected = scorer.options, run_pass()
    scorer.configure(**options)
    try:
        actual = run_pass()
        is_equal = all(map(is_close, actual, expected, strict=True))
        failures = [] if is_equal else ["it gives different results"]
    except Exception as error:  # The compiler may be missing, or may not support a layer.
        failures = [f"it failed with {type(error).__name__}"]
    if failures := all_gather_list(failures):
        scorer.options = fallback_options
        if not fallback_options.is_compiled:
            scorer.configure(prunes_last_block=True)
        if device_context.rank == 0:
            log.warning("Running without %s: %s.", name, failures[0])
    return not failures

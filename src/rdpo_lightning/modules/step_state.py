"""What the micro-batches of one optimizer step accumulate, on the device, so that the host does not wait."""

from collections.abc import Callable

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from ..distributed.device import copy_to_device
from ..internals.torch import scale_in_place


class StepLogps:
    """Collects the log-probabilities of a step's examples from every micro-batch and rank.

    Attributes:
        indices: [examples] the step's examples, sorted.
    """

    def __init__(self, indices: Tensor) -> None:
        self.indices = indices.sort().values
        self._values: Tensor | None = None

    def add(self, indices: Tensor, logps: Tensor) -> None:
        """Add [examples, completions] values. A padding batch has values but no indices."""
        if self._values is None:
            self._values = logps.new_zeros(len(self.indices), logps.shape[1])
        positions = copy_to_device(torch.searchsorted(self.indices, indices), logps.device)
        self._values.index_copy_(0, positions, logps.detach()[: len(indices)])

    def gather(self, strategy: Strategy) -> Tensor:
        """Return [examples, completions] values in the order of `indices`. Every rank must call this."""
        return strategy.reduce(self._values, reduce_op="sum")


class WeightNormalizer:
    """Keeps a step's gradient a weighted mean over its examples so far, as an online softmax does.

    The weights are handled as logarithms, so they neither underflow nor overflow.
    """

    def __init__(self, all_gather: Callable[[Tensor], Tensor]) -> None:
        self._all_gather = all_gather
        self._log_total: Tensor | None = None

    def add(self, log_weights: Tensor, gradients: list[Tensor]) -> Tensor:
        """Return a micro-batch's [examples] normalized weights, and rescale the earlier `gradients` to match.

        Every rank must call this, with no weights for a padding batch.
        """
        log_total = self._all_gather(log_weights.logsumexp(0)).flatten().logsumexp(0)
        if self._log_total is not None:
            log_total = torch.logaddexp(log_total, self._log_total)
            scale_in_place(gradients, (self._log_total - log_total).exp())
        self._log_total = log_total
        return (log_weights - log_total).exp()

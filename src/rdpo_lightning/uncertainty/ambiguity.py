"""The weighted DPO of the paper's B.3."""

import logging

import numpy as np
from torch import Tensor

from ..errors import require, require_positive
from .base import Uncertainty
from .context import TrainingContext

log = logging.getLogger(__name__)


def compute_ambiguity(margins: Tensor, quantile: float) -> Tensor:
    """Return [pairs] u = 1 − min(|m| / c, 1), where c is that quantile of |m|."""
    cutoff = float(np.quantile(margins.abs().numpy(), quantile))
    require(
        cutoff > 0,
        "ambiguity is undefined: the reference scores both completions equally in most pairs, so the "
        f"difference at --model.uncertainty.quantile {quantile} is 0",
    )
    return 1 - (margins.abs() / cutoff).clamp(max=1)


class Ambiguity(Uncertainty):
    """Weights a pair less the closer its completions' mean token log-probabilities are under the reference.

    Args:
        rho: This is ρ in the weight exp(−ρu), where u is the pair's ambiguity, from 0 to 1. The weights are
            divided by their mean.
        quantile: Pairs whose gap is above this quantile have u = 0.

    Attributes:
        weights: [pairs] in the order of `data.frame()`, once `fit` has begun.
    """

    def __init__(self, rho: float = 1.0, quantile: float = 0.8) -> None:
        require_positive("--model.uncertainty.rho", rho)
        require(
            0 < quantile <= 1, f"--model.uncertainty.quantile must be above 0 and at most 1, got {quantile}"
        )
        self.rho = rho
        self.quantile = quantile
        self.weights: Tensor

    def initialize(self, context: TrainingContext) -> None:
        chosen, rejected = (context.reference_logps / context.labels.completion_lengths).T
        loss_weights = (-self.rho * compute_ambiguity(chosen - rejected, self.quantile)).exp()
        self.weights = loss_weights / loss_weights.mean()
        if context.device_context.rank == 0:
            log.info("Pairs are weighted from %.3g to %.3g", self.weights.min(), self.weights.max())

    def get_loss_weights(self, pair_indices: Tensor) -> Tensor:
        return self.weights[pair_indices]

"""Objectives that are robust to label noise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import require
from .base import Objective, PairScores, dpo_loss


def soft_label_loss(margins: Tensor, label_probability: Tensor | float) -> Tensor:
    """Return [pairs] losses pℓ(z) + (1 − p)ℓ(−z), where p is the probability that the label is correct."""
    return label_probability * dpo_loss(margins) + (1 - label_probability) * dpo_loss(-margins)


@dataclass(kw_only=True)
class _KnownFlipRate(Objective):
    """Base class of objectives that assume labels are flipped independently at a known rate.

    Args:
        epsilon: This is ε, the probability that a label is flipped.
    """

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.epsilon < 0.5,
            f"--model.objective.epsilon must be above 0 and below 0.5, got {self.epsilon}",
        )


class CDPO(_KnownFlipRate):
    """Conservative DPO minimizes (1 − ε)ℓ(z) + εℓ(−z), for labels flipped at the rate ε (Mitchell 2023)."""

    def loss(self, scores: PairScores) -> Tensor:
        return soft_label_loss(scores.margins, 1 - self.epsilon)


class Chowdhury(_KnownFlipRate):
    """TRL's `robust` loss is [(1 − ε)ℓ(z) − εℓ(−z)] / (1 − 2ε) (Chowdhury et al. 2024)."""

    def loss(self, scores: PairScores) -> Tensor:
        return soft_label_loss(scores.margins, (1 - self.epsilon) / (1 - 2 * self.epsilon))


class UDPO(_KnownFlipRate):
    """TRL's `udpo` loss is −α log(σ(z) + aσ(−z)), with a = ε/(1 − ε) and α = (1 + √a)/(1 − √a)."""

    def loss(self, scores: PairScores) -> Tensor:
        margins = scores.margins
        flip_odds = self.epsilon / (1 - self.epsilon)
        alpha = (1 + flip_odds**0.5) / (1 - flip_odds**0.5)
        # σ(z) + aσ(−z) = σ(z) / σ(z − log a).
        return alpha * (dpo_loss(margins) - dpo_loss(margins - math.log(flip_odds)))


@dataclass(kw_only=True)
class DrDPO(Objective):
    """Dr. DPO minimizes −b log mean exp(−ℓ/b) over all pairs of an optimizer step (Wu et al. 2024).

    Args:
        temperature: This is b. A lower value gives high-loss pairs a lower loss weight.
    """

    temperature: float = 1.0

    reweights = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0.05 <= self.temperature < math.inf,
            f"--model.objective.temperature must be at least 0.05 and finite, got {self.temperature}",
        )

    def loss(self, scores: PairScores) -> Tensor:
        return dpo_loss(scores.margins)

    def compute_log_loss_weights(self, losses: Tensor) -> Tensor:
        return -losses / self.temperature

    def reduce_losses(self, losses: Tensor) -> Tensor:
        return -self.temperature * (torch.logsumexp(-losses / self.temperature, 0) - math.log(len(losses)))

    def attribute_losses(self, losses: Tensor) -> Tensor:
        # This is the delta method's linearization of `reduce_losses`.
        relative_weights = len(losses) * self.compute_log_loss_weights(losses).softmax(0)
        return self.reduce_losses(losses) + self.temperature * (1 - relative_weights)


@dataclass(kw_only=True)
class ROPO(Objective):
    """ROPO minimizes 4a/(1 + a)² [ℓ(z) + aσ(−z)] (Liang et al. 2024), here without filtering or resampling.

    Args:
        alpha: This is a, the coefficient of the bounded term σ(−z).
    """

    alpha: float = 14.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.alpha < math.inf, f"--model.objective.alpha must be above 0 and finite, got {self.alpha}"
        )

    def loss(self, scores: PairScores) -> Tensor:
        scale = 4 * self.alpha / (1 + self.alpha) ** 2
        return scale * (dpo_loss(scores.margins) + self.alpha * torch.sigmoid(-scores.margins))


class VoteVPO(Objective):
    """Each label becomes the probability (v⁺ + 1)/(v⁺ + v⁻ + 2), from the vote counts v (Cho et al. 2024)."""

    needs_votes = True

    def loss(self, scores: PairScores) -> Tensor:
        label_probabilities = (scores.votes[:, 0] + 1) / (scores.votes.sum(1) + 2)
        return soft_label_loss(scores.margins, label_probabilities)

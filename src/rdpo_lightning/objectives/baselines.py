"""DPO, the paper's baselines and other variants. D is the log-ratio difference h⁺ − h⁻, and z is βD."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..errors import require
from .base import ExtraColumn, Objective, PairScores, dpo_loss


class DPO(Objective):
    """Direct preference optimization minimizes ℓ(z) (Rafailov et al. 2023)."""

    def loss(self, scores: PairScores) -> Tensor:
        return dpo_loss(scores.margins)


class RDPO(DPO):
    """Robust DPO shifts the margin z by an uncertainty, which is `gradient_variance` unless another is named.

    A tabular policy has another default estimator.
    """


class IPO(Objective):
    """IPO minimizes (D − 1/2β)² (Azar et al. 2024). With `length_normalized`, it equals TRL's `ipo` loss."""

    def loss(self, scores: PairScores) -> Tensor:
        return ((scores.margins - 0.5) / scores.beta).square()


class Hinge(Objective):
    """The hinge loss is max(0, 1 − z) (Zhao et al. 2023)."""

    def loss(self, scores: PairScores) -> Tensor:
        return (1 - scores.margins).relu()


@dataclass(kw_only=True)
class CalDPO(Objective):
    """Calibrated DPO minimizes ℓ(D) + c[(h⁺ − 1/2β)² + (h⁻ + 1/2β)²] (Xiao et al. 2024).

    Args:
        calibration: This is c, the coefficient of the squared-error term.
    """

    calibration: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.calibration < math.inf,
            f"--model.objective.calibration must be above 0 and finite, got {self.calibration}",
        )

    def loss(self, scores: PairScores) -> Tensor:
        chosen_ratios, rejected_ratios = scores.ratios.unbind(-1)
        target_ratio = 1 / (2 * scores.beta)
        squared_errors = (chosen_ratios - target_ratio).square() + (rejected_ratios + target_ratio).square()
        return dpo_loss(chosen_ratios - rejected_ratios) + self.calibration * squared_errors


@dataclass(kw_only=True)
class VPO(Objective):
    """Offline value-incentivized preference optimization minimizes ℓ(z) − αβh⁺ (Cen et al. 2024).

    Args:
        alpha: This is α, the coefficient of the chosen completion's implicit reward.
    """

    alpha: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.alpha < math.inf, f"--model.objective.alpha must be above 0 and finite, got {self.alpha}"
        )

    def loss(self, scores: PairScores) -> Tensor:
        return dpo_loss(scores.margins) - self.alpha * scores.rewards[:, 0]


class APOZero(Objective):
    """TRL's `apo_zero` loss, σ(−βh⁺) + σ(βh⁻), raises the chosen reward and lowers the rejected one."""

    def loss(self, scores: PairScores) -> Tensor:
        chosen_rewards, rejected_rewards = scores.rewards.unbind(-1)
        return (-chosen_rewards).sigmoid() + rejected_rewards.sigmoid()


class APODown(Objective):
    """TRL's `apo_down` loss, σ(βh⁺) + σ(−z), lowers both rewards, and lowers the rejected one more."""

    def loss(self, scores: PairScores) -> Tensor:
        return scores.rewards[:, 0].sigmoid() + (-scores.margins).sigmoid()


@dataclass(kw_only=True)
class LDDPO(Objective):
    """Length-desensitized DPO minimizes ℓ(z), with a lower weight on the longer completion's excess tokens.

    Args:
        ld_alpha: Give this weight to the tokens beyond the shorter completion's length. 1 gives DPO.
    """

    ld_alpha: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 <= self.ld_alpha <= 1,
            f"--model.objective.ld_alpha must be between 0 and 1, got {self.ld_alpha}",
        )

    @property
    def extra_columns(self) -> tuple[ExtraColumn, ...]:
        return ("shared_prefix",)

    def loss(self, scores: PairScores) -> Tensor:
        if scores.tail_ratios is not None:  # A table's completions are single actions, so it has no tails.
            scores = replace(scores, logps=scores.logps - (1 - self.ld_alpha) * scores.tail_ratios)
        return dpo_loss(scores.margins)

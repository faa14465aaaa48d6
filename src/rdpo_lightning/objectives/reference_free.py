"""Objectives that need no reference model. m is a completion's mean log-probability per token."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import require_minimum
from .base import ExtraColumn, Objective, PairScores, dpo_loss


@dataclass(kw_only=True)
class _MeanLogpObjective(Objective):
    """Base class of objectives whose reward is βm."""

    length_normalized: bool = field(default=True, init=False)

    needs_reference = False
    has_per_token_rewards = True


@dataclass(kw_only=True)
class SimPO(_MeanLogpObjective):
    """SimPO minimizes ℓ(β(m⁺ − m⁻) − γ), where m is the mean token log-probability. It needs no reference.

    It equals TRL's `CPOTrainer` with `loss_type="simpo"`, and `nll_weight` as `cpo_alpha`.

    Args:
        simpo_gamma: This is γ, the target margin.
    """

    simpo_gamma: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_minimum("--model.objective.simpo_gamma", self.simpo_gamma, 0)

    def loss(self, scores: PairScores) -> Tensor:
        return dpo_loss(scores.margins - self.simpo_gamma)


@dataclass(kw_only=True)
class ORPO(_MeanLogpObjective):
    """ORPO minimizes NLL + βℓ(logit exp m⁺ − logit exp m⁻), with m as in SimPO. It needs no reference.

    It equals TRL's `ORPOTrainer`.

    Args:
        scores_prompt: Average the NLL over the prompt and the chosen completion, as TRL does, rather than
            over the chosen completion alone.
    """

    scores_prompt: bool = True

    @property
    def extra_columns(self) -> tuple[ExtraColumn, ...]:
        return ("prompt",) if self.scores_prompt else ()

    def loss(self, scores: PairScores) -> Tensor:
        mean_logps = scores.logps / scores.lengths
        # A probability that rounds to 1 would have infinite odds.
        complements = (-mean_logps.expm1()).clamp(min=torch.finfo(mean_logps.dtype).eps)
        chosen_log_odds, rejected_log_odds = (mean_logps - complements.log()).unbind(-1)
        margins = chosen_log_odds - rejected_log_odds
        if scores.shift is not None:
            margins = margins + scores.shift
        return self._compute_nll(scores) + scores.beta * dpo_loss(margins)

    def _compute_nll(self, scores: PairScores) -> Tensor:
        if not self.scores_prompt or scores.prompt_logps is None or scores.prompt_lengths is None:
            return scores.nll
        return -(scores.prompt_logps + scores.logps[:, 0]) / (scores.prompt_lengths + scores.lengths[:, 0])


class ChosenLikelihood(Objective):
    """The chosen completion's negative log-likelihood per token, for supervised fine-tuning.

    Only column 0 is read, so the tensors in `PairScores` may have shape [examples, 1].
    """

    needs_reference = False

    def loss(self, scores: PairScores) -> Tensor:
        return scores.nll


class BradleyTerry(Objective):
    """ℓ(z), the Bradley–Terry negative log-likelihood, for a reward model.

    `reference_logps` are zeros, so z is β times the difference of the two columns of `logps`.
    """

    needs_reference = False

    def loss(self, scores: PairScores) -> Tensor:
        return dpo_loss(scores.margins)

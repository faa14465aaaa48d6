"""The `Objective` base class and its input, `PairScores`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import require

# Tokens that are scored in addition to a pair's completions: the longer completion up to the shorter one's
# length, or the prompt after its first token.
ExtraColumn = Literal["shared_prefix", "prompt"]


@dataclass(frozen=True)
class PairScores:
    """The input of objectives and metrics. Column 0 is the chosen completion, and column 1 the rejected one.

    Attributes:
        logps: [pairs, 2] summed log-probabilities under the policy.
        reference_logps: [pairs, 2] summed log-probabilities under the frozen reference model.
        beta: The coefficient of the KL penalty against the reference model.
        lengths: [pairs, 2] completion token counts.
        votes: [pairs, 2] vote counts.
        shift: [pairs] margin shifts from the uncertainty estimator.
        per_token: Whether `ratios` are divided by `lengths`.
        tail_ratios: [pairs, 2] log-ratios of the tokens beyond the shorter completion's length, if the
            "shared_prefix" column was scored.
        prompt_logps, prompt_lengths: [pairs] the summed log-probability and the count of the prompt's tokens
            after the first, if the "prompt" column was scored.
    """

    logps: Tensor
    reference_logps: Tensor
    beta: float
    lengths: Tensor
    votes: Tensor
    shift: Tensor | None = None
    per_token: bool = False
    tail_ratios: Tensor | None = None
    prompt_logps: Tensor | None = None
    prompt_lengths: Tensor | None = None

    def swap_completions(self) -> PairScores:
        """Return a copy with the chosen and rejected columns exchanged and `shift` negated."""
        return replace(
            self,
            logps=self.logps.flip(1),
            reference_logps=self.reference_logps.flip(1),
            lengths=self.lengths.flip(1),
            votes=self.votes.flip(1),
            shift=None if self.shift is None else -self.shift,
            tail_ratios=None if self.tail_ratios is None else self.tail_ratios.flip(1),
        )

    @property
    def ratios(self) -> Tensor:
        """[pairs, 2] log-ratios h = log π − log π_ref.

        shift/2β is added to the chosen column and subtracted from the rejected one, so that the shift also
        applies to objectives that do not read `margins`.
        """
        log_ratios = self.logps - self.reference_logps
        if self.per_token:
            log_ratios = log_ratios / self.lengths
        if self.shift is None:
            return log_ratios
        return log_ratios + torch.stack([self.shift, -self.shift], -1) / (2 * self.beta)

    @property
    def rewards(self) -> Tensor:
        """[pairs, 2] implicit rewards βh."""
        return self.beta * self.ratios

    @property
    def margins(self) -> Tensor:
        """[pairs] margins z: the chosen reward minus the rejected reward."""
        chosen_rewards, rejected_rewards = self.rewards.unbind(-1)
        return chosen_rewards - rejected_rewards

    @property
    def nll(self) -> Tensor:
        """[pairs] negative log-likelihood per token of the chosen completion."""
        return -self.logps[:, 0] / self.lengths[:, 0]


def dpo_loss(margins: Tensor) -> Tensor:
    """Return [pairs] losses ℓ(z) = −log σ(z) for [pairs] margins z."""
    return -F.logsigmoid(margins)


@dataclass(kw_only=True)
class Objective(ABC):
    """Maps `PairScores` to one loss per pair. A subclass defines `loss`.

    Args:
        length_normalized: Divide each completion's log-ratio by its token count.
        nll_weight: Add the chosen completion's negative log-likelihood per token, with this coefficient.
    """

    length_normalized: bool = False
    nll_weight: float = 0.0

    # Class attributes that a subclass may override. They have no annotation, so they are not fields.
    # False skips the reference pass, and `PairScores.reference_logps` are then zeros.
    needs_reference = True
    # True if `loss` reads `PairScores.votes`.
    needs_votes = False
    # True if the subclass overrides `compute_log_loss_weights`.
    reweights = False
    # True if the reported rewards are divided by the completions' token counts.
    has_per_token_rewards = False

    @property
    def extra_columns(self) -> tuple[ExtraColumn, ...]:
        """What `loss` needs scored in addition to the two completions."""
        return ()

    def __post_init__(self) -> None:
        require(
            0 <= self.nll_weight < math.inf,
            f"--model.objective.nll_weight must be at least 0 and finite, got {self.nll_weight}",
        )

    @abstractmethod
    def loss(self, scores: PairScores) -> Tensor:
        """Return [pairs] losses. A pair's loss must not depend on the other pairs."""

    def compute_log_loss_weights(self, losses: Tensor) -> Tensor:
        """Return [pairs] logarithms of loss weights for detached [pairs] losses, if `reweights` is true.

        The gradient is divided by the mean loss weight of the optimizer step.
        """
        return torch.zeros_like(losses)

    def reduce_losses(self, losses: Tensor) -> Tensor:
        """Reduce the [pairs] losses of an optimizer step to the scalar that is logged."""
        return losses.mean()

    def attribute_losses(self, losses: Tensor) -> Tensor:
        """Return [pairs] values whose mean is `reduce_losses`, and whose spread gives its standard error."""
        return losses

    def __call__(self, scores: PairScores) -> Tensor:
        """Return the [pairs] result of `loss` with `length_normalized` and `nll_weight` applied."""
        losses = self.loss(replace(scores, per_token=self.length_normalized))
        if self.nll_weight > 0:
            losses = losses + self.nll_weight * scores.nll
        return losses

"""A weighted sum of objectives."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..errors import require, require_choice, require_positive
from .base import ExtraColumn, Objective, PairScores
from .baselines import RDPO


@dataclass(kw_only=True)
class Mix(Objective):
    """A mix is the weighted sum of several objectives' losses, like a list in TRL's `loss_type`.

    Args:
        objectives: Add these objectives, which are short names or instances with options.
        loss_weights: Give each objective one of these coefficients. By default all are 1.
    """

    objectives: list[Objective | str] = field(default_factory=lambda: ["dpo"])
    loss_weights: list[float] | None = None
    length_normalized: bool = field(default=False, init=False)  # Each member has this option.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.objectives, "--model.objective.objectives must have at least one objective, got []")
        self._members = list(map(_resolve_member, self.objectives))
        self.objectives = list(self._members)
        if self.loss_weights is None:
            self.loss_weights = [1.0] * len(self._members)
        require(
            len(self.loss_weights) == len(self._members),
            f"--model.objective.loss_weights must have one value for each of {len(self._members)} "
            f"objectives, got {self.loss_weights}",
        )
        for loss_weight in self.loss_weights:
            require_positive("each of --model.objective.loss_weights", loss_weight)
        self.needs_reference = any(member.needs_reference for member in self._members)
        self.needs_votes = any(member.needs_votes for member in self._members)
        self.has_per_token_rewards = all(member.has_per_token_rewards for member in self._members)

    @property
    def extra_columns(self) -> tuple[ExtraColumn, ...]:
        return tuple(dict.fromkeys(column for member in self._members for column in member.extra_columns))

    def loss(self, scores: PairScores) -> Tensor:
        assert self.loss_weights is not None
        reference_free_scores = replace(scores, reference_logps=torch.zeros_like(scores.reference_logps))
        terms = [
            loss_weight * member(scores if member.needs_reference else reference_free_scores)
            for member, loss_weight in zip(self._members, self.loss_weights, strict=True)
        ]
        return torch.stack(terms).sum(0)


def _resolve_member(member: Objective | str) -> Objective:
    from . import OBJECTIVES  # The registry imports this module.

    if not isinstance(member, Objective):
        require_choice("each of --model.objective.objectives", member, list(OBJECTIVES))
        member = OBJECTIVES[member]()
    require(
        not member.reweights,
        f"--model.objective.objectives cannot include {type(member).__name__}, whose loss depends on the "
        "other pairs of the optimizer step",
    )
    require(
        not isinstance(member, RDPO),
        "--model.objective.objectives cannot include rdpo, since κ̂ applies to the whole mix; "
        "use dpo with --model.uncertainty gradient_variance",
    )
    return member

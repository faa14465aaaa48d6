"""κ for each completion, from its prompt's comparison graph (Eq. 8)."""

import logging

import torch
from torch import Tensor

from ..data.comparisons import ActionComparisons
from ..data.graphs import MAX_DENSE_NODES, ComparisonGraphs
from ..errors import require
from ..theory import Radius, action_kappa
from .base import FixedShift, Sign, apply_sign, validate_sign
from .context import TrainingContext

log = logging.getLogger(__name__)
_ROUNDING_TOLERANCE = 1e-5


class GraphUncertainty(FixedShift):
    """Shifts each margin by κ⁺ − κ⁻, where κ is large for a completion with few comparisons in its prompt.

    Args:
        radius: Set how κ is computed. The default is the calibrated radius.
        sign: "add" trains on ℓ(z + (κ⁺ − κ⁻)), which gives the pessimistic policy of Eq. 5. "subtract" is
            the sign that the paper prints, which gives the optimistic one.

    Attributes:
        kappa: [states, actions] in the gridworld and [pairs, 2] otherwise, once `fit` has begun.
    """

    def __init__(self, radius: Radius | None = None, sign: Sign = "add") -> None:
        self.radius = radius or Radius()
        self.sign = validate_sign(sign)
        self.kappa: Tensor

    @property
    def reward_offsets(self) -> Tensor:
        """The offset that training adds to each implicit reward, in the shape of `kappa`."""
        return apply_sign(self.kappa, self.sign)

    def compute_margin_shifts(self, context: TrainingContext) -> Tensor:
        examples = context.sampler.examples
        if isinstance(examples, ActionComparisons):
            self.kappa = action_kappa(examples.wins, radius=self.radius).float()
            states, winners, losers = examples.comparisons.T
            return self.reward_offsets[states, winners] - self.reward_offsets[states, losers]

        graphs = ComparisonGraphs(context.language_model.split)
        max_nodes = graphs.node_counts.max()
        require(
            max_nodes <= MAX_DENSE_NODES,
            f"graph κ allows at most {MAX_DENSE_NODES} completions per prompt, got {max_nodes}",
        )
        self.kappa = torch.empty(context.pair_count, 2)
        for pair_indices, node_indices, wins in graphs.wins():
            self.kappa[pair_indices] = action_kappa(wins, radius=self.radius)[
                node_indices[:, :1], node_indices[:, 1:]
            ]
        shifts = self.reward_offsets[:, 0] - self.reward_offsets[:, 1]
        if shifts.abs().max() > _ROUNDING_TOLERANCE * self.kappa.max():
            return shifts
        if context.device_context.rank == 0:
            cause = (
                "one pair of completions"
                if max_nodes == 2
                else "completions that are all compared equally often"
            )
            log.warning("Graph κ has no effect: each prompt has %s. Try --model.uncertainty features.", cause)
        return torch.zeros_like(shifts)

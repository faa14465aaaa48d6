"""Per-pair metrics, and their collection across ranks."""

import math
from collections.abc import Mapping

import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from .distributed.device import copy_to_device
from .errors import DivergedError
from .objectives import Objective, PairScores

_MAX_ROWS_REPORTED = 32
# Each metric's value for each pair or sample.
Metrics = dict[str, Tensor]


def compute_pair_metrics(scores: PairScores) -> Metrics:
    """Return each metric as [pairs]. The loss is left to the objective."""
    logp_gap = scores.logps[:, 0] - scores.logps[:, 1]
    return compute_reward_metrics(scores) | {
        "logps/chosen": scores.logps[:, 0],
        "logps/rejected": scores.logps[:, 1],
        "logps/gap": logp_gap,
        "logps/accuracies": score_wins(logp_gap),
        "nll": scores.nll,
    }


def compute_reward_metrics(scores: PairScores) -> Metrics:
    """Return the [pairs] metrics that a reward model has too."""
    return {
        "rewards/chosen": scores.rewards[:, 0],
        "rewards/rejected": scores.rewards[:, 1],
        "rewards/margins": scores.margins,
        "rewards/accuracies": score_wins(scores.margins),
        "rewards/longer_wins": score_wins(scores.margins * (scores.lengths[:, 0] - scores.lengths[:, 1])),
    }


def compute_source_metrics(
    metrics: Metrics, losses: Tensor, objective: Objective, indices_by_source: Mapping[str, NDArray]
) -> Metrics:
    """Return a scalar "SOURCE/NAME" for each source of a mixture, and the loss and each [pairs] metric.

    A source with no pair gets NaN, since Lightning would otherwise log its previous values again.
    """
    source_metrics: Metrics = {}
    for source, host_indices in indices_by_source.items():
        indices = copy_to_device(torch.from_numpy(host_indices), losses.device)
        source_metrics |= {f"{source}/{name}": values[indices].mean() for name, values in metrics.items()}
        source_metrics[f"{source}/loss"] = (
            objective.reduce_losses(losses[indices]) if len(indices) else losses.new_full((), math.nan)
        )
    return source_metrics


def score_wins(differences: Tensor) -> Tensor:
    """Return 1 for a positive difference and 0 for a negative one. A tie is 0.5, like a random guess."""
    return (differences.sign() + 1) / 2


def check_finite(values: Tensor, row_indices: Tensor, description: str) -> None:
    """Raise `DivergedError` with the affected rows unless all [examples, ...] values are finite."""
    if values.isfinite().all():
        return
    non_finite_rows = row_indices[~values.reshape(len(row_indices), -1).isfinite().all(1)].tolist()
    suffix = " and more" if len(non_finite_rows) > _MAX_ROWS_REPORTED else ""
    raise DivergedError(
        f"the {description} not finite on rows {non_finite_rows[:_MAX_ROWS_REPORTED]}{suffix}"
    )


class IndexedValues(Metric):
    """Collects indexed values from every rank, so that each index counts once."""

    full_state_update = False
    indices: list[Tensor]
    values: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("indices", default=[], dist_reduce_fx="cat")
        self.add_state("values", default=[], dist_reduce_fx="cat")

    def update(self, indices: Tensor, values: Tensor) -> None:
        """Add [items] indices and [items, columns] values. A padding batch has values but no indices."""
        indices = indices if len(indices) else torch.full((len(values),), -1)
        self.indices.append(copy_to_device(indices, values.device))
        self.values.append(values.detach())

    def compute(self) -> tuple[Tensor, Tensor]:
        indices, order = dim_zero_cat(self.indices).cpu().sort()
        return indices[indices >= 0], dim_zero_cat(self.values).cpu()[order][indices >= 0]

    def drain(self) -> tuple[Tensor, Tensor]:
        """Return the sorted [items] indices and their [items, columns] values on the CPU, and reset."""
        indices, values = self.compute()
        self.reset()
        # torchmetrics squeezes a tensor of one element.
        return indices.view(-1), values if values.ndim else values.view(1, 1)

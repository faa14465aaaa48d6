"""The heuristic shifts of the paper's B.4, and shifts from the data's `kappa` and `margin` columns."""

import math

import torch
from torch import Tensor

from ..errors import require
from .base import FixedShift
from .context import TrainingContext


class _ScaledShift(FixedShift):
    """A shift with one coefficient.

    Args:
        coefficient: Multiply the shift by this coefficient.
    """

    def __init__(self, coefficient: float = 0.2) -> None:
        require(
            math.isfinite(coefficient) and coefficient,
            f"--model.uncertainty.coefficient must be a finite number other than 0, got {coefficient}",
        )
        self.coefficient = coefficient

    def _standardize_differences(self, values: Tensor) -> Tensor:
        """Return [pairs] z-scores of the chosen minus the rejected entry of [pairs, 2] values."""
        differences = (values[:, 0] - values[:, 1]).double()
        deviation = differences.std(correction=0)
        require(deviation > 1e-9, f"{type(self).__name__} would do nothing: it is the same for every pair")
        return (differences - differences.mean()) / deviation


class ConstantShift(_ScaledShift):
    """Subtracts a constant from every margin. It is a control for `gradient_variance`, whose mean it has."""

    def compute_margin_shifts(self, context: TrainingContext) -> Tensor:
        return torch.full((context.pair_count,), -self.coefficient)


class LengthShift(_ScaledShift):
    """Subtracts the chosen completion's token count minus the rejected one's, standardized."""

    def compute_margin_shifts(self, context: TrainingContext) -> Tensor:
        return -self.coefficient * self._standardize_differences(context.labels.completion_lengths)


class RarityShift(_ScaledShift):
    """Subtracts the standardized difference between the two completions' mean token rarity.

    A token's rarity is its negative log unigram frequency over the training completions.
    """

    def compute_margin_shifts(self, context: TrainingContext) -> Tensor:
        return -self.coefficient * self._standardize_differences(context.language_model.split.rarities)


class ColumnUncertainty(_ScaledShift):
    """Adds κ⁺ − κ⁻ − margin from the data's `kappa` and `margin` columns, times the coefficient."""

    includes_column_offsets = True

    def __init__(self, coefficient: float = 1.0) -> None:
        super().__init__(coefficient)

    def compute_margin_shifts(self, context: TrainingContext) -> Tensor:
        require(
            context.labels.margin_offsets.any(),
            "--model.uncertainty column needs --data.columns.kappa or .margin, with values that shift a pair",
        )
        return self.coefficient * context.labels.margin_offsets

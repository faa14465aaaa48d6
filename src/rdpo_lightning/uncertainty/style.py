"""A margin shift that explains the part of each label that named style features account for."""

import logging

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.style_features import StyleFeatures
from ..errors import require
from .base import OptionalWrapper, Uncertainty
from .context import TrainingContext
from .label_model.evidence import LabelEvidence
from .label_noise import LabelNoise

log = logging.getLogger(__name__)


class Style(OptionalWrapper):
    """Trains on z + γ·Δstyle, with γ fitted to the labels, so that the policy does not learn those features.

    Args:
        features: Remove the bias toward these features, from length, lists, headers, bold, emoji and
            position.
        patterns: Also remove the bias toward a match of each of these regular expressions.
        source: Also apply this estimator's shifts, weights and soft labels.

    Attributes:
        coefficients: Each feature's γ in log-odds, by name or pattern, once `fit` has begun.
        shifts: [pairs] γ·Δstyle, in the order of `data.frame()`; 0 if soft labels remove the style.
    """

    needs_features = True

    def __init__(
        self,
        features: list[str] | None = None,
        patterns: list[str] | None = None,
        source: Uncertainty | None = None,
    ) -> None:
        require(
            features or patterns,
            "the style estimator needs --model.uncertainty.features, such as [length], "
            "or --model.uncertainty.patterns",
        )
        for name, value in (("features", features), ("patterns", patterns)):
            require(not isinstance(value, str), f"--model.uncertainty.{name} must be a list, got {value!r}")
        super().__init__(source)
        self.features = features
        self.patterns = patterns
        self.style_features = StyleFeatures(features or [], patterns or [], "--model.uncertainty")
        self.coefficients: dict[str, float]
        self.shifts: Tensor

    def initialize(self, context: TrainingContext) -> None:
        model, features = context.language_model, self.style_features
        labels, units = list(features.labels), list(features.units)
        differences = features.compute_differences(model.split, model.tokenizer)
        # Raters may favor the longer completion, however small the difference.
        if "length" in features.names:
            differences = np.column_stack([differences, np.sign(differences[:, labels.index("length")])])
            labels.append("longer")
            units.append("being longer")

        targets, are_labels_unbiased = None, False
        if isinstance(self.wrapped, LabelNoise):
            evidence = self.wrapped.fit_labels(context, differences)
            # Its soft labels then follow the content alone, so a shift would remove the style twice.
            are_labels_unbiased = self.wrapped.uses_soft_labels
        else:
            super().initialize(context)
            evidence = LabelEvidence(model.split, [model.get_features()])
            targets = 1 - self.wrapped.get_flip_probabilities(torch.arange(context.pair_count))
        coefficients = evidence.fit_style_effects(differences, targets).coefficients
        self.coefficients = dict(zip(labels, coefficients.tolist(), strict=True))
        self.shifts = torch.from_numpy(differences @ coefficients).float() * (not are_labels_unbiased)
        if context.device_context.rank == 0:
            _log_coefficients(units, coefficients, differences)

    def get_margin_shifts(self, pair_indices: Tensor) -> Tensor:
        source_shifts = super().get_margin_shifts(pair_indices)
        return source_shifts + self.shifts[pair_indices].to(source_shifts.device, non_blocking=True)


def _log_coefficients(units: list[str], coefficients: NDArray, differences: NDArray) -> None:
    for unit, coefficient, column in zip(units, coefficients, differences.T, strict=True):
        if column.any():
            log.info("Style: %s is worth %+.2f in log-odds, which training removes.", unit, coefficient)
        else:
            log.warning("Style: no pair differs in %s, so there is nothing to remove.", unit)

"""The interface of an uncertainty estimator, and base classes for wrappers and for fixed shifts."""

import logging
from pathlib import Path
from typing import Literal

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from ..errors import require, require_choice
from .context import TrainingContext

log = logging.getLogger(__name__)
Sign = Literal["add", "subtract"]
# Training would silently ignore a subclass that defines one of version 0.4.0's hooks.
_RENAMED_HOOKS = {
    "prepare": "initialize",
    "shift": "get_margin_shifts",
    "weight": "get_loss_weights",
    "doubt": "get_flip_probabilities",
}


class Uncertainty(Callback):
    """Gives each training pair a margin shift, a loss weight or a soft label. No gradient flows through them.

    Attributes:
        needs_features: Whether the reference pass must compute `context.features`.
        needs_reference: Whether it reads `context.reference_logps`, even if the objective does not.
        includes_column_offsets: Whether its shifts already include the data's `margin` and `kappa` columns.
        is_stepwise: Whether only the current step's pairs have values.
        parameter_copy_count: The number of copies of the trainable parameters that it holds.
    """

    needs_features = False
    needs_reference = True
    includes_column_offsets = False
    is_stepwise = False
    parameter_copy_count = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for old_name, new_name in _RENAMED_HOOKS.items():
            if callable(getattr(cls, old_name, None)):
                raise TypeError(
                    f"{cls.__name__}.{old_name} is no longer called; "
                    f"rename it to {new_name}, as CHANGELOG.md shows"
                )

    def initialize(self, context: TrainingContext) -> None:
        """Called once before training, after the reference pass."""

    def get_margin_shifts(self, pair_indices: Tensor) -> Tensor:
        """Return [pairs] offsets to add to the margins of these pairs, which are in the current step."""
        return torch.zeros(len(pair_indices))

    def get_loss_weights(self, pair_indices: Tensor) -> Tensor:
        """Return [pairs] factors for their losses."""
        return torch.ones(len(pair_indices))

    def get_flip_probabilities(self, pair_indices: Tensor) -> Tensor:
        """Return [pairs] probabilities of a wrong label. The reversed pair's loss gets that weight."""
        return torch.zeros(len(pair_indices))

    def get_device_values(self) -> list[Tensor]:
        """Return 1-D fp32 tensors on the device, which the step copies to the host along with its metrics."""
        return []

    def on_device_values_read(self, module: LightningModule, values: list[Tensor]) -> None:
        """Called with the CPU copies of `get_device_values()`, before the optimizer applies the step."""

    def list_estimators(self) -> list[Uncertainty]:
        """Return this estimator and any that it wraps. The Trainer runs each as a callback."""
        return [self]

    def save(self, export_directory: Path) -> None:
        """Add files to the export."""


class UncertaintyWrapper(Uncertainty):
    """An estimator that delegates every hook to another one, `wrapped`, unless a subclass overrides it."""

    needs_reference = False  # `list_estimators` includes `wrapped`, which declares its requirement itself.

    def __init__(self, wrapped: Uncertainty) -> None:
        self.wrapped = wrapped
        self.needs_features = self.needs_features or wrapped.needs_features
        self.includes_column_offsets = wrapped.includes_column_offsets
        self.is_stepwise = wrapped.is_stepwise

    def map_indices(self, pair_indices: Tensor) -> Tensor:
        """Return the [pairs] indices whose values these pairs get."""
        return pair_indices

    def initialize(self, context: TrainingContext) -> None:
        self.wrapped.initialize(context)

    def get_margin_shifts(self, pair_indices: Tensor) -> Tensor:
        return self.wrapped.get_margin_shifts(self.map_indices(pair_indices))

    def get_loss_weights(self, pair_indices: Tensor) -> Tensor:
        return self.wrapped.get_loss_weights(self.map_indices(pair_indices))

    def get_flip_probabilities(self, pair_indices: Tensor) -> Tensor:
        return self.wrapped.get_flip_probabilities(self.map_indices(pair_indices))

    def get_device_values(self) -> list[Tensor]:
        return self.wrapped.get_device_values()

    def on_device_values_read(self, module: LightningModule, values: list[Tensor]) -> None:
        self.wrapped.on_device_values_read(module, values)

    def list_estimators(self) -> list[Uncertainty]:
        return [*self.wrapped.list_estimators(), self]

    def save(self, export_directory: Path) -> None:
        self.wrapped.save(export_directory)


class OptionalWrapper(UncertaintyWrapper):
    """An estimator that also applies the values of another one, `source`, if that is not None."""

    def __init__(self, source: Uncertainty | None) -> None:
        super().__init__(validate_source(source) or Uncertainty())
        self.source = source

    def list_estimators(self) -> list[Uncertainty]:
        return super().list_estimators() if self.source else [self]


class FixedShift(Uncertainty):
    """Margin shifts that are known before training.

    Attributes:
        shifts: [pairs] in the order of `data.frame()`, once `fit` has begun.
    """

    needs_reference = False
    shifts: Tensor

    def compute_margin_shifts(self, context: TrainingContext) -> Tensor:
        """Return [pairs] the shift of every training pair."""
        raise NotImplementedError

    def initialize(self, context: TrainingContext) -> None:
        self.shifts = shifts = self.compute_margin_shifts(context).float()
        if context.device_context.rank == 0 and shifts.any():
            log.info(
                "Margins are shifted by %.3g on average, from %.3g to %.3g",
                shifts.mean(),
                shifts.min(),
                shifts.max(),
            )

    def get_margin_shifts(self, pair_indices: Tensor) -> Tensor:
        return self.shifts[pair_indices]


def validate_source(source: Uncertainty | None) -> Uncertainty | None:
    require(
        source is None or isinstance(source, Uncertainty),
        f"--model.uncertainty.source must be an Uncertainty, such as FeatureUncertainty(), got {source!r}",
    )
    return source


def validate_sign(sign: Sign) -> Sign:
    require_choice("--model.uncertainty.sign", sign, ("add", "subtract"))
    return sign


def apply_sign(values: Tensor, sign: Sign) -> Tensor:
    return values if sign == "add" else -values

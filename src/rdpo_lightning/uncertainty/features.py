"""κ for each completion, from the reference's hidden states (Eq. 19)."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..checkpoint.feature_kappa import CHECKPOINT_KEY, DEFAULT_RIDGE, FeatureKappa
from ..checkpoint.schema import Checkpoint
from ..errors import require_minimum, require_positive
from .base import FixedShift, Sign, apply_sign, validate_sign
from .context import TrainingContext


class FeatureUncertainty(FixedShift):
    """Shifts each margin by κ⁺ − κ⁻, where κ is large for a completion that few comparisons resemble.

    Args:
        multiplier: κ is this many standard deviations of a linear reward's estimate.
        ridge: This is λ, the precision of that reward's prior.
        sign: "add" is pessimistic, as in Eq. 5. "subtract" is the sign that the paper prints.

    Attributes:
        kappa: [pairs, 2] in the order of `data.frame()`, once `fit` has begun.
        model: Computes κ for any other features. It is saved with the export.
    """

    needs_features = True

    def __init__(self, multiplier: float = 1.0, ridge: float = DEFAULT_RIDGE, sign: Sign = "add") -> None:
        require_positive("--model.uncertainty.multiplier", multiplier)
        require_minimum("--model.uncertainty.ridge", ridge, 0.0001)
        self.multiplier = multiplier
        self.ridge = ridge
        self.sign = validate_sign(sign)
        self.kappa: Tensor
        self.model: FeatureKappa

    def compute_margin_shifts(self, context: TrainingContext) -> Tensor:
        features = context.language_model.get_features()
        self.model = FeatureKappa.fit(features, self.multiplier, self.ridge)
        self.kappa = features.map_chunks(self.model)
        return apply_sign(self.kappa[:, 0] - self.kappa[:, 1], self.sign)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        checkpoint[CHECKPOINT_KEY] = vars(self.model).copy()  # For `rdpo export`. Resuming fits it again.

    def save(self, export_directory: Path) -> None:
        self.model.write(export_directory)

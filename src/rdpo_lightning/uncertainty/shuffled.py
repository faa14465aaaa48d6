"""The control that keeps an estimator's values and removes their association with the pairs."""

import random

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..data.loaders import MicroBatch
from .base import Uncertainty, UncertaintyWrapper, validate_source
from .context import TrainingContext
from .gradient_variance import GradientVariance


class Shuffled(UncertaintyWrapper):
    """Gives each pair another pair's values, as a control.

    For κ̂ that pair is in the same step, and otherwise it is any pair.

    Args:
        source: Shuffle this estimator's values. The default is `gradient_variance`.
    """

    def __init__(self, source: GradientVariance | Uncertainty | None = None) -> None:
        self.source = validate_source(source) or GradientVariance()
        super().__init__(self.source)
        self._permutation: dict[int, int] = {}

    def initialize(self, context: TrainingContext) -> None:
        super().initialize(context)
        self._seed = context.sampler.seed
        self._permute(list(range(context.pair_count)), f"{self._seed} shuffled")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: MicroBatch, batch_idx: int
    ) -> None:
        if self.is_stepwise and batch.global_batch:
            self._permute(batch.global_batch.indices.tolist(), f"{self._seed} shuffled {trainer.global_step}")

    def _permute(self, indices: list[int], seed: str) -> None:
        # A single cycle, so that the permutation has no fixed point.
        order = random.Random(seed).sample(indices, len(indices))
        self._permutation = dict(zip(order, order[1:] + order[:1], strict=True))

    def map_indices(self, pair_indices: Tensor) -> Tensor:
        return torch.tensor([self._permutation[index] for index in pair_indices.tolist()])

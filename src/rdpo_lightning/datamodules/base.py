"""What the training step needs from a DataModule."""

from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from ..data.loaders import TrainLoader
from ..data.sampler import TrainBatchSampler


class PairDataModule(LightningDataModule):
    """A DataModule whose training order is one seeded plan.

    Attributes:
        sampler: That plan, once `fit` has begun.
    """

    sampler: TrainBatchSampler

    def get_trainer(self) -> Trainer:
        assert self.trainer is not None
        return self.trainer

    def get_votes(self, split_name: str) -> Tensor | None:
        """Return [pairs, 2] votes for the completions of a split, if the data has any."""
        return None

    def train_dataloader(self) -> TrainLoader:
        trainer = self.get_trainer()
        return TrainLoader(self.sampler, lambda: trainer.global_step)

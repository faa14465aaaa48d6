"""Validating the steps that Lightning's schedule omits: the last one, and one at which a run was stopped."""

from lightning.pytorch import Callback, LightningModule, Trainer

from ..checkpoint.discovery import VALIDATION_KEY
from ..checkpoint.schema import Checkpoint
from ..data.loaders import MicroBatch
from ..internals.lightning import is_validation_due, run_validation
from ..trainer_state import is_fitting


class ValidationSchedule(Callback):
    """Makes a run stop between optimizer steps, with its last step validated exactly once."""

    def __init__(self) -> None:
        self._due_step = self._validated_step = -1
        self._is_stop_deferred = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._due_step == trainer.global_step:  # Lightning would skip it on resuming.
            self.validate_once(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: MicroBatch, batch_idx: int
    ) -> None:
        # A callback may request a stop after any micro-batch.
        should_stop = trainer.should_stop or self._is_stop_deferred
        trainer.should_stop = should_stop and batch.ends_step
        self._is_stop_deferred = should_stop and not batch.ends_step
        if batch.ends_step and is_validation_due(trainer):
            self._due_step = trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_fitting(trainer) and not trainer.sanity_checking:
            self._validated_step = trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning calls this before the hooks of the callbacks that monitor a metric.
        if trainer.fit_loop.done:
            self.validate_once(trainer)

    def validate_once(self, trainer: Trainer) -> None:
        """Validate the current step, unless this run or the one that it resumes has done so."""
        if self._validated_step != trainer.global_step:
            run_validation(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        statuses = {self._due_step: "due", self._validated_step: "complete"}
        checkpoint[VALIDATION_KEY] = statuses.get(trainer.global_step)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if checkpoint.get(VALIDATION_KEY) == "due":
            self._due_step = checkpoint["global_step"]
        elif checkpoint.get(VALIDATION_KEY) == "complete":
            self._validated_step = checkpoint["global_step"]

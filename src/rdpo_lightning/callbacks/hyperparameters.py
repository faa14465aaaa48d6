"""Logging a run's resolved hyperparameters, and TensorBoard's layout."""

from collections.abc import Callable

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from ..checkpoint.schema import RunRecord
from ..data.loaders import MicroBatch
from .tensorboard import write_hyperparameters, write_layout


class HyperparameterLogger(Callback):
    """Sends plain values to every logger. `save_hyperparameters` would put objects in each checkpoint."""

    def __init__(self, build_run_record: Callable[[], RunRecord]) -> None:
        self._build_run_record = build_run_record
        self._has_layout = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_autolog_hparams:
            return
        record = self._build_run_record()
        values = {"policy": record.policy_name, "task": record.model.task, "lora": record.model.lora}
        values |= record.training | record.data
        values = {name: value for name, value in values.items() if "hash" not in name}
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger) and trainer.is_global_zero:
                write_hyperparameters(logger, values)
            else:
                logger.log_hyperparams(values)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: MicroBatch, batch_idx: int
    ) -> None:
        if self._has_layout or not batch.ends_step:
            return
        self._has_layout = True  # The first step has shown which metrics this run has.
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                write_layout(logger, trainer.callback_metrics)

"""Tracking the best checkpoint of a run that monitors a metric, across resumptions."""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ..checkpoint.discovery import is_quality_metric, relocate_checkpoint
from ..checkpoint.schema import Checkpoint
from ..internals.lightning import (
    check_at_validation_end_by_default,
    rank_at_next_validation,
    rank_only_at_validation_end,
)
from ..trainer_state import is_fitting

log = logging.getLogger(__name__)


class EarlyStoppingCheckpoint(ModelCheckpoint):
    """Saves the best step of an `EarlyStopping` that has no monitoring `ModelCheckpoint` beside it."""

    # Whether a missing metric is an error is for `EarlyStopping.strict` to decide.
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_train_epoch_end(trainer, pl_module)


def list_model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def is_checkpointing_enabled(trainer: Trainer) -> bool:
    return any(not isinstance(callback, EarlyStoppingCheckpoint) for callback in trainer.checkpoint_callbacks)


def find_monitoring_checkpoint(trainer: Trainer) -> ModelCheckpoint | None:
    """Return the callback whose `best_model_path` is exported."""
    callbacks = list_model_checkpoints(trainer)
    return next((other for other in callbacks if is_quality_metric(other.monitor) and other.save_top_k), None)


def install_monitoring_checkpoint(trainer: Trainer) -> None:
    """Make it the first checkpoint callback, which is the one that Lightning's `ckpt_path="best"` reads.

    Returning it from `configure_callbacks` would remove the user's `ModelCheckpoint`s.
    """
    for callback in trainer.early_stopping_callbacks:
        if _is_validation_metric(callback.monitor):
            check_at_validation_end_by_default(callback)
    monitoring, early_stopping = find_monitoring_checkpoint(trainer), trainer.early_stopping_callback
    if early_stopping and not monitoring:
        monitoring = EarlyStoppingCheckpoint(
            filename="best-{epoch}-{step}", monitor=early_stopping.monitor, mode=early_stopping.mode
        )
    if monitoring:
        others = [callback for callback in trainer.callbacks if callback is not monitoring]  # type: ignore[attr-defined]
        trainer.callbacks = [monitoring, *others]  # type: ignore[attr-defined]


class BestCheckpoint(Callback):
    """Has each `ModelCheckpoint` rank a step by that step's own metric, and keep its ranking on resuming."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._validation_monitors = [
            callback
            for callback in list_model_checkpoints(trainer)
            if _is_validation_metric(callback.monitor)
        ]
        for callback in self._validation_monitors:
            rank_only_at_validation_end(callback)

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        # With an interval in steps or seconds, the callback would use an earlier step's metric.
        # Without the metric, it waits for the next validation.
        for callback in self._validation_monitors:
            if not callback.every_n_epochs:
                trainer.callback_metrics.pop(str(callback.monitor), None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_fitting(trainer) and _is_last_step(trainer):
            for callback in self._validation_monitors:
                rank_at_next_validation(callback)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        states = checkpoint["callbacks"]
        for callback in list_model_checkpoints(trainer):
            if not (state := states.get(callback.state_key)):
                continue
            _relocate_ranking(state, Path(str(trainer.ckpt_path)).absolute().parent)
            # Lightning discards the ranking of another directory. It never deletes a file outside its own.
            state["dirpath"] = callback.dirpath
            best_path = state["best_model_path"]
            if is_quality_metric(callback.monitor) and best_path and not Path(best_path).exists():
                del states[callback.state_key]
                if is_fitting(trainer) and trainer.is_global_zero:
                    log.warning(
                        "%s no longer exists, so the best %s is selected among the remaining steps.",
                        best_path,
                        callback.monitor,
                    )
        for early_stopping in trainer.early_stopping_callbacks:
            # Lightning would train on after resuming a run that has already stopped early.
            if is_fitting(trainer) and states.get(early_stopping.state_key, {}).get("stopping_reason"):
                trainer.should_stop = True


def _is_validation_metric(monitor: str | None) -> bool:
    return monitor is not None and monitor.startswith("eval/")


def _is_last_step(trainer: Trainer) -> bool:
    return trainer.should_stop or trainer.global_step >= trainer.datamodule.sampler.step_count  # type: ignore[attr-defined]


def _relocate_ranking(state: dict[str, Any], directory: Path) -> None:
    """Update the paths in a `ModelCheckpoint`'s state, whose checkpoint is now in `directory`."""

    def relocate(path: str) -> str:
        return path and str(relocate_checkpoint(path, state["dirpath"], directory))

    state["best_k_models"] = {relocate(path): score for path, score in state["best_k_models"].items()}
    for key in ("best_model_path", "kth_best_model_path"):
        state[key] = relocate(state[key])

"""The directory and the run id of every checkpoint, and the checkpoints that no `ModelCheckpoint` writes."""

from pathlib import Path
from uuid import uuid4
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer

from ..checkpoint.discovery import RUN_ID_KEY
from ..checkpoint.schema import Checkpoint
from ..internals.lightning import get_current_checkpoint_path
from ..storage.atomic import find_unused_path
from ..trainer_state import get_run_directory
from .best_checkpoint import find_monitoring_checkpoint, is_checkpointing_enabled, list_model_checkpoints

# Each stage gets new callbacks, and a second `fit` with the same Trainer continues the same run.
_run_ids: WeakKeyDictionary[Trainer, str] = WeakKeyDictionary()


class RunCheckpoints(Callback):
    """Keeps checkpoints under the run's directory, whatever the logger, and writes `latest.ckpt` there."""

    def __init__(self) -> None:
        self._latest_path: Path | None = None
        self._latest_step = -1
        # The step and the best checkpoint's path at the last save that included the callbacks' state.
        self._saved_progress: tuple[int, str | None] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run_directory = get_run_directory(trainer).absolute()
        _run_ids[trainer] = trainer.strategy.broadcast(_run_ids.get(trainer, uuid4().hex))
        for callback in list_model_checkpoints(trainer):
            callback.dirpath = callback.dirpath or str(self._run_directory / "checkpoints")

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        checkpoint[RUN_ID_KEY] = _run_ids[trainer]
        self._saved_progress = _get_progress(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        _run_ids[trainer] = checkpoint.get(RUN_ID_KEY, _run_ids[trainer])

    def save_latest(self, trainer: Trainer) -> Path:
        """Write or replace this run's `latest.ckpt`, and return its path. Every rank must call this."""
        default_path = self._run_directory / "checkpoints/latest.ckpt"
        self._latest_path = self._latest_path or trainer.strategy.broadcast(find_unused_path(default_path))
        trainer.save_checkpoint(self._latest_path, weights_only=False)
        self._latest_step = trainer.global_step
        return self._latest_path

    def save_last_step(self, trainer: Trainer) -> None:
        """Ensure that the run's directory has a checkpoint of the current step, and of the current best."""
        if not is_checkpointing_enabled(trainer):
            return
        paths = [
            get_current_checkpoint_path(callback, trainer.global_step)
            for callback in list_model_checkpoints(trainer)
            if not callback.save_weights_only
        ]
        is_latest_current = self._latest_step == trainer.global_step
        is_in_run_directory = is_latest_current or any(
            Path(path).resolve().is_relative_to(self._run_directory.resolve()) for path in paths if path
        )
        if not is_in_run_directory or self._saved_progress != _get_progress(trainer):
            self.save_latest(trainer)
        elif self._latest_path and not is_latest_current:  # Its name would now be false.
            trainer.strategy.remove_checkpoint(self._latest_path)


def _get_progress(trainer: Trainer) -> tuple[int, str | None]:
    monitoring = find_monitoring_checkpoint(trainer)
    return trainer.global_step, monitoring.best_model_path if monitoring else None

"""Writing the trained model when `fit` ends."""

from collections.abc import Callable, Mapping
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..checkpoint.files import read_checkpoint_summary
from ..checkpoint.shards import open_full_tensors
from ..storage.atomic import find_unused_path, write_atomically
from ..trainer_state import get_run_directory
from .best_checkpoint import find_monitoring_checkpoint


class Export(Callback):
    """Calls `write` on rank 0, with the full state dict, its step and a directory to create.

    Attributes:
        directory: The last export.
    """

    def __init__(self, write: Callable[[Mapping[str, Tensor], int, Path], None]) -> None:
        self._write = write
        self.directory: Path | None = None

    def load_exported_step(self, trainer: Trainer) -> int:
        """Load the best checkpoint into the module if the run monitors a metric. Return the module's step."""
        self._step, self._reason = trainer.global_step, "the last"
        monitoring = find_monitoring_checkpoint(trainer)
        if not (monitoring and monitoring.best_model_path):
            return self._step
        strategy, path = trainer.strategy, Path(monitoring.best_model_path)
        step = read_checkpoint_summary(path)["global_step"] if trainer.is_global_zero else 0
        self._step = strategy.broadcast(step)
        self._reason = f"which has the best {monitoring.monitor} of the run's {trainer.global_step} steps"
        if self._step != trainer.global_step:
            checkpoint = strategy.load_checkpoint(path)
            strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
        return self._step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # In a notebook, any output inside Lightning's live progress bar can crash it, so this hook is late.
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        directory = trainer.strategy.broadcast(find_unused_path(get_run_directory(trainer) / "export"))
        with open_full_tensors(
            trainer.strategy.lightning_module_state_dict(), directory.parent
        ) as state_dict:
            if trainer.is_global_zero:
                with write_atomically(directory) as temporary_directory:
                    self._write(state_dict, self._step, temporary_directory)
        if trainer.is_global_zero:
            # One line at a time: in a notebook, Lightning's progress bar crashes on an unfinished line.
            print(f"Exported step {self._step}, {self._reason}")
            print(f"The tuned model is in {directory}")
        trainer.strategy.barrier()
        self.directory = directory

"""A Trainer's progress, in optimizer steps. Lightning's bars count micro-batches."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from ..data.loaders import MicroBatch
from ..data.sampler import TrainBatchSampler
from ..data.split import Split
from ..internals.lightning import is_default_progress_bar
from ..reports.progress import Progress


class StepProgress(ProgressBar):
    """Shows one bar for the whole of `fit`, and one for each evaluation. It reads no value from a device."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._training: Progress | None = None
        self._evaluation: Progress | None = None

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def print(self, *args: object, sep: str = " ", **kwargs: Any) -> None:
        if self._is_enabled:
            with Progress.external_write_mode():
                print(*args, sep=sep, **kwargs)

    def close(self) -> None:
        for progress in (self._evaluation, self._training):
            if progress is not None:
                progress.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sampler: TrainBatchSampler = trainer.datamodule.sampler  # type: ignore[attr-defined]
        self._token_count, step_count = 0, self._sampler.step_count
        self._training = Progress(
            desc="Training",
            unit="steps",
            total=int(step_count) if math.isfinite(step_count) else None,
            initial=trainer.global_step,
            disable=not self._is_enabled,
            leave=True,
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: MicroBatch, batch_idx: int
    ) -> None:
        progress, examples = self._training, self._sampler.examples
        if progress is None or progress.disable or not (batch.global_batch and batch.ends_step):
            return
        details = [
            f"{name.removeprefix('train/')} {value:.3g}"
            for name, value in trainer.progress_bar_metrics.items()
        ]
        if isinstance(examples, Split):  # A table has no tokens.
            self._token_count += sum(
                examples.token_counts[index] for index in batch.global_batch.indices.tolist()
            )
            details.insert(0, f"{self._token_count / progress.format_dict['elapsed']:,.0f} tokens/s")
        progress.set_postfix_str(", ".join(details), refresh=False)
        progress.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.close()

    def _start_evaluation(self, description: str, batch_counts: list[int | float]) -> None:
        self._evaluation = Progress(
            desc=description, unit="batches", total=int(sum(batch_counts)), disable=not self._is_enabled
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._start_evaluation("Validation", counts)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation("Test", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation("Prediction", trainer.num_predict_batches)

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        assert self._evaluation is not None
        self._evaluation.update()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._evaluation is not None
        self._evaluation.close()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def install_step_progress(trainer: Trainer) -> None:
    """Replace the bar that the Trainer added by default. A bar that the user configured stays."""
    trainer.callbacks = [  # type: ignore[attr-defined]
        StepProgress() if is_default_progress_bar(callback) else callback
        for callback in trainer.callbacks  # type: ignore[attr-defined]
    ]

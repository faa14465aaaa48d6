"""The callbacks that every module adds to its Trainer."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from ..checkpoint.discovery import require_local_path
from ..internals.lightning import call_after_fit_loop, run_isolated_validation
from ..trainer_state import is_fitting
from .best_checkpoint import BestCheckpoint, install_monitoring_checkpoint, list_model_checkpoints
from .checkpoints import RunCheckpoints
from .export import Export
from .hyperparameters import HyperparameterLogger
from .preemption import Preemption
from .progress import install_step_progress
from .report import Report
from .time_limit import TimeLimit
from .validation import ValidationSchedule


def build_run_callbacks(trainer: Trainer, report: Report, export: Export) -> list[Callback]:
    require_local_path("--trainer.default_root_dir", trainer.default_root_dir)
    for callback in list_model_checkpoints(trainer):
        require_local_path("ModelCheckpoint's dirpath", callback.dirpath)
    install_monitoring_checkpoint(trainer)
    install_step_progress(trainer)
    module: Any = trainer.lightning_module
    validation, checkpoints = ValidationSchedule(), RunCheckpoints()

    def finish_run() -> None:
        validation.validate_once(trainer)
        checkpoints.save_last_step(trainer)
        step = export.load_exported_step(trainer)
        if report.validated_step != step:  # The reported metrics are those of the exported model.
            run_isolated_validation(trainer, step)

    if is_fitting(trainer) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        call_after_fit_loop(trainer, finish_run)
    # A checkpoint that `Preemption` saves must have the current state of the callbacks before it.
    return [
        HyperparameterLogger(module.build_run_record),
        report,
        checkpoints,
        BestCheckpoint(),
        TimeLimit(),
        validation,
        Preemption(checkpoints),
        export,
    ]

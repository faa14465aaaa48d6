"""Plain values read from a Trainer, for code that should not depend on one."""

import os
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from .distributed.device import PRECISION_DTYPES, DeviceContext
from .errors import require


def get_device_context(trainer: Trainer) -> DeviceContext:
    require(
        trainer.precision in PRECISION_DTYPES,
        f"--trainer.precision must be one of {', '.join(PRECISION_DTYPES)}, got {trainer.precision}: "
        "trainable parameters stay in fp32, since half precision rounds small updates away",
    )
    return DeviceContext(
        trainer.strategy.root_device,
        PRECISION_DTYPES[trainer.precision],
        trainer.global_rank,
        trainer.world_size,
        is_quiet=not trainer.is_global_zero or trainer.progress_bar_callback is None,
        is_sharded=is_sharded(trainer),
    )


def is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)


def is_fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit"


def get_run_directory(trainer: Trainer) -> Path:
    """Return the directory for the run's files. Every rank must call this, since it broadcasts."""
    logger, directory = trainer.logger, Path(trainer.default_root_dir)
    if isinstance(logger, TensorBoardLogger | CSVLogger) and "://" not in logger.log_dir:
        directory = Path(logger.log_dir)
    elif logger and trainer.is_global_zero:
        # `trainer.log_dir` is the working directory under W&B, and None under a remote MLflow.
        version = f"version_{logger.version}" if isinstance(logger.version, int) else logger.version
        directory = directory / (logger.name or "") / (version or "")
    return trainer.strategy.broadcast(directory)


def get_run_seed() -> int:
    """Return the seed that was passed to `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))

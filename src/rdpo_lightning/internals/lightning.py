"""Lightning's private API."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    RichProgressBar,
    Timer,
    TQDMProgressBar,
)
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.utilities.imports import _RICH_AVAILABLE


def has_trainer(module: LightningModule) -> bool:
    """`load_from_checkpoint` runs the hooks without one, and `module.trainer` then raises."""
    return module._trainer is not None


def is_default_progress_bar(callback: Callback) -> bool:
    """Return whether this equals the bar that a Trainer adds if it is given none. It must be unused."""
    default_class = RichProgressBar if _RICH_AVAILABLE else TQDMProgressBar
    return type(callback) is default_class and vars(callback) == vars(default_class())


def set_sigterm_handler(trainer: Trainer, handler: Callable[[int, FrameType | None], None]) -> None:
    """Replace the handler that the Trainer installs when a stage starts."""
    trainer._signal_connector._sigterm_notifier_fn = handler  # type: ignore[method-assign, assignment]


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Remove the collective with which the training loop checks for SIGTERM at every micro-batch."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _do_nothing  # type: ignore[method-assign]


def take_over_step_timers(trainer: Trainer) -> list[Timer]:
    """Disable the check that each timer with a duration makes after every batch, and return those timers."""
    timers = [
        callback
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if isinstance(callback, Timer) and callback._interval == "step" and callback._duration is not None
    ]
    for timer in timers:
        vars(timer)["on_train_batch_end"] = _do_nothing
    return timers


def get_requeue_signal(trainer: Trainer) -> int | None:
    """Return the signal on which Lightning requeues a SLURM job. One device's strategy has no environment."""
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        return environment.requeue_signal
    return None


def disable_requeue_checkpoint(trainer: Trainer) -> None:
    """Under SLURM, a stage without a `ckpt_path` would load any `hpc_ckpt_N.ckpt` in the root directory."""
    trainer._checkpoint_connector._user_managed = True


def call_after_fit_loop(trainer: Trainer, function: Callable[[], None]) -> None:
    """`on_train_end` is skipped if no step is left, and at `on_fit_end` the model has left the device."""
    loop = trainer.fit_loop

    def run_loop() -> None:
        del loop.run  # This restores the class's method.
        loop.run()
        function()

    loop.run = run_loop  # type: ignore[method-assign]


def is_validation_due(trainer: Trainer) -> bool:
    """Return whether the training loop will validate after the current batch."""
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def run_validation(trainer: Trainer) -> None:
    """Run `fit`'s validation loop between two training batches, and log it at the preceding step's index."""
    if not trainer.enable_validation:
        return
    loop = trainer.fit_loop.epoch_loop
    logger_step, loop._batches_that_stepped = loop._batches_that_stepped, max(trainer.global_step - 1, 0)
    trainer.lightning_module.on_validation_model_zero_grad()
    trainer.validating = True
    loop.val_loop.run()
    trainer.training = True
    loop._batches_that_stepped = logger_step


def run_isolated_validation(trainer: Trainer, step: int) -> None:
    """Validate without callbacks and loggers, while `trainer.global_step` is `step`."""
    state: Any = trainer
    counters = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
    originals = state.callbacks, state.loggers, counters.completed
    state.callbacks, state.loggers, counters.completed = [], [], step
    try:
        run_validation(trainer)
    finally:
        state.callbacks, state.loggers, counters.completed = originals


def get_current_checkpoint_path(callback: ModelCheckpoint, step: int) -> str | None:
    """Return the path to which the callback saved this step, if that was its last save."""
    return callback._last_checkpoint_saved if callback._last_global_step_saved == step else None


def rank_only_at_validation_end(callback: ModelCheckpoint) -> None:
    """At the end of an epoch, a validation metric may be that of an earlier step."""
    callback._save_on_train_epoch_end = False


def check_at_validation_end_by_default(callback: EarlyStopping) -> None:
    """Its `setup` would take a `val_check_interval` of 1 batch for 1.0, a whole epoch."""
    callback._check_on_train_epoch_end = bool(callback._check_on_train_epoch_end)


def rank_at_next_validation(callback: ModelCheckpoint) -> None:
    """Make the callback consider the next validation, whatever its interval."""
    callback._defer_save_until_validation = True


def disable_eval_mode_warning(trainer: Trainer) -> None:
    """Remove this Trainer's warning that training starts with modules in evaluation mode."""
    trainer.fit_loop._warn_if_modules_in_eval_mode = _do_nothing  # type: ignore[method-assign]


def _do_nothing(*_: object) -> None:
    pass


def replace_strategy_class(strategy: Strategy, subclass: type[Strategy]) -> None:
    """A Trainer's strategy cannot be replaced, so an instance that the user built is extended."""
    strategy.__class__ = subclass


def requests_activation_checkpointing(strategy: FSDPStrategy) -> bool:
    return bool(strategy._activation_checkpointing_kwargs)


def get_parallel_sizes(strategy: ModelParallelStrategy) -> tuple[int | str, int | str]:
    """Return the configured data-parallel and tensor-parallel sizes."""
    return strategy._data_parallel_size, strategy._tensor_parallel_size


def set_parallel_sizes(
    strategy: ModelParallelStrategy, data_parallel_size: int, tensor_parallel_size: int
) -> None:
    strategy._data_parallel_size, strategy._tensor_parallel_size = data_parallel_size, tensor_parallel_size


class ExtensibleCLI(LightningCLI):
    """A `LightningCLI` with hooks for a subcommand's options and for `--ckpt_path`."""

    def extend_subcommand_parser(self, parser: LightningArgumentParser, subcommand: str) -> None:
        raise NotImplementedError

    def resolve_checkpoint_path(self) -> None:
        raise NotImplementedError

    def _prepare_subcommand_parser(
        self, klass: type, subcommand: str, **kwargs: Any
    ) -> LightningArgumentParser:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        self.extend_subcommand_parser(parser, subcommand)
        return parser

    def _parse_ckpt_path(self) -> None:
        # The original would let the checkpoint's hyperparameters override the command line.
        self.resolve_checkpoint_path()


def rebuild_loop_progress(checkpoint: dict[str, Any], steps_per_epoch: int, micro_batch_count: int) -> None:
    """Rebuild the loops' counters from the optimizer step alone, as if it had just been taken.

    The stored ones count another run's micro-batches, and treat an interrupted epoch as a complete one.
    """
    step, loop = checkpoint["global_step"], checkpoint["loops"]["fit_loop"]
    epoch, completed_steps = divmod(step, steps_per_epoch)

    def build_counters(count: int, unfinished_count: int = 0) -> dict[str, int]:
        return {"ready": count, "started": count, "processed": count, "completed": count - unfinished_count}

    # Lightning keeps the batch counters only if an epoch has started.
    loop["epoch_progress"] = {
        scope: build_counters(epoch) | {"ready": epoch + 1} for scope in ("total", "current")
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step - 1
    loop["epoch_loop.batch_progress"] = {
        "total": build_counters(step * micro_batch_count, unfinished_count=1),
        "current": build_counters(completed_steps * micro_batch_count, unfinished_count=1),
        "is_last_batch": False,
    }
    loop["epoch_loop.val_loop.batch_progress"].update(total=build_counters(0), current=build_counters(0))

"""Saving a run when it receives a signal, and periodically in case it is killed."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..data.loaders import MicroBatch
from ..distributed.collectives import all_reduce_on_host
from ..internals.lightning import disable_sigterm_broadcast, get_requeue_signal, set_sigterm_handler
from .best_checkpoint import is_checkpointing_enabled
from .checkpoints import RunCheckpoints
from .progress import StepProgress

SECONDS_BETWEEN_SAVES = 30 * 60
# A request to save without exiting. No signal has this number.
_PERIODIC_SAVE = 0
_SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none.
_OUTPUT_DESCRIPTORS = (1, 2)


class Preemption(Callback):
    """Handles a signal to any rank at the end of the step, when no κ̂ pass has perturbed the parameters."""

    def __init__(self, checkpoints: RunCheckpoints) -> None:
        self._checkpoints = checkpoints
        self._pending_signals: list[int] = []
        self._requeue_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._last_save_time = self._last_signal_time = time.monotonic()
        self._is_training = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Outside training there is nothing to save. Lightning's handler would continue, or hang two ranks.
        set_sigterm_handler(trainer, exit_on_signal)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_training, self._last_save_time = True, time.monotonic()
        disable_sigterm_broadcast(trainer)  # It waits for the device at every micro-batch.
        if threading.current_thread() is not threading.main_thread():
            return
        # Lightning restores the previous handlers when the run ends.
        requeue_signal = get_requeue_signal(trainer)
        if requeue_signal and callable(handler := signal.getsignal(requeue_signal)):
            self._requeue_handlers[requeue_signal] = handler
        signal_numbers = [signal.SIGTERM, signal.SIGINT, *self._requeue_handlers]
        if _SIGHUP and signal.getsignal(_SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
            signal_numbers.append(_SIGHUP)
        for signal_number in signal_numbers:
            signal.signal(signal_number, self._record_signal)

    def _record_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        # A launcher may forward the same Ctrl-C that the terminal has just sent.
        is_repeated = signal_number in self._pending_signals and time.monotonic() > self._last_signal_time + 1
        if signal_number == signal.SIGINT and is_repeated:
            raise KeyboardInterrupt
        if signal_number == _SIGHUP:
            _redirect_closed_outputs()
        self._pending_signals.append(signal_number)
        self._last_signal_time = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: MicroBatch, batch_idx: int
    ) -> None:
        if batch.ends_step:
            self._handle_signals(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._is_training:
            self._handle_signals(trainer)

    def _handle_signals(self, trainer: Trainer) -> None:
        request_counts = torch.zeros(signal.NSIG, dtype=torch.int32)
        request_counts[self._pending_signals.copy()] = 1
        is_save_due = time.monotonic() > self._last_save_time + SECONDS_BETWEEN_SAVES
        request_counts[_PERIODIC_SAVE] = is_save_due and is_checkpointing_enabled(trainer)
        signal_numbers = set(all_reduce_on_host(request_counts).nonzero()[:, 0].tolist())
        for signal_number in signal_numbers & self._requeue_handlers.keys():
            # Lightning's handler saves the checkpoint that the requeued job loads, and calls `scontrol`.
            self._requeue_handlers[signal_number](signal_number, None)
            self._exit(trainer, signal_number, trainer.default_root_dir)
        if not signal_numbers:
            return
        path = self._checkpoints.save_latest(trainer)
        self._last_save_time = time.monotonic()
        if signal_numbers != {_PERIODIC_SAVE}:
            self._exit(trainer, max(signal_numbers), path)

    def _exit(self, trainer: Trainer, signal_number: int, resume_path: str | Path) -> None:
        if _SIGHUP in self._pending_signals:
            _redirect_closed_outputs()
        if trainer.is_global_zero:
            message = f"Stopped after step {trainer.global_step}. Resume with --ckpt_path {resume_path}"
            if isinstance(progress_bar := trainer.progress_bar_callback, StepProgress):
                progress_bar.close()
            print(file=sys.stderr)  # This ends the line of any other progress bar.
            print(message, file=sys.stderr)
        trainer.strategy.barrier()
        exit_on_signal(signal_number)


def exit_on_signal(signal_number: int, _frame: FrameType | None = None) -> None:
    raise SystemExit(128 + signal_number)


def _redirect_closed_outputs() -> None:
    """A write to a closed terminal, or to a pipe whose reader ended with it, would raise before the save."""
    poller = select.poll()
    for descriptor in _OUTPUT_DESCRIPTORS:
        poller.register(descriptor, select.POLLHUP | select.POLLERR)
    with Path(os.devnull).open("wb") as null_device:
        for descriptor, _ in poller.poll(0):
            os.dup2(null_device.fileno(), descriptor)

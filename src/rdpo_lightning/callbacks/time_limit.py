"""Checking `max_time` once per step. Lightning's `Timer` makes a pickled broadcast at every micro-batch."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..data.loaders import MicroBatch
from ..distributed.collectives import all_reduce_on_host
from ..internals.lightning import take_over_step_timers


class TimeLimit(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timers = take_over_step_timers(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: MicroBatch, batch_idx: int
    ) -> None:
        if self._timers and batch.ends_step:
            expired_count = sum((timer.time_remaining() or 0) <= 0 for timer in self._timers)
            if all_reduce_on_host(torch.tensor(expired_count)):
                trainer.should_stop = True

"""Work that Lightning and torch repeat thousands of times in the suite, always with the same result.

Study trials and the commands that run in a child process keep the libraries unchanged.
"""

import os
from functools import cache

import torch
from lightning.fabric.utilities import registry
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric


def remove_library_overhead():
    # Each new Trainer reads the metadata of every installed package.
    registry.entry_points = cache(registry.entry_points)
    if not torch.cuda.device_count():
        # torch caches no device count, and tries to load the driver's libraries at each query.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Each `log` call walks a metric's attributes in order to move them, here from the CPU to the CPU.
        _ResultMetric.to = lambda metric, *_, **__: metric

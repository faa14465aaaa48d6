"""Running each trial in a separate process, which isolates its state and frees its memory on exit."""

import multiprocessing
import os
import runpy
import signal
import sys
from collections import deque
from collections.abc import Generator
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from ..callbacks.preemption import exit_on_signal

LOG_FILE = "log.txt"
_PRELOADED_MODULES = [f"{__package__}.preload"]
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def run_trials(directories: list[Path], worker_count: int, worker_module: str) -> Generator[Path]:
    """Run `worker_module` on each directory, `worker_count` at a time, and yield each as its process exits.

    Closing the generator sends SIGTERM to the running workers, and waits while they save a checkpoint.
    """
    # The type stubs give `Process` only to a context whose start method is a single literal.
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    thread_count = max(torch.get_num_threads() // worker_count, 1)
    pending = deque(directories)
    running: dict[object, tuple[BaseProcess, Path]] = {}  # By process sentinel.
    previous_handlers = {
        signal_number: signal.signal(signal_number, exit_on_signal)
        for signal_number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        while pending or running:
            while pending and len(running) < worker_count:
                directory = pending.popleft()
                process = context.Process(
                    target=_run_worker, args=(worker_module, directory, thread_count, dict(os.environ))
                )
                process.start()
                running[process.sentinel] = (process, directory)
            ready_sentinels = wait([process.sentinel for process, _ in running.values()])
            process, directory = running.pop(ready_sentinels[0])
            process.join()
            yield directory
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()


def _run_worker(worker_module: str, directory: Path, thread_count: int, environment: dict[str, str]) -> None:
    """Run `worker_module` as `python -m` would, with its output appended to the trial's log file."""
    os.environ.update(environment)
    torch.set_num_threads(thread_count)
    with (directory / LOG_FILE).open("ab") as log_file:
        os.dup2(log_file.fileno(), _STDOUT_DESCRIPTOR)
        os.dup2(log_file.fileno(), _STDERR_DESCRIPTOR)
    sys.argv[1:] = [str(directory)]
    runpy.run_module(worker_module, run_name="__main__", alter_sys=True)

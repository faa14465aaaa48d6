"""Child processes from the studies' fork server, which has already imported the libraries."""

import multiprocessing
import os
import runpy
import sys
import time

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from rdpo_lightning.studies import workers

from .library_overhead import remove_library_overhead

TIMEOUT_SECONDS = 900
RANK_COUNT = 2


def extend_preloaded_modules():
    """Add bitsandbytes, which peft takes seconds to import. With a GPU, its import would initialize CUDA."""
    if not torch.cuda.device_count():
        workers._PRELOADED_MODULES.append("bitsandbytes")
    multiprocessing.set_forkserver_preload(workers._PRELOADED_MODULES)


def run_on_two_ranks(function, *args):
    """Call `function(*args)` in two processes, with the environment variables that torchrun sets."""
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_network_port()),
        "TORCHELASTIC_RUN_ID": "test",
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(RANK_COUNT),
        "LOCAL_WORLD_SIZE": str(RANK_COUNT),
    }
    ranks = torch.multiprocessing.start_processes(
        _run_rank, (environment, function, args), RANK_COUNT, join=False, start_method="forkserver"
    )
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while not ranks.join(timeout=1):
            assert time.monotonic() < deadline, f"the ranks did not exit within {TIMEOUT_SECONDS} seconds"
    finally:
        for process in ranks.processes:
            process.kill()


def start_command(args, stderr_path):
    """Start `python -m rdpo_lightning` with `args`, and return its `multiprocessing.Process`."""
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1"}
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_run_command, args=(environment, args, stderr_path))
    process.start()
    return process


def _replace_environment(environment):
    """A child inherits the environment of whichever test started the fork server."""
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)


def _run_rank(rank, environment, function, args):
    _replace_environment(environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
    remove_library_overhead()
    function(*args)


def _run_command(environment, args, stderr_path):
    _replace_environment(environment)
    with stderr_path.open("wb") as stderr_file:
        os.dup2(stderr_file.fileno(), sys.stderr.fileno())
    sys.argv[1:] = args
    runpy.run_module("rdpo_lightning", run_name="__main__", alter_sys=True)

"""Send SIGKILL to a run at random times, resume it, and compare the final parameters. Linux only.

The run saves a checkpoint at every step, uses dropout and κ̂, and starts with cold caches, so that a signal
can interrupt any phase.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import peft  # noqa: F401 (imported once, before forking)
import torch
import transformers.models.llama.modeling_llama  # noqa: F401

from rdpo_lightning.cli.dispatch import run_command

FIXTURE_DIRECTORY = Path(__file__).parent.parent / "tests/stored/format1"


def list_checkpoints(run_directory: Path) -> list[Path]:
    return list(run_directory.glob("*/*/checkpoints/*.ckpt"))


def get_last_saved_step(run_directory: Path) -> int:
    return max((torch.load(path)["global_step"] for path in list_checkpoints(run_directory)), default=0)


def build_fit_arguments(run_directory: Path) -> list[str]:
    """The run resumes from the newest checkpoint under `run_directory`, if there is one."""
    options = {
        "model.policy": FIXTURE_DIRECTORY / "policy",
        "model.objective": "rdpo",
        "model.lora.dropout": 0.2,
        "model.learning_rate": 1e-2,
        "model.cache_dir": run_directory / "cache",
        "data.path": FIXTURE_DIRECTORY / "pairs.jsonl",
        "data.batch_size": 3,
        "data.token_budget": 50,
        "trainer.max_epochs": 3,
        "trainer.default_root_dir": run_directory,
        "trainer.accelerator": "cpu",
        "trainer.callbacks+": "ModelCheckpoint",
        "trainer.callbacks.every_n_train_steps": 1,
    }
    if list_checkpoints(run_directory):
        options["ckpt_path"] = run_directory
    return ["fit", *(f"--{name}={value}" for name, value in options.items())]


def start_run(run_directory: Path) -> int:
    """Fork a process that runs `rdpo fit`, and return its pid."""
    if pid := os.fork():
        return pid
    log_descriptor = os.open(run_directory / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log_descriptor, stream.fileno())
    try:
        run_command(build_fit_arguments(run_directory))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def wait_for_exit_code(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_to_completion(run_directory: Path) -> bytes:
    """Start or resume the run, and return the contents of its exported adapter file."""
    if wait_for_exit_code(start_run(run_directory)):
        sys.exit((run_directory / "log").read_text())
    adapter_paths = run_directory.glob("*/*/export/adapter_model.safetensors")
    return max(adapter_paths, key=lambda path: path.stat().st_mtime_ns).read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        start_time = time.perf_counter()
        expected_adapter = run_to_completion(Path(temporary_directory))
        run_seconds = time.perf_counter() - start_time
    generator, kills_by_step, match_count = random.Random(args.seed), Counter(), 0
    while kills_by_step.total() < args.kills:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_directory = Path(temporary_directory)
            pid = start_run(run_directory)
            time.sleep(generator.uniform(0, run_seconds))
            os.kill(pid, signal.SIGKILL)
            if wait_for_exit_code(pid) == 0:  # The run finished before the signal.
                continue
            kills_by_step[get_last_saved_step(run_directory)] += 1
            match_count += run_to_completion(run_directory) == expected_adapter
    print(f"Kill counts by last saved step: {sorted(kills_by_step.items())}")
    print(f"{match_count} of {args.kills} resumed runs match the uninterrupted run's parameters bitwise")
    sys.exit(match_count != args.kills)


if __name__ == "__main__":
    main()

"""Every `fit` writes an export, and overwrites nothing."""

import shutil
from pathlib import Path

from rdpo_lightning.checkpoint.discovery import find_newest_checkpoint
from rdpo_lightning.cli import main


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_resume_after_last_step_still_exports(fit_module):
    export_directory = fit_module(trainer={"enable_checkpointing": True}).export_dir
    expected = (export_directory / "model.safetensors").read_bytes()
    shutil.rmtree(export_directory)
    resumed = fit_module(ckpt_path=find_newest_checkpoint("."))
    assert (resumed.export_dir / "model.safetensors").read_bytes() == expected


def test_runs_in_same_directory_overwrite_nothing(policy, data_path):
    command = (
        f"fit --model.policy {policy} --data.path {data_path} --data.corruption.flip_rate 0.2"
        " --trainer.logger false --trainer.default_root_dir shared"
    ).split()
    main(command)
    first_run_files = read_files("shared")
    main([*command, "--seed_everything", "1"])
    all_files = read_files("shared")
    assert len(all_files) == 2 * len(first_run_files)
    assert first_run_files.items() <= all_files.items()

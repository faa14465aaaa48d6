"""The record of training prompts and a local reference's path are stored, and never published."""

import subprocess
from pathlib import Path

import pytest
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

from rdpo_lightning import InputError, export_checkpoint
from rdpo_lightning.checkpoint.metadata import TrainingMetadata
from rdpo_lightning.checkpoint.private_file import PRIVATE_FILE


@pytest.fixture
def trained(fit_module):
    return fit_module({"objective": "dpo"}, trainer={"max_steps": 1})


def test_hub_upload_and_git_skip_private_file(trained, policy):
    directory = trained.export_dir
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
    public_names = {name for name in names if "/" not in name}
    assert PRIVATE_FILE.as_posix() in names - public_names
    assert set(filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS)) == public_names
    subprocess.run(["git", "init", "--quiet"], cwd=directory, check=True)
    command = ["git", "ls-files", "--others", "--exclude-standard"]
    assert set(subprocess.check_output(command, cwd=directory, text=True).split()) == public_names
    published = (directory / "rdpo.json").read_text()
    assert policy not in published and "trained_prompts" not in published


def test_export_of_checkpoint_has_record_and_reference(trained, policy):
    trained.trainer.save_checkpoint("run.ckpt")
    export_checkpoint("run.ckpt", "out")
    for directory in (trained.export_dir, "out"):
        metadata = TrainingMetadata.read(directory)
        assert metadata.reference == policy and metadata.trained_prompts.is_complete
        assert metadata.trained_prompts.hashes.tolist() == trained.metadata.trained_prompts.hashes.tolist()
        assert len(metadata.trained_prompts.hashes) == 23

    path = Path("out") / PRIVATE_FILE
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="rdpo.safetensors is damaged"):
        TrainingMetadata.read("out")

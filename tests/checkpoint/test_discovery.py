"""Selecting a checkpoint by its step and its run."""

import os
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from rdpo_lightning.checkpoint.discovery import find_checkpoint, find_newest_checkpoint, list_checkpoints
from rdpo_lightning.errors import InputError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def fit_steps(fit_module):
    """Return a function that saves each step under `runs`, and returns the run's directory."""

    def fit(max_steps, ckpt_path=None):
        callback = ModelCheckpoint(filename="{step}", every_n_train_steps=1, save_top_k=-1)
        logger = CSVLogger("runs")
        options = {"max_steps": max_steps, "callbacks": [callback], "enable_checkpointing": True}
        fit_module({"objective": "dpo"}, trainer=options | {"logger": logger}, ckpt_path=ckpt_path)
        return Path(logger.log_dir)

    return fit


def test_newest_checkpoint_has_highest_step(fit_steps):
    paths = [fit_steps(2) / "checkpoints/step=1.ckpt", *Path().rglob("step=2.ckpt")]
    os.utime(paths[1], (0, 0))
    assert list_checkpoints(Path("runs")) == paths
    assert find_newest_checkpoint("runs") == find_checkpoint("runs/last") == paths[1]
    assert find_checkpoint("best") == paths[1]

    paths[1].write_bytes(paths[1].read_bytes()[:1000])
    with pytest.raises(InputError, match="step=2.ckpt is not a complete checkpoint"):
        find_newest_checkpoint("runs")


def test_root_resolves_resumed_run_but_not_unrelated_runs(fit_steps):
    first_directory = fit_steps(1)
    expected = fit_steps(2, find_newest_checkpoint("runs")) / "checkpoints/step=2.ckpt"
    assert find_newest_checkpoint("runs") == expected

    fit_steps(3)
    with pytest.raises(InputError, match="several runs.*version_1.*step=2.ckpt.*version_2.*step=3.ckpt"):
        find_newest_checkpoint("runs")
    assert find_checkpoint("last", root="runs", run_directory=first_directory) == expected


@pytest.mark.parametrize("url", ["memory://run", Path("memory://run"), "simplecache::memory://run"])
def test_url_is_refused(url):
    with pytest.raises(InputError, match="--ckpt_path must be a local or mounted path"):
        find_checkpoint(url)


@pytest.mark.parametrize("stored_path", sorted(STORED_DIRECTORY.glob("*/*.ckpt")), ids=lambda path: path.stem)
def test_directory_resolves_checkpoint_of_earlier_release(stored_path):
    path = Path(stored_path.name)
    (shutil.copytree if stored_path.is_dir() else shutil.copy)(stored_path, path)
    assert find_checkpoint(".") == path

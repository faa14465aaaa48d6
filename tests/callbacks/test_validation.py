"""Every run ends with one validation and one checkpoint of its last step."""

import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import load_file
from support.training import StepRecorder

from rdpo_lightning.checkpoint.discovery import find_checkpoint
from rdpo_lightning.checkpoint.files import read_checkpoint

MODEL_OPTIONS = {"objective": "dpo"}
# Three steps per epoch, each of several micro-batches.
DATA_OPTIONS = {"batch_size": 8, "token_budget": 90, "val_fraction": 0.1}


@pytest.mark.parametrize(
    ("trainer_options", "expected_steps"),
    [
        ({}, [3]),
        ({"max_steps": 2}, [2]),
        ({"val_check_interval": 2}, [2, 3]),
        ({"val_check_interval": 2, "max_steps": 2}, [2]),
        ({"check_val_every_n_epoch": 2}, [3]),
        ({"max_steps": 2, "limit_val_batches": 0}, []),
    ],
)
def test_last_step_is_validated_and_saved_once(fit_module, trainer_options, expected_steps):
    recorder, saved_steps = StepRecorder(), []
    save_recorder = LambdaCallback(
        on_save_checkpoint=lambda trainer, *_: saved_steps.append(trainer.global_step)
    )
    options = trainer_options | {"callbacks": [recorder, save_recorder], "enable_checkpointing": True}
    module = fit_module(MODEL_OPTIONS, DATA_OPTIONS, options)
    assert recorder.validation_steps == expected_steps
    assert saved_steps == (expected_steps or [2])
    saved = read_checkpoint(find_checkpoint("."))["state_dict"]
    for name, tensor in load_file(module.export_dir / "model.safetensors").items():
        assert torch.equal(tensor, saved[f"policy.model.{name}"])


def test_stop_request_inside_step_finishes_step(fit_module):
    def request_stop(trainer, module, outputs, batch, batch_index):
        if trainer.global_step == 1 and not batch.ends_step:
            trainer.should_stop = True  # This is how `max_time` stops a run.

    recorder = StepRecorder()
    callbacks = [recorder, LambdaCallback(on_train_batch_end=request_stop)]
    fit_module(MODEL_OPTIONS, DATA_OPTIONS, {"callbacks": callbacks, "val_check_interval": 1})
    assert recorder.validation_steps == [1, 2]
    assert not list(Path().rglob("*.ckpt"))


def test_max_time_ends_with_validation_and_checkpoint(fit_module):
    options = {"max_time": {"milliseconds": 1}, "check_val_every_n_epoch": 2, "enable_checkpointing": True}
    module = fit_module(MODEL_OPTIONS, DATA_OPTIONS, options)
    assert "at step 1" in module.report.table
    assert read_checkpoint(find_checkpoint("."))["global_step"] == 1


def test_last_step_is_saved_between_checkpoint_intervals(fit_module):
    callback = ModelCheckpoint("elsewhere", every_n_train_steps=2)
    fit_module(MODEL_OPTIONS, DATA_OPTIONS, {"callbacks": [callback], "enable_checkpointing": True})
    assert read_checkpoint(Path("checkpoints/latest.ckpt"))["global_step"] == 3


@pytest.mark.parametrize("stop_step", [2, 3])
def test_resume_runs_validation_that_signal_preempted(fit_module, stop_step):
    def raise_signal(trainer, *_):
        if trainer.global_step == stop_step - 1:
            signal.raise_signal(signal.SIGTERM)

    recorder = StepRecorder()
    options = {"val_check_interval": 2, "enable_progress_bar": True}
    callbacks = [recorder, LambdaCallback(on_before_optimizer_step=raise_signal)]
    with pytest.raises(SystemExit):
        fit_module(MODEL_OPTIONS, DATA_OPTIONS, options | {"callbacks": callbacks})
    resumed = fit_module(
        MODEL_OPTIONS, DATA_OPTIONS, options | {"callbacks": [recorder]}, ckpt_path="checkpoints/latest.ckpt"
    )
    assert recorder.validation_steps == [2, 3]
    assert "at step 3" in resumed.report.table

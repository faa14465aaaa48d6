"""A signal or a full disk leaves a checkpoint from which the run resumes exactly."""

import os
import re
import resource
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.trainer.connectors import signal_connector
from support.command_line import run_on_cpu
from support.models import flatten_trainable_parameters
from support.training import make_trainer

from rdpo_lightning import PreferenceDataModule, PreferenceModule
from rdpo_lightning.callbacks import preemption
from rdpo_lightning.checkpoint.discovery import find_newest_checkpoint
from rdpo_lightning.storage.atomic import TEMPORARY_PREFIX

RDPO = {"objective": "rdpo"}


def test_sigint_during_validation_saves_and_restores_handler(fit_module):
    data_options = {"token_budget": 50, "val_fraction": 0.3}
    original_handler = signal.getsignal(signal.SIGINT)
    callback = LambdaCallback(on_validation_start=lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        fit_module(data=data_options, trainer={"callbacks": [callback], "val_check_interval": 2})
    assert signal.getsignal(signal.SIGINT) is original_handler
    resumed = fit_module(data=data_options, ckpt_path="checkpoints/latest.ckpt")
    uninterrupted = fit_module(data=data_options)
    assert torch.equal(flatten_trainable_parameters(resumed), flatten_trainable_parameters(uninterrupted))


def make_probe_signaller(signal_number):
    """Return a callback that raises the signal in the third step's first forward pass, which is κ̂'s."""

    def register_hook(trainer, module):
        def raise_signal(*_):
            if trainer.global_step == 2:
                handle.remove()
                signal.raise_signal(signal_number)

        handle = module.policy.register_forward_hook(raise_signal)

    return LambdaCallback(on_train_start=register_hook)


def test_slurm_requeue_signal_finishes_step(fit_module, policy, data_path, monkeypatch, capsys):
    expected = flatten_trainable_parameters(fit_module(RDPO))
    slurm_variables = {"JOB_ID": "42", "JOB_NAME": "fit", "NTASKS": "1", "NODELIST": "localhost"}
    for name, value in (slurm_variables | dict.fromkeys(["PROCID", "LOCALID", "NODEID"], "0")).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(signal_connector, "call", run_command := Mock(return_value=0))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        fit_module(RDPO, trainer={"callbacks": [make_probe_signaller(signal.SIGUSR1)]})
    run_command.assert_called_once_with(["scontrol", "requeue", "42"])
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == 3
    requeued = fit_module(RDPO)
    assert Path(requeued.trainer.ckpt_path).name == "hpc_ckpt_1.ckpt"
    assert torch.equal(flatten_trainable_parameters(requeued), expected)

    # An evaluation in the same root directory does not load that checkpoint.
    run_on_cpu(f"validate --model.policy {policy} --data.path {data_path} --trainer.precision 32-true")
    assert re.search(r"rewards/chosen +-?0.0000 +-?0.0000", capsys.readouterr().out)


@pytest.fixture
def set_sighup_handler():
    original_handler = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, original_handler)


def test_sighup_saves_despite_closed_terminal_unless_ignored(fit_module, set_sighup_handler, monkeypatch):
    set_sighup_handler(signal.SIG_IGN)
    uninterrupted = fit_module(RDPO, trainer={"callbacks": [make_probe_signaller(signal.SIGHUP)]})

    set_sighup_handler(signal.SIG_DFL)
    controller_descriptor, terminal_descriptor = os.openpty()
    os.close(controller_descriptor)
    with os.fdopen(terminal_descriptor, "w", buffering=1) as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", terminal)
        patch.setattr(preemption, "_OUTPUT_DESCRIPTORS", [terminal_descriptor])
        with pytest.raises(SystemExit, match="129"):
            fit_module(RDPO, trainer={"callbacks": [make_probe_signaller(signal.SIGHUP)]})
    assert torch.load("checkpoints/latest.ckpt")["global_step"] == 3
    resumed = fit_module(RDPO, ckpt_path="checkpoints/latest.ckpt")
    assert torch.equal(flatten_trainable_parameters(resumed), flatten_trainable_parameters(uninterrupted))


def test_sigterm_during_test_exits_immediately(policy, data_path):
    callback = LambdaCallback(on_test_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        make_trainer(".", callbacks=[callback]).test(
            PreferenceModule(policy), PreferenceDataModule(data_path)
        )


def test_failed_write_keeps_last_periodic_checkpoint(fit_module, monkeypatch):
    monkeypatch.setattr(preemption, "SECONDS_BETWEEN_SAVES", 0)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(trainer, *_):
        if trainer.global_step == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, hard_limit))

    callback = LambdaCallback(on_train_batch_start=limit_file_size)
    try:
        with pytest.raises(OSError, match="cannot write .*latest.ckpt.*too large"):
            fit_module(trainer={"callbacks": [callback], "enable_checkpointing": True})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert [path.name for path in Path("checkpoints").iterdir()] == ["latest.ckpt"]

    # A process that is killed during a write leaves its temporary directory behind.
    temporary_directory = Path("checkpoints", f"{TEMPORARY_PREFIX}killed")
    temporary_directory.mkdir()
    (temporary_directory / "latest.ckpt").write_text("truncated")
    checkpoint_path = find_newest_checkpoint(".")
    assert torch.load(checkpoint_path)["global_step"] == 2
    resumed = fit_module(ckpt_path=checkpoint_path)
    assert torch.equal(flatten_trainable_parameters(resumed), flatten_trainable_parameters(fit_module()))

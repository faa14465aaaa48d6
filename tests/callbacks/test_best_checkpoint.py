"""A run that monitors a metric exports and reports its best step."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from rdpo_lightning.checkpoint.discovery import find_checkpoint, find_newest_checkpoint
from rdpo_lightning.checkpoint.files import read_checkpoint
from rdpo_lightning.errors import InputError

# Six steps.
DATA_OPTIONS = {"batch_size": 3, "val_fraction": 0.22}
MONITOR = "eval/distance"


class DistanceMetric(Callback):
    """Logs a metric that is lowest at `best_step`, and records each validation's parameters and loss."""

    def __init__(self, best_step=2, signal_step=None):
        self.best_step = best_step
        self.signal_step = signal_step
        self.parameters = {}
        self.losses = {}

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.signal_step:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_epoch_end(self, trainer, module):
        module.log(MONITOR, float(abs(trainer.global_step - self.best_step)))

    def on_validation_end(self, trainer, module):
        parameters = module.policy.model.named_parameters()
        self.parameters[trainer.global_step] = {name: value.detach().clone() for name, value in parameters}
        self.losses[trainer.global_step] = module.report.figures["loss"]


@pytest.fixture
def fit_monitored(fit_module):
    def fit(*callbacks, ckpt_path=None, **overrides):
        options = {"val_check_interval": 1, "enable_checkpointing": True, "callbacks": list(callbacks)}
        return fit_module({"objective": "dpo"}, DATA_OPTIONS, options | overrides, ckpt_path=ckpt_path)

    return fit


def assert_exports_step(module, metric, step):
    exported = load_file(module.export_dir / "model.safetensors")
    torch.testing.assert_close(exported, metric.parameters[step], atol=0, rtol=0)
    assert torch.equal(module.report.figures["loss"], metric.losses[step])
    assert f"at step {step}" in module.report.table


@pytest.mark.parametrize(
    ("make_callbacks", "last_step"),
    [
        (lambda: [ModelCheckpoint(), ModelCheckpoint(monitor=MONITOR, save_weights_only=True)], 6),
        (lambda: [EarlyStopping(MONITOR, patience=2)], 4),
    ],
)
def test_export_and_report_are_of_best_step(fit_monitored, capsys, make_callbacks, last_step):
    metric = DistanceMetric()
    module = fit_monitored(metric, *make_callbacks())
    assert list(metric.losses) == list(range(1, last_step + 1))
    assert_exports_step(module, metric, 2)
    assert f"Exported step 2, which has the best {MONITOR}" in capsys.readouterr().out
    assert "exported step: 2" in (module.export_dir / "README.md").read_text()
    assert read_checkpoint(find_checkpoint("best"))["global_step"] == 2
    assert read_checkpoint(find_checkpoint("last"))["global_step"] == last_step
    module.trainer.validate(module, module.data, ckpt_path="best", verbose=False)
    assert torch.equal(module.report.figures["loss"], metric.losses[2])


def test_early_stopping_exports_best_step_without_checkpointing(fit_monitored):
    metric = DistanceMetric()
    module = fit_monitored(metric, EarlyStopping(MONITOR, patience=1), enable_checkpointing=False)
    assert_exports_step(module, metric, 2)


@pytest.mark.parametrize(("best_step", "expected_step"), [(2, 4), (6, 6)])
def test_step_interval_ranks_each_step_by_its_validation(fit_monitored, best_step, expected_step):
    metric, callback = DistanceMetric(best_step), ModelCheckpoint(monitor=MONITOR, every_n_train_steps=3)
    module = fit_monitored(metric, callback, val_check_interval=2)
    assert_exports_step(module, metric, expected_step)
    assert callback.best_model_score == expected_step - best_step


def test_monitored_step_counter_exports_last_step(fit_monitored):
    metric = DistanceMetric()
    module = fit_monitored(metric, ModelCheckpoint(monitor="step", mode="max", every_n_train_steps=4))
    assert_exports_step(module, metric, 6)


@pytest.mark.filterwarnings("error:The dirpath has changed")
@pytest.mark.parametrize("signal_step", [2, 3])
def test_best_step_survives_resume_in_moved_directory(fit_monitored, signal_step):
    def fit(root, ckpt_path=None):
        callback = EarlyStopping(MONITOR, patience=2)
        return fit_monitored(metric, callback, logger=CSVLogger(root), ckpt_path=ckpt_path)

    metric = DistanceMetric(signal_step=signal_step)
    with pytest.raises(SystemExit):
        fit("original")
    shutil.move("original", "moved")
    metric.signal_step = None
    for _ in range(2):  # The second run resumes one that has stopped early.
        resumed = fit("moved", find_newest_checkpoint("moved"))
        assert resumed.trainer.global_step == 4
        assert_exports_step(resumed, metric, 2)
    best_path = find_checkpoint(resumed.export_dir.parent)
    assert read_checkpoint(best_path)["global_step"] == 2
    Path(best_path).unlink()
    with pytest.raises(InputError, match=f"best {MONITOR}.*no longer exists"):
        find_checkpoint("moved")

"""A resumed run equals an uninterrupted one."""

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support.models import flatten_trainable_parameters
from support.scoring import make_random_pairs
from support.training import StepRecorder

from rdpo_lightning import GradientVariance, Lora, PreferenceModule
from rdpo_lightning.data.packing import pack_completions

# Three steps per epoch, each of several micro-batches.
DATA_OPTIONS = {"batch_size": 8, "token_budget": 90, "val_fraction": 0.1}


@pytest.mark.parametrize(
    ("model_options", "checkpoint_options", "epoch_count"),
    [
        ({"objective": "rdpo", "lora": Lora(dropout=0.3)}, {"every_n_train_steps": 1}, 2),
        ({"objective": "rdpo"}, {"save_on_train_epoch_end": False}, 2),
        ({"objective": "dpo"}, {"save_on_train_epoch_end": True}, 3),
    ],
)
@pytest.mark.filterwarnings("error:.*(not resumable|in eval mode)")
def test_resume_from_every_checkpoint_is_exact(
    fit_module, tmp_path, model_options, checkpoint_options, epoch_count
):
    trainer_options = {"max_epochs": epoch_count, "val_check_interval": 1}
    callback = ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1, **checkpoint_options)
    uninterrupted = fit_module(
        model_options, DATA_OPTIONS, trainer_options | {"callbacks": [callback], "enable_checkpointing": True}
    )
    expected = flatten_trainable_parameters(uninterrupted)
    checkpoint_paths = sorted((tmp_path / "saved").iterdir())
    assert len(checkpoint_paths) in (epoch_count, 3 * epoch_count)
    for path in checkpoint_paths:
        torch.load(path, weights_only=True)
        resumed = fit_module(model_options, DATA_OPTIONS, trainer_options, ckpt_path=path)
        assert resumed.trainer.global_step == 3 * epoch_count, path
        assert torch.equal(flatten_trainable_parameters(resumed), expected), path
        if uninterrupted.uncertainty:
            assert resumed.uncertainty.kappa == uninterrupted.uncertainty.kappa


def test_resume_from_mid_step_checkpoint_is_exact(fit_module):
    def save_before_last_micro_batch(trainer, module, outputs, batch, batch_index):
        if trainer.global_step == 3 and batch.index_in_step == batch.global_batch.micro_batch_count - 2:
            trainer.save_checkpoint("mid_step.ckpt")

    model_options, data_options = {"objective": "rdpo"}, {"token_budget": 50}
    callback = LambdaCallback(on_train_batch_end=save_before_last_micro_batch)
    uninterrupted = fit_module(model_options, data_options, {"callbacks": [callback]})
    resumed = fit_module(model_options, data_options, ckpt_path="mid_step.ckpt")
    assert torch.equal(flatten_trainable_parameters(resumed), flatten_trainable_parameters(uninterrupted))


@pytest.mark.parametrize("stop_step", [2, 3, 4])
def test_resumed_run_validates_and_logs_at_same_steps(fit_module, stop_step):
    stopped = fit_module({"objective": "dpo"}, DATA_OPTIONS, {"max_epochs": 2, "max_steps": stop_step})
    stopped.trainer.save_checkpoint("run.ckpt")
    recorder, logger = StepRecorder(), CSVLogger("logs")
    trainer_options = {"max_epochs": 2, "callbacks": [recorder], "logger": logger, "log_every_n_steps": 1}
    fit_module({"objective": "dpo"}, DATA_OPTIONS, trainer_options, ckpt_path="run.ckpt")
    assert recorder.validation_steps == [step for step in (3, 6) if step > stop_step]
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv").dropna(subset="train/loss")
    assert logged.step.tolist() == list(range(stop_step, 6))


@pytest.mark.parametrize(("stop_step", "estimator"), [(3, "fast"), (4, "exact")])
def test_resume_with_other_token_budget(fit_module, stop_step, estimator):
    def fit_two_epochs(data_overrides=(), ckpt_path=None, **trainer_options):
        return fit_module(
            {"lora": Lora(), "uncertainty": GradientVariance(estimator=estimator, buffer_size=3)},
            DATA_OPTIONS | dict(data_overrides),
            {"max_epochs": 2} | trainer_options,
            ckpt_path=ckpt_path,
        )

    fit_two_epochs(max_steps=stop_step).trainer.save_checkpoint("stopped.ckpt")
    resumed = fit_two_epochs({"token_budget": 50}, "stopped.ckpt")
    assert resumed.trainer.global_step == 6
    expected = flatten_trainable_parameters(fit_two_epochs())
    torch.testing.assert_close(flatten_trainable_parameters(resumed), expected, atol=1e-5, rtol=0)


def test_load_from_checkpoint_restores_logps(fit_module, policy):
    trained = fit_module({"lora": Lora()})
    trained.trainer.save_checkpoint("run.ckpt")
    loaded = PreferenceModule.load_from_checkpoint("run.ckpt", policy=policy, lora=Lora())
    batch = pack_completions(make_random_pairs())
    torch.testing.assert_close(loaded(batch).values, trained(batch).values, atol=1e-4, rtol=1e-5)

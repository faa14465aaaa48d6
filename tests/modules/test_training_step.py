"""The training step and the optimizer, under a plain Trainer."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from support.gradients import get_applied_gradients
from support.models import flatten_trainable_parameters, save_model
from support.rows import make_rows, write_rows
from support.trl_step import run_trl_step
from torch.nn.utils import get_total_norm

from rdpo_lightning import Lora
from rdpo_lightning.errors import DivergedError

DPO = {"objective": "dpo"}
RDPO = {"objective": "rdpo"}


def test_loss_metrics_and_gradients_match_trl(record_steps, policy, tmp_path):
    reference, rows = save_model(tmp_path / "reference", seed=1), make_rows(6)
    data = {"path": write_rows(tmp_path / "rows.jsonl", rows), "batch_size": 6}
    actual = record_steps(DPO | {"reference": reference, "beta": 0.3}, data)
    expected = run_trl_step(policy, reference, rows, beta=0.3)

    assert abs(expected.loss - math.log(2)) > 0.05
    assert actual.metrics[0]["train/loss"] == pytest.approx(expected.loss, abs=1e-5)
    for name in (
        "rewards/chosen",
        "rewards/rejected",
        "rewards/margins",
        "rewards/accuracies",
        "logps/chosen",
    ):
        assert actual.metrics[0][f"train/{name}"] == pytest.approx(expected.metrics[name], abs=1e-4)
    torch.testing.assert_close(actual.gradients[0], expected.gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("lora", [None, Lora(dropout=0.5)])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 2e-3)])
def test_initial_loss_is_ln_2_with_dropout_and_bf16_checkpoint(
    record_steps, tmp_path, lora, precision, tolerance
):
    policy = save_model(tmp_path / "gpt2", "gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    transformers.AutoModelForCausalLM.from_pretrained(policy).bfloat16().save_pretrained(tmp_path / "bf16")
    for path in (tmp_path / "bf16").iterdir():
        path.replace(Path(policy) / path.name)
    recorder = record_steps(
        {"policy": policy, "lora": lora}, trainer={"max_steps": 2, "precision": precision}
    )
    assert recorder.metrics[0]["train/loss"] == pytest.approx(math.log(2), abs=tolerance)
    assert flatten_trainable_parameters(recorder.module).dtype == torch.float32


@pytest.mark.parametrize("options", [DPO, RDPO, RDPO | {"lora": Lora()}, RDPO | {"packing": False}])
def test_gradient_is_independent_of_micro_batch_count(record_steps, tmp_path, options):
    rows = make_rows(9)
    rows += [row | {"rejected": " far"} for row in rows[:5]]
    data = {"path": write_rows(tmp_path / "shared_prompts.jsonl", rows), "batch_size": 4}
    expected = record_steps(options | {"packing": True}, data)
    actual = record_steps(options, data | {"token_budget": 40})
    assert expected.module.trainer.accumulate_grad_batches == 1
    assert actual.module.trainer.accumulate_grad_batches > 1
    assert len(expected.gradients) == 4
    torch.testing.assert_close(expected.gradients, actual.gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("trainer_options", "expected"),
    [
        ({"max_epochs": 2}, [6, 12]),
        ({"max_epochs": 2, "val_check_interval": 0.5}, [3, 6, 9, 12]),
        ({"max_epochs": 2, "val_check_interval": 8}, [8, 12]),
        ({"max_epochs": 2, "limit_train_batches": 2}, [2, 4]),
        ({"max_epochs": None, "max_steps": 8, "val_check_interval": 2}, [2, 4, 6, 8]),
        ({"num_sanity_val_steps": 2}, [0, 6]),
        ({"fast_dev_run": True}, [1]),
    ],
)
def test_trainer_options_count_optimizer_steps(record_steps, trainer_options, expected):
    recorder = record_steps(DPO, {"val_fraction": 0.1, "token_budget": 40}, trainer_options)
    assert recorder.validation_steps == expected


def test_warmup_is_linear(record_steps):
    recorder = record_steps(DPO | {"warmup_fraction": 0.5})
    learning_rates = [metrics["train/learning_rate"] for metrics in recorder.metrics]
    assert learning_rates == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3, 1e-3, 1e-3])


@pytest.mark.parametrize(("gradient_clip_val", "max_norm"), [(None, 1.0), (0.01, 0.01), (0, math.inf)])
def test_gradients_are_clipped_by_norm(record_steps, gradient_clip_val, max_norm):
    recorder = record_steps(
        DPO | {"beta": 1.0}, trainer={"max_steps": 1, "gradient_clip_val": gradient_clip_val}
    )
    unclipped_norm = get_total_norm(recorder.gradients[0].values()).item()
    assert unclipped_norm > 1
    assert recorder.metrics[0]["train/grad_norm"] == pytest.approx(unclipped_norm)
    clipped_norm = get_total_norm(get_applied_gradients(recorder.module)).item()
    assert clipped_norm == pytest.approx(min(unclipped_norm, max_norm), rel=1e-3)


def test_fp16_clips_unscaled_gradient(record_steps):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    fp16 = record_steps(DPO | {"beta": 1.0}, trainer={"max_steps": 1, "plugins": plugin})
    fp32 = record_steps(DPO | {"beta": 1.0}, trainer={"max_steps": 1})
    assert fp16.metrics[0]["train/grad_norm"] == pytest.approx(fp32.metrics[0]["train/grad_norm"], rel=0.02)
    assert get_total_norm(get_applied_gradients(fp16.module)).item() == pytest.approx(1, rel=1e-3)


def test_non_finite_loss_error_names_rows(fit_module):
    class InjectNaN(Callback):
        def on_train_start(self, trainer, module):
            module.training_context.reference_logps[7, 0] = torch.nan

    with pytest.raises(DivergedError, match=r"loss is not finite on rows \[7\]"):
        fit_module(DPO, trainer={"callbacks": [InjectNaN()]})

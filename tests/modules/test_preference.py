"""`PreferenceModule`: learning, the reference pass, start-up checks and option validation."""

import pytest
import torch
from lightning.pytorch import Callback
from support.gradients import compute_named_gradients
from support.models import UNPACKABLE_CONFIGS, make_model, save_model
from support.rows import make_rows, write_rows
from support.scoring import compute_unpacked_logps

from rdpo_lightning import (
    ConstantShift,
    GradientVariance,
    InputError,
    Lora,
    PreferenceModule,
    Shuffled,
    Uncertainty,
)
from rdpo_lightning.models.reference import Reference
from rdpo_lightning.objectives import Objective, dpo_loss


class ReferenceFreeDPO(Objective):
    needs_reference = False

    def loss(self, scores):
        return dpo_loss(scores.margins)


@pytest.mark.parametrize("lora", [None, Lora()])
def test_learns_separable_preference(fit_module, tmp_path, lora):
    data = {"path": write_rows(tmp_path / "rows.jsonl", make_rows(120)), "val_fraction": 0.25}
    module = fit_module({"objective": "rdpo", "lora": lora, "learning_rate": 5e-3}, data)
    assert module.report.figures["rewards/accuracies"].mean() > 0.9


@pytest.mark.parametrize("model_type", ["bloom", "lfm2"])
def test_unpackable_model_trains_and_logs_warning(fit_module, tmp_path, caplog, model_type):
    policy = save_model(tmp_path / model_type, model_type, **UNPACKABLE_CONFIGS[model_type])
    module = fit_module({"policy": policy, "objective": "rdpo", "lora": Lora()})
    assert "as unpacked sequences" in caplog.text
    assert not module.policy.options.is_packed
    assert max(module.uncertainty.kappa.values()) > 0


@pytest.mark.parametrize("shift", [0, 0.5])
def test_reference_free_objective_skips_reference_pass(record_steps, monkeypatch, shift):
    monkeypatch.delattr(Reference, "score_splits")
    uncertainty = Shuffled(ConstantShift(shift)) if shift else None
    recorder = record_steps(
        {"objective": ReferenceFreeDPO(), "uncertainty": uncertainty}, {"val_fraction": 0.2, "batch_size": 23}
    )
    assert recorder.validation_steps == [1]

    model, split = make_model(), recorder.module.data.splits["train"]
    logps = compute_unpacked_logps(model, map(split.get_example, range(len(split))))
    loss = dpo_loss(0.1 * (logps[:, 0] - logps[:, 1]) - shift).mean()
    torch.testing.assert_close(
        recorder.gradients[0], compute_named_gradients(loss, model), atol=1e-5, rtol=1e-4
    )


def test_estimator_reference_pass_does_not_change_reference_free_objective(record_steps):
    options, data = {"objective": ReferenceFreeDPO()}, {"val_fraction": 0.2, "batch_size": 23}
    actual = record_steps(options | {"uncertainty": Uncertainty()}, data)
    expected = record_steps(options, data)
    assert (actual.module.training_context.reference_logps < 0).all()
    torch.testing.assert_close(actual.gradients, expected.gradients)
    torch.testing.assert_close(actual.module.report.figures, expected.module.report.figures)


def test_out_of_memory_is_raised_before_reference_pass(fit_module, tmp_path, monkeypatch):
    rows = [*make_rows(200), {"prompt": "cat " * 300, "chosen": "yes", "rejected": "no"}]
    original_forward = PreferenceModule.forward

    def forward_with_token_limit(self, batch, **options):
        if len(batch.input_ids) > 300:
            raise torch.OutOfMemoryError
        return original_forward(self, batch, **options)

    monkeypatch.setattr(PreferenceModule, "forward", forward_with_token_limit)
    monkeypatch.delattr(Reference, "score_splits")
    with pytest.raises(torch.OutOfMemoryError):
        fit_module(data={"path": write_rows(tmp_path / "long_last_row.jsonl", rows)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {"beta": 0.0}}, "beta must be above 0"),
        ({"model": {"learning_rate": 0.0}}, "learning_rate must be above 0"),
        ({"model": {"lora": Lora(targets=[])}}, "no layer to train"),
        ({"model": {"lora": Lora(targets=["q_proj", "nope"])}}, "no layer named 'nope'"),
        ({"trainer": {"callbacks": [GradientVariance()]}}, "pass GradientVariance as the module's"),
        (
            {"model": {"uncertainty": "graph"}, "trainer": {"callbacks": [GradientVariance()]}},
            "not as a callback",
        ),
        ({"model": {"objective": "ppo"}}, "must be one of dpo, rdpo"),
        ({"model": {"objective": "vote_vpo"}}, "VoteVPO needs votes"),
        ({"model": {"uncertainty": "column"}}, "needs --data.columns.kappa"),
        ({"trainer": {"accumulate_grad_batches": 2}}, "batch_size is the number of pairs per"),
        ({"trainer": {"precision": "bf16-true"}}, "precision must be one of .*, got bf16-true"),
        (
            {"trainer": {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}},
            "must be norm, got value",
        ),
        ({"data": {"val_path": "pairs.jsonl", "val_fraction": 0.1}}, "not both"),
    ],
)
def test_invalid_option_raises_input_error(fit_module, options, message):
    with pytest.raises(InputError, match=message):
        fit_module(**options)


def test_frozen_policy_raises_input_error(fit_module):
    class FreezePolicy(Callback):
        def setup(self, trainer, module, stage):
            module.configure_model()
            module.requires_grad_(False)

    with pytest.raises(InputError, match="no trainable parameter"):
        fit_module(trainer={"callbacks": [FreezePolicy()]})

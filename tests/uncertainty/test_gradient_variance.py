"""The scale and the sign of κ̂ in training."""

from statistics import fmean

import pytest
from support.gradients import BeforeEachStep

from rdpo_lightning import GradientVariance, Lora
from rdpo_lightning.objectives import dpo_loss


def test_mean_kappa_equals_alpha_from_second_step_during_warmup(fit_module):
    global_batches = []
    callback = BeforeEachStep(lambda module, pair_indices: global_batches.append(pair_indices))
    module = fit_module(
        {"objective": "rdpo", "lora": Lora(), "warmup_fraction": 1.0}, trainer={"callbacks": [callback]}
    )
    means = [fmean(module.uncertainty.kappa[index] for index in indices) for indices in global_batches]
    assert means[:2] == pytest.approx([0, 0.2])
    assert fmean(means[1:]) == pytest.approx(0.2, rel=0.2)


def test_kappa_is_subtracted_from_margin_by_default(fit_module):
    def run_two_steps(**options):
        module = fit_module({"uncertainty": GradientVariance(**options)}, {"batch_size": 1}, {"max_steps": 2})
        return module.trainer.callback_metrics

    default_metrics, added_metrics = run_two_steps(), run_two_steps(sign="add")
    for metrics, shift in [(default_metrics, -0.2), (added_metrics, 0.2)]:
        assert metrics["train/loss"] == pytest.approx(dpo_loss(metrics["train/rewards/margins"] + shift))
    # The gradient is that of the shifted loss: a smaller margin gives a larger norm.
    assert default_metrics["train/grad_norm"] > added_metrics["train/grad_norm"]


def test_configured_instance_records_kappa_of_every_pair(fit_module):
    uncertainty = GradientVariance(alpha=0.7)
    assert fit_module({"uncertainty": uncertainty}).uncertainty is uncertainty
    assert len(uncertainty.kappa) == 23

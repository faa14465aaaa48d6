"""The exact estimator of κ̂ against its definition, and the fast estimator against the exact one."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import spearmanr
from support.gradients import BeforeEachStep, compute_flat_gradient, compute_unpacked_margins
from support.rows import make_rows, write_rows

from rdpo_lightning import GradientVariance, Lora
from rdpo_lightning.objectives import dpo_loss
from rdpo_lightning.uncertainty.probe_passes import ProbePasses
from rdpo_lightning.uncertainty.variance_estimators import (
    ExactEstimator,
    FastEstimator,
    compute_variance_traces,
)


def test_variance_trace_matches_known_value():
    checkpoints = [torch.tensor(theta, requires_grad=True) for theta in [(0.0, 0.0), (0.1, 0.1), (0.3, 0.2)]]
    gradients = [
        torch.autograd.grad(dpo_loss(theta @ torch.tensor([1.0, 2.0])), theta) for theta in checkpoints
    ]
    assert sum(compute_variance_traces(gradients)).item() == pytest.approx(0.023676, abs=1e-6)


@pytest.mark.parametrize("lora", [None, Lora()])
def test_exact_kappa_is_variance_over_last_ten_checkpoints(fit_module, lora):
    models, global_batches = [], []

    def record_checkpoint(module, pair_indices):
        models.append(copy.deepcopy(module.policy.model))
        global_batches.append(pair_indices)

    uncertainty = GradientVariance(alpha=0.5, estimator="exact", normalize=False)
    module = fit_module(
        {"lora": lora, "uncertainty": uncertainty},
        {"batch_size": 2},
        {"callbacks": [BeforeEachStep(record_checkpoint)]},
    )

    def compute_gradient(model, pair_index):
        loss = dpo_loss(compute_unpacked_margins(model, module.training_context, [pair_index]))
        return compute_flat_gradient(
            loss, [parameter for parameter in model.parameters() if parameter.requires_grad]
        )

    assert len(global_batches) == 12
    for step in (0, 3, 11):
        pair_index = global_batches[step][0]
        gradients = [compute_gradient(model, pair_index) for model in models[max(step - 9, 0) : step + 1]]
        expected = 0.5 * torch.stack(gradients).var(0, correction=0).sum().item()
        assert uncertainty.kappa[pair_index] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("lora", "learning_rate", "precision"),
    [(Lora(), 1e-4, "bf16-mixed"), (None, 1e-6, "bf16-mixed"), (None, 1e-6, "32-true")],
)
def test_fast_approximates_exact_with_two_parameter_copies(
    fit_module, tmp_path, monkeypatch, lora, learning_rate, precision
):
    # The exact passes run in fp32, so the frozen parameters must not be rounded.
    monkeypatch.setattr("rdpo_lightning.models.scorer.apply_precision_policy", lambda *_: None)
    exact_estimator, expected, copy_counts = ExactEstimator(buffer_size=10, history=[]), {}, []

    def run_exact_estimator(module, pair_indices):
        context = module.training_context
        fp32_context = replace(context.device_context, dtype=torch.float32)
        passes = ProbePasses(replace(context, device_context=fp32_context))
        copy_counts.append(len(module.uncertainty.variance_estimator.history))
        exact_estimator.record_parameters(passes, module.global_step)
        if module.global_step == 12:
            variances = exact_estimator.measure(passes, pair_indices, 12).variances
            expected.update(zip(pair_indices, variances.tolist(), strict=True))

    uncertainty = GradientVariance(alpha=1, normalize=False)
    fit_module(
        {"lora": lora, "learning_rate": learning_rate, "uncertainty": uncertainty},
        {"path": write_rows(tmp_path / "rows.jsonl", make_rows(13 * 16)), "batch_size": 16},
        {"callbacks": [BeforeEachStep(run_exact_estimator)], "precision": precision},
    )
    actual = [uncertainty.kappa[index] for index in expected]
    assert max(copy_counts) == 2
    assert spearmanr(actual, list(expected.values())).statistic > 0.85
    assert 0.5 < sum(actual) / sum(expected.values()) < 2


def test_fast_trend_matches_least_squares_fit_of_buffer():
    trajectory = torch.randn(40, 2000, generator=torch.Generator().manual_seed(0)).cumsum(0)
    estimator = FastEstimator(buffer_size=10, history=[])
    for step, values in enumerate(trajectory):
        passes = SimpleNamespace(values=[values], copy_values=lambda values=values: [values.clone()])
        estimator.record_parameters(passes, step)
        if step == 0:
            continue
        buffer = trajectory[max(step - 9, 0) : step + 1]
        times = torch.arange(len(buffer)) - (len(buffer) - 1) / 2
        expected = times @ buffer / times.square().sum()
        _, (trend,) = estimator.history
        if step < 8:
            torch.testing.assert_close(trend, expected, atol=1e-5, rtol=0)
        else:
            assert torch.cosine_similarity(trend, expected, dim=0) > 0.95

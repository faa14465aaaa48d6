"""Logistic regression and its clustered intervals."""

import numpy as np
import pytest
from scipy.special import expit

from rdpo_lightning.reports.regression import fit_logistic_regression


def test_intercept_and_interval_match_closed_form():
    targets = np.arange(4000) < 3000
    fit = fit_logistic_regression(np.ones((4000, 1)), targets, np.arange(4000))
    assert fit.coefficients == pytest.approx([np.log(3)], rel=1e-3)
    assert fit.upper - fit.lower == pytest.approx([2 * 1.96 / np.sqrt(4000 * 3 / 16)], rel=2e-3)


def test_soft_targets_recover_coefficients_at_any_scale_with_offsets():
    generator = np.random.default_rng(0)
    covariates, offsets = generator.normal(size=(5000, 2)) * [1e-3, 100], generator.normal(size=5000) * 3
    targets = expit(offsets + covariates @ [500, -0.01])
    fit = fit_logistic_regression(covariates, targets, np.arange(5000), offsets=offsets)
    assert fit.coefficients == pytest.approx([500, -0.01], rel=2e-3)


def test_weights_equal_repeated_pairs():
    generator = np.random.default_rng(0)
    covariates, targets = generator.normal(size=(50, 2)), generator.integers(2, size=50)
    weights = generator.integers(4, size=50)
    indices = np.repeat(np.arange(50), weights)
    np.testing.assert_allclose(
        fit_logistic_regression(covariates, targets, np.arange(50), weights),
        fit_logistic_regression(covariates[indices], targets[indices], indices),
        atol=1e-5,
    )


@pytest.mark.parametrize("cluster_count", [1, 10_000])
def test_separated_collinear_and_zero_columns_are_finite(cluster_count):
    generator = np.random.default_rng(0)
    covariates, targets = np.zeros((10_000, 4)), generator.integers(2, size=10_000)
    covariates[:20, 0] = 2 * targets[:20] - 1
    covariates[:, 1] = covariates[:, 2] = generator.normal(size=10_000)
    fit = fit_logistic_regression(covariates, targets, np.arange(10_000) % cluster_count)
    assert np.isfinite(fit).all() and fit.lower[0] > 1
    assert fit.coefficients[1] == pytest.approx(fit.coefficients[2]) and fit.coefficients[3] == 0
    assert (fit.lower[1:] < -1).all() and (fit.upper[1:] > 1).all()


@pytest.mark.parametrize("cluster_count", [4, 30])
def test_intervals_cover_coefficient_that_varies_between_clusters(cluster_count):
    generator, cluster_ids = np.random.default_rng(0), np.repeat(np.arange(cluster_count), 60)
    is_covered = []
    for _ in range(200):
        covariates = generator.normal(size=(len(cluster_ids), 1))
        logits = covariates[:, 0] * generator.normal(size=cluster_count)[cluster_ids]
        fit = fit_logistic_regression(covariates, generator.random(len(logits)) < expit(logits), cluster_ids)
        is_covered.append(fit.lower[0] < 0 < fit.upper[0])
    assert 0.9 <= np.mean(is_covered) <= 0.99

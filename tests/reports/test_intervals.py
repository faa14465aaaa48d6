"""Confidence intervals: known values, and coverage in simulations."""

import math

import numpy as np
import pytest
import torch

from rdpo_lightning.reports.intervals import compute_intervals


@pytest.mark.parametrize("pairs_per_prompt", [1, 4])
def test_rate_interval_matches_binomial_over_prompts(pairs_per_prompt):
    prompt_ids = torch.arange(400).repeat(pairs_per_prompt)
    intervals = compute_intervals({"wins": (prompt_ids % 2).float()}, prompt_ids)
    assert intervals["wins"] == pytest.approx((0.451, 0.549), abs=0.006)


def test_three_wins_give_exact_binomial_interval_and_no_interval_for_mean():
    metrics = {"rewards/accuracies": torch.ones(3), "rewards/margins": torch.tensor([0.1, 0.2, 0.4])}
    intervals = compute_intervals(metrics, torch.arange(3))
    assert intervals["rewards/accuracies"] == pytest.approx((0.025 ** (1 / 3), 1))
    assert str(intervals["rewards/accuracies"]) == "[0.2924, 1.0000]"
    assert str(intervals["rewards/margins"]) == "none: needs 5 or more prompts with differing values"


@pytest.mark.parametrize("values", [[0.0] * 20, [0.693] * 20, [0.3] * 19 + [2.0]])
def test_mean_of_identical_values_has_no_interval(values):
    interval = compute_intervals({"loss": torch.tensor(values)}, torch.arange(20))["loss"]
    assert math.isnan(interval.low) and math.isnan(interval.high)


def test_mean_interval_matches_normal_interval_for_many_prompts():
    prompt_ids = torch.arange(400).repeat(4)
    interval = compute_intervals({"loss": (prompt_ids % 2).float()}, prompt_ids)["loss"]
    assert interval == pytest.approx((0.451, 0.549), abs=0.006)


def measure_coverage(name, values, expected_mean, prompt_ids):
    """Return the fraction of the rows of [simulations, items] `values` whose interval has the mean."""
    metrics = {f"{index}/{name}": torch.from_numpy(row) for index, row in enumerate(values)}
    intervals = compute_intervals(metrics, torch.from_numpy(prompt_ids)).values()
    return np.mean([interval.low <= expected_mean <= interval.high for interval in intervals])


def make_prompt_ids(prompt_count, max_pairs_per_prompt):
    return np.repeat(np.arange(prompt_count), 1 + np.arange(prompt_count) % max_pairs_per_prompt)


@pytest.mark.parametrize("prompt_count", [1, 3, 10, 50])
@pytest.mark.parametrize("max_pairs_per_prompt", [1, 6])
@pytest.mark.parametrize("rate", [0.5, 0.8, 0.97])
def test_rate_interval_coverage(prompt_count, max_pairs_per_prompt, rate):
    generator, prompt_ids = np.random.default_rng(0), make_prompt_ids(prompt_count, max_pairs_per_prompt)
    prompt_rates = generator.beta(rate, 1 - rate, (400, prompt_count))  # A prompt's pairs correlate by 0.5.
    wins = generator.binomial(1, prompt_rates[:, prompt_ids])
    assert measure_coverage("accuracies", wins, rate, prompt_ids) >= 0.93


@pytest.mark.parametrize("prompt_count", [5, 20])
@pytest.mark.parametrize("max_pairs_per_prompt", [1, 6])
@pytest.mark.parametrize(("distribution", "mean"), [("normal", 0), ("exponential", 1)])
def test_mean_interval_coverage(prompt_count, max_pairs_per_prompt, distribution, mean):
    sample = getattr(np.random.default_rng(0), distribution)
    prompt_ids = make_prompt_ids(prompt_count, max_pairs_per_prompt)
    values = sample(size=(400, prompt_count))[:, prompt_ids] + sample(size=(400, len(prompt_ids)))
    assert 0.9 <= measure_coverage("loss", values, 2 * mean, prompt_ids) <= 0.98


def test_interval_stays_within_metric_range():
    values = -torch.tensor([9.0, 9.1, 9.2, 9.3, 9.4, 0.1])
    intervals = compute_intervals({"logps/chosen": values, "logps/gap": values}, torch.arange(6))
    assert intervals["logps/chosen"].high == 0 < intervals["logps/gap"].high

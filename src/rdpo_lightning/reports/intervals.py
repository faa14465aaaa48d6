"""95% confidence intervals of held-out metrics. The sampling unit is the prompt, as its pairs correlate."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
lazy from scipy.special import betaincinv, ndtri, stdtrit

RESAMPLE_COUNT = 2000
MIN_PROMPTS_FOR_MEAN = 5
_TAIL_PROBABILITY = 0.025
# The metrics whose values are wins, ties and losses: 1, 0.5 and 0.
_RATE_SUFFIXES = ("accuracies", "wins", "win_rate")
# The ranges of the metrics that have a limit. With few prompts, a bootstrap interval can cross it.
_RANGES = {
    "logps/chosen": (-math.inf, 0.0),
    "logps/rejected": (-math.inf, 0.0),
    "nll": (0.0, math.inf),
    "samples/length": (0.0, math.inf),
}


class Interval(NamedTuple):
    """The bounds are NaN if the sample is too small, or too uniform, to give an interval."""

    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        if math.isnan(self.low):
            return f"none: needs {MIN_PROMPTS_FOR_MEAN} or more prompts with differing values"
        return f"[{self.low:.4f}, {self.high:.4f}]"


class Estimate(NamedTuple):
    value: float
    interval: Interval


def compute_intervals(metrics: dict[str, Tensor], prompt_ids: Tensor) -> dict[str, Interval]:
    """Return the interval of the mean of each [items] metric, given each item's prompt."""
    _, prompt_indices, sizes = np.unique(prompt_ids.numpy(), return_inverse=True, return_counts=True)
    sums = {name: np.bincount(prompt_indices, values.double().numpy()) for name, values in metrics.items()}
    rates = {
        name: _compute_rate_interval(sums.pop(name), sizes)
        for name in metrics
        if name.endswith(_RATE_SUFFIXES)
    }
    return rates | (_compute_mean_intervals(sums, sizes) if sums else {})


def compute_binomial_interval(rate: float, trial_count: float) -> Interval:
    """Return the Clopper-Pearson interval. The counts of trials and successes may be fractional."""
    successes, failures = rate * trial_count, (1 - rate) * trial_count
    return Interval(
        float(betaincinv(successes, failures + 1, _TAIL_PROBABILITY)) if successes else 0.0,
        float(betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY)) if failures else 1.0,
    )


def _compute_rate_interval(sums: NDArray, sizes: NDArray) -> Interval:
    """Return the binomial interval at the effective sample size, from each prompt's wins and items."""
    prompt_count, item_count = len(sizes), sizes.sum()
    rate = sums.sum() / item_count
    # If the items of each prompt were perfectly correlated, they would be worth this many trials.
    trial_count = item_count**2 / np.square(sizes).sum()
    squared_error = np.square(sums - rate * sizes).sum() / item_count**2
    if prompt_count > 1 and not np.allclose(sums, rate * sizes):
        variance = squared_error * prompt_count / (prompt_count - 1)
        # The variance is an estimate, with one degree of freedom less than there are prompts.
        variance *= (stdtrit(prompt_count - 1, _TAIL_PROBABILITY) / ndtri(_TAIL_PROBABILITY)) ** 2
        trial_count = np.clip(rate * (1 - rate) / variance, trial_count, item_count)
    return compute_binomial_interval(rate, trial_count)


def _compute_mean_intervals(sums: dict[str, NDArray], sizes: NDArray) -> dict[str, Interval]:
    """Return studentized bootstrap intervals, from each prompt's sum of each metric and count of items.

    A percentile bootstrap is far too narrow for few prompts, and Student's interval for a skewed metric.
    """
    prompt_count = len(sizes)
    if prompt_count < MIN_PROMPTS_FOR_MEAN:
        return dict.fromkeys(sums, Interval())
    totals = np.stack(list(sums.values()))  # [metrics, prompts]
    means = totals.sum(1) / sizes.sum()
    residuals = totals - means[:, None] * sizes
    standard_errors = np.linalg.norm(residuals, axis=1) / sizes.sum()
    statistics = _resample_t_statistics(residuals, sizes)
    quantiles = np.quantile(statistics, [1 - _TAIL_PROBABILITY, _TAIL_PROBABILITY], axis=1, method="nearest")
    intervals = {}
    for name, mean, standard_error, bounds in zip(sums, means, standard_errors, quantiles.T, strict=True):
        if standard_error > 1e-7 * abs(mean) and np.isfinite(bounds).all():
            intervals[name] = Interval(
                *np.clip(mean - bounds * standard_error, *_RANGES.get(name, (None, None))).tolist()
            )
        else:
            intervals[name] = Interval()
    return intervals


def _resample_t_statistics(residuals: NDArray, sizes: NDArray) -> NDArray:
    """Return [metrics, resamples] t statistics of [metrics, prompts] residuals; infinite without variance."""
    generator, prompt_count = np.random.default_rng(0), len(sizes)
    chunk_size = max(2**20 // residuals.size, 1)  # Bounds the memory.
    statistics = []
    for start in range(0, RESAMPLE_COUNT, chunk_size):
        indices = generator.integers(
            prompt_count, size=(min(chunk_size, RESAMPLE_COUNT - start), prompt_count)
        )
        sampled, sampled_sizes = residuals[:, indices], sizes[indices]
        totals = sampled.sum(-1)
        norms = np.linalg.norm(sampled - (totals / sampled_sizes.sum(-1))[..., None] * sampled_sizes, axis=-1)
        has_variance = norms > 1e-9 * abs(totals)
        statistics.append(np.divide(totals, norms, out=np.copysign(np.inf, totals), where=has_variance))
    return np.concatenate(statistics, axis=1)

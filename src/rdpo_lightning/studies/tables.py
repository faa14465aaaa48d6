"""A study's metrics, averaged over seeds, with paired confidence intervals over seeds and test prompts."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd
import torch

from ..reports.intervals import compute_intervals
from ..reports.tables import INTERVAL_SUFFIX, estimate_mean
from .design import Design, RunRecord

EQUAL_KL_REWARD = "reward at equal KL"
GAIN_COLUMN = "over the baseline"
GAP_TO_BEST_COLUMN = "against the best"
RECOVERED_COLUMN = "recovered"
_COLUMN_BY_METRIC = {
    EQUAL_KL_REWARD: EQUAL_KL_REWARD,
    "reward": "reward",
    "KL": "KL",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "logps/accuracies": "log-prob. accuracy",
    "logps/gap": "log-prob. gap",
    "nll": "NLL",
}


def select_score_metric(metric_names: Collection[str]) -> str:
    """Return the metric that ranks the methods. Neither candidate grows with the size of the update."""
    return EQUAL_KL_REWARD if EQUAL_KL_REWARD in metric_names else "rewards/accuracies"


@dataclass(frozen=True)
class _Sample:
    """One metric of one method, or a paired difference of two.

    Attributes:
        by_seed: Each finished run's value.
        by_pair: The values that `by_seed` averages, by seed and test pair. None if they are not stored.
    """

    name: str
    by_seed: pd.Series
    by_pair: pd.Series | None

    def __sub__(self, other: _Sample) -> _Sample:
        by_pair = None
        if self.by_pair is not None and other.by_pair is not None:
            by_pair = (self.by_pair - other.by_pair).dropna()
        return _Sample("difference", (self.by_seed - other.by_seed).dropna(), by_pair)

    def estimate(self, column: str) -> dict[str, float]:
        """Return the mean, and a half-width that adds the errors over seeds and prompts in quadrature."""
        mean, half_width = estimate_mean(column, torch.tensor(self.by_seed.to_numpy(float))).values()
        if self.by_pair is not None and len(self.by_seed) > 1:
            pair_means = self.by_pair.groupby(level=self.by_pair.index.names[1:]).mean()
            prompt_ids = torch.tensor(pair_means.index.get_level_values("prompt").to_numpy())
            interval = compute_intervals({self.name: torch.tensor(pair_means.to_numpy())}, prompt_ids)
            prompt_half_width = max(abs(bound - pair_means.mean()) for bound in interval[self.name])
            half_width = math.hypot(0 if math.isnan(half_width) else half_width, prompt_half_width)
        return {column: mean, column + INTERVAL_SUFFIX: half_width}


def build_condition_tables(
    design: Design, records: list[RunRecord], pair_metrics: dict[str, pd.DataFrame] | None = None
) -> dict[str, pd.DataFrame]:
    """Return a table for each condition that has results, with a row for each method and the score first.

    Args:
        pair_metrics: Every run's metrics for each test pair, by its key. Without them, intervals cover
            only the seeds.
    """
    records_by_condition = {
        condition: [record for record in records if record["condition"] == condition and "figures" in record]
        for condition in design.conditions
    }
    clean_records = records_by_condition.get(design.clean, [])
    return {
        condition: _build_table(design, condition_records, clean_records, pair_metrics)
        for condition, condition_records in records_by_condition.items()
        if condition_records
    }


def _build_table(
    design: Design,
    records: list[RunRecord],
    clean_records: list[RunRecord],
    pair_metrics: dict[str, pd.DataFrame] | None,
) -> pd.DataFrame:
    """Summarize the records of one condition."""
    metric_names = [set(record["figures"]) for record in records]
    score_metric = select_score_metric(set.intersection(*metric_names))
    scores = {
        method: _collect_sample(records, method, score_metric, pair_metrics) for method in design.methods
    }
    baseline_scores = scores[design.baseline]
    scores = {method: sample for method, sample in scores.items() if len(sample.by_seed)}
    best_scores = max(scores.values(), key=lambda sample: sample.by_seed.mean())
    # A loss against the clean condition is defined only on the same test pairs and labels.
    test_hashes = {record["seed"]: record.get("test_hash") for record in records}
    clean_records = [
        record for record in clean_records if record.get("test_hash") == test_hashes.get(record["seed"])
    ]
    baseline_drops = (
        _collect_sample(clean_records, design.baseline, score_metric, pair_metrics) - baseline_scores
    )
    mean_drop, drop_half_width = baseline_drops.estimate("drop").values()
    rows = []
    for method, method_scores in scores.items():
        gains = method_scores - baseline_scores
        row = {"method": method, "seeds": len(method_scores.by_seed)}
        row |= method_scores.estimate(_COLUMN_BY_METRIC[score_metric])
        row |= gains.estimate(GAIN_COLUMN)
        row |= (method_scores - best_scores).estimate(GAP_TO_BEST_COLUMN)
        # The recovered fraction is meaningful only if its denominator is significantly above 0.
        if mean_drop > drop_half_width:
            paired_means = (
                pd.DataFrame({"gain": gains.by_seed, "drop": baseline_drops.by_seed}).dropna().mean()
            )
            row[RECOVERED_COLUMN] = paired_means["gain"] / paired_means["drop"]
        for metric, column in _COLUMN_BY_METRIC.items():
            if metric in set.union(*metric_names) and metric != score_metric:
                row |= _collect_sample(records, method, metric, pair_metrics).estimate(column)
        if pair_metrics:
            row["test pairs"] = min(
                len(pair_metrics[run["key"]]) for run in records if run["method"] == method
            )
        rows.append(row)
    return pd.DataFrame(rows)


def _collect_sample(
    records: list[RunRecord], method: str, metric: str, pair_metrics: dict[str, pd.DataFrame] | None
) -> _Sample:
    runs = {
        record["seed"]: record
        for record in records
        if record["method"] == method and metric in record["figures"]
    }
    by_seed = pd.Series({seed: record["figures"][metric] for seed, record in runs.items()}, dtype=float)
    tables = {seed: pair_metrics[record["key"]] for seed, record in runs.items()} if pair_metrics else {}
    if not tables or any(metric not in table for table in tables.values()):
        return _Sample(metric, by_seed, None)
    return _Sample(
        metric, by_seed, pd.concat({seed: table[metric] for seed, table in tables.items()}, names=["seed"])
    )

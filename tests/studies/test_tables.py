"""A study's tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from rdpo_lightning.studies.design import Design
from rdpo_lightning.studies.tables import build_condition_tables


def test_intervals_are_paired_by_seed():
    seed_effects, noise = np.random.default_rng(0).normal(size=(2, 5)) * [[0.1], [0.001]]
    scores = {
        ("clean", "dpo"): 0.8 + seed_effects + noise[::-1],
        ("flips", "dpo"): 0.6 + seed_effects,
        ("flips", "new"): 0.75 + seed_effects + noise,
    }
    records = [
        {"condition": condition, "method": method, "seed": seed, "figures": {"reward at equal KL": value}}
        for (condition, method), values in scores.items()
        for seed, value in enumerate(values)
    ]
    design = Design({"dpo": [], "new": []}, {"clean": [], "flips": []}, clean="clean")
    tables = build_condition_tables(design, records[:-1])  # The last seed of "new" is pending.
    row = tables["flips"].set_index("method").loc["new"]
    low, high = stats.ttest_rel(scores["flips", "new"][:4], scores["flips", "dpo"][:4]).confidence_interval()
    assert row["over the baseline"] == pytest.approx((high + low) / 2)
    assert row["over the baseline ±"] == pytest.approx((high - low) / 2)
    assert row.seeds == 4
    assert row.recovered == pytest.approx(0.75, abs=0.01)
    assert "recovered" not in tables["clean"]


def build_accuracy_table(wins):
    """Return the table of [2 methods, seeds, prompts] wins, indexed by method."""
    index = pd.MultiIndex.from_product([range(wins.shape[2]), ["text"]], names=["prompt", "text"])
    records, pair_metrics = [], {}
    for method, method_wins in zip(["dpo", "new"], wins, strict=True):
        for seed, run_wins in enumerate(method_wins):
            key, metrics = f"{method} {seed}", {"rewards/accuracies": run_wins.mean()}
            records.append({"condition": "a", "method": method, "seed": seed, "key": key, "figures": metrics})
            pair_metrics[key] = pd.DataFrame({"rewards/accuracies": run_wins}, index, dtype=float)
    design = Design({"dpo": [], "new": []}, {"a": []})
    return build_condition_tables(design, records, pair_metrics)["a"].set_index("method")


def test_three_pairs_won_at_every_seed_give_wide_interval():
    table = build_accuracy_table(np.ones((2, 3, 3)))
    assert table["accuracy ±"].tolist() == pytest.approx([1 - 0.025 ** (1 / 3)] * 2)
    assert table["over the baseline ±"].isna().all()
    assert table["test pairs"].tolist() == [3, 3]


def test_gain_interval_covers_choice_of_test_prompts():
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(40):
        # The methods are equally good. Each wins on its own prompts, at nearly every seed.
        wins = (generator.random((2, 1, 30)) < 0.6) ^ (generator.random((2, 3, 30)) < 0.02)
        row = build_accuracy_table(wins).loc["new"]
        outcomes.append(abs(row["over the baseline"]) <= row["over the baseline ±"])
    assert np.mean(outcomes) >= 0.9


def test_identical_seeds_give_no_interval_without_pair_metrics():
    records = [
        {"condition": "a", "method": "dpo", "seed": seed, "figures": {"rewards/accuracies": 1.0}}
        for seed in range(3)
    ]
    table = build_condition_tables(Design({"dpo": []}, {"a": []}), records)["a"]
    assert table.accuracy.item() == 1
    assert table["accuracy ±"].isna().all()

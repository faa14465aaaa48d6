"""What the audit learns from raters, outside scores and style features."""

import random
from itertools import combinations

import pandas as pd
import pytest
import torch
from support.rows import WORDS, make_rows

from rdpo_lightning import (
    Columns,
    Corruption,
    InputError,
    LabelNoise,
    PreferenceDataModule,
    PreferenceModule,
    audit_labels,
)
from rdpo_lightning.audit.tables import build_rater_table, list_findings
from rdpo_lightning.generation.reward_scorer import RewardScorer


def run_audit(policy, rows, data_options=(), **options):
    data = PreferenceDataModule(rows, **dict(data_options))
    return audit_labels(PreferenceModule(policy), data, None, "cpu", "32-true", **options)


def sample_text(generator, words):
    return " " + " ".join(generator.choices(words, k=6))


def make_unpredictable_rows(count):
    """Return pairs whose texts say nothing about the label."""
    generator = random.Random(0)
    return [
        {
            "prompt": f"{index}:",
            "chosen": sample_text(generator, WORDS),
            "rejected": sample_text(generator, WORDS),
        }
        for index in range(count)
    ]


def test_rater_who_votes_at_random_is_reported(policy):
    generator, rows = random.Random(0), []
    for prompt in ("Say", "please", "thanks"):
        for first, second in combinations(WORDS[:12], 2):
            for rater in generator.sample(["careful", "exact", "precise", "random"], 2):
                winner = generator.choice("ab") if generator.random() < 0.1 or rater == "random" else "a"
                rows.append(
                    {"prompt": prompt, "response_a": f" {first}", "response_b": f" {second}"}
                    | {"winner": winner, "rater": rater}
                )
    audit = run_audit(policy, rows)
    worst, *others = audit.raters.itertuples()
    assert audit.labels.is_rater_noise_determined
    assert worst.rater == "random"
    assert worst.lower < 0.5 < worst.upper
    assert all(rater.upper < worst.lower for rater in others)
    assert "led by random" in list_findings(audit.raters, audit.styles, audit.labels.error_rate)[-1]
    assert audit.styles.set_index("feature").lower["position"] > 0


def test_style_table_has_added_pattern_and_no_effect_without_differences(policy):
    audit = run_audit(policy, make_rows(60), patterns=["thanks"])
    styles = audit.styles.set_index("feature")
    assert styles.lower["thanks"] > 1
    assert styles.pair_count[["thanks", "position"]].tolist() == [60, 0]
    assert styles.effect.isna()["position"]
    assert "a match of 'thanks' wins" in " ".join(list_findings(audit.raters, audit.styles, 0))


def test_judge_scores_find_flips_that_features_cannot(policy):
    generator = random.Random(1)
    rows = [row | {"judge": [generator.gauss(3), generator.gauss()]} for row in make_unpredictable_rows(200)]
    rows[0]["judge"] = None
    options = {"corruption": Corruption(flip_rate=0.2)}
    assert run_audit(policy, rows, options | {"columns": Columns(ignore="judge")}).pairs.p_wrong.isna().all()
    assert run_audit(policy, rows, options | {"columns": Columns(judge_scores="judge")}).auroc > 0.95


def test_reward_model_is_evidence_in_audit_and_in_training(policy, classifier, fit_module, monkeypatch):
    rows, call_counts = make_unpredictable_rows(100), []
    chosen_texts = {row["chosen"] for row in rows}

    def score(self, exchanges, *options):
        call_counts.append(len(exchanges))
        return torch.tensor([float(text in chosen_texts) for item in exchanges for text in item.completions])

    monkeypatch.setattr(RewardScorer, "score", score)
    options = {"corruption": Corruption(flip_rate=0.2)}
    audit = run_audit(policy, rows, options, reward_model=classifier)
    assert audit.auroc == 1
    estimator = LabelNoise(None, reward_model=classifier)
    fit_module({"uncertainty": estimator}, options | {"path": rows}, {"max_steps": 1})
    torch.testing.assert_close(estimator.labels.p_wrong, audit.labels.p_wrong)
    assert call_counts == [200]


def test_real_reward_model_scores_rows_and_other_model_is_refused(policy, classifier):
    assert len(run_audit(policy, make_rows(5), reward_model=classifier).pairs) == 5
    with pytest.raises(InputError, match="not a reward model"):
        run_audit(policy, make_rows(5), reward_model=policy)


def test_no_rater_is_named_by_chance():
    generator = random.Random(0)
    rows = [
        {"rater": str(index // 10), "p_wrong": float(generator.random() < 0.2)} for index in range(20_000)
    ]
    raters = build_rater_table(pd.DataFrame(rows).assign(reviewed=False))
    assert (raters.lower > 0.2).any()
    assert not list_findings(raters, pd.DataFrame(columns=["lower", "upper"]), 0.2)

"""The held-out loss is the objective's own, and the test accuracy is also reported at equal style."""

import re

import numpy as np
import pytest
import torch
from support.models import save_model
from support.rows import make_rows
from support.training import make_trainer

from rdpo_lightning import (
    Columns,
    ConstantShift,
    InputError,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
    SFTModule,
    Shuffled,
)
from rdpo_lightning.data.style_features import StyleFeatures
from rdpo_lightning.objectives import LDDPO, DrDPO, Mix

ROWS = [row | {"v": [index + 2, 1]} for index, row in enumerate(make_rows(6))]


@pytest.mark.parametrize(
    "objective",
    ["ipo", "vote_vpo", "simpo", DrDPO(temperature=0.1), Mix(objectives=["orpo", "ld_dpo"])],
    ids=lambda objective: str(objective).partition("(")[0],
)
def test_held_out_loss_equals_training_loss_without_estimator(record_steps, policy, tmp_path, objective):
    options = {"objective": objective, "reference": save_model(tmp_path / "reference", seed=1), "beta": 0.5}
    columns = Columns(votes="v")
    expected = record_steps(options, {"path": ROWS, "columns": columns, "batch_size": 6}).metrics[0]
    module = PreferenceModule(policy, uncertainty=ConstantShift(), **options)
    data = PreferenceDataModule(val_path=ROWS, columns=columns)
    (actual,) = make_trainer(tmp_path).validate(module, data, verbose=False)
    for name in ("loss", "rewards/chosen"):
        assert actual[f"eval/{name}"] == pytest.approx(expected[f"train/{name}"], rel=1e-4)


@pytest.mark.parametrize("uncertainty", ["gradient_variance", "features", "ambiguity"])
def test_extra_columns_do_not_reach_estimator(record_steps, uncertainty):
    def record_gradients(objective):
        options = {"objective": objective, "uncertainty": uncertainty}
        return record_steps(options, {"path": make_rows(6)}, {"max_epochs": 2}).gradients

    # With `ld_alpha` 1 the shared prefix is scored, but the loss is DPO's.
    torch.testing.assert_close(
        record_gradients(LDDPO(ld_alpha=1)), record_gradients("dpo"), atol=1e-4, rtol=1e-2
    )


def test_limited_validation_scores_all_columns_of_some_pairs(fit_module):
    data = {"val_fraction": 0.5, "token_budget": 100}
    module = fit_module(
        {"objective": "orpo"}, data, {"max_steps": 1, "val_check_interval": 1, "limit_val_batches": 2}
    )
    assert 0 < len(module.report.rows) < len(module.data.splits["val"])


def evaluate_reward_function(policy, compute_reward, rows, **options):
    """Test a reward model that applies `compute_reward` to each completion's text."""

    class TextRewardModule(RewardModule):
        on_test_start = lambda self: None  # noqa: E731 (the untrained head is not used)

        def compute_logps(self, batch):
            split = self.data.splits["test"]
            completions = map(split.get_completion, split.distinct_completions.table_indices[batch.indices])
            texts = [self.tokenizer.decode(item.scored_ids, skip_special_tokens=True) for item in completions]
            return torch.tensor([[float(compute_reward(text))] for text in texts])

    module = TextRewardModule(policy, **options)
    (metrics,) = make_trainer(".").test(module, PreferenceDataModule(test_path=rows), verbose=False)
    return module, {name.removeprefix("test/"): value for name, value in metrics.items()}


def make_rows_with_longer_chosen(count):
    """The chosen completion starts with "good", and is the longer one in about 80% of the rows."""
    generator = np.random.default_rng(0)
    lengths = (2 ** generator.normal([4.6, 4], 0.5, (count, 2))).astype(int)
    return [
        {"prompt": f"{index}:", "chosen": " good" + "a" * chosen, "rejected": " poor" + "a" * rejected}
        for index, (chosen, rejected) in enumerate(lengths)
    ]


def test_preference_for_length_alone_is_at_chance_at_equal_style(policy):
    module, metrics = evaluate_reward_function(policy, len, make_rows_with_longer_chosen(400))
    assert metrics["rewards/accuracies/low"] > 0.7
    assert metrics["equal_style/accuracies"] == pytest.approx(0.5, abs=0.07)
    assert metrics["equal_style/accuracies/low"] < 0.5 < metrics["equal_style/accuracies/high"] < 0.7
    assert re.search(r"(?m)^equal_style/accuracies +0\.\d{4}   \[0\.\d{4}, 0\.\d{4}\]$", module.report.table)


def test_preference_for_content_remains_at_equal_style(policy):
    rows = make_rows_with_longer_chosen(100)
    _, metrics = evaluate_reward_function(policy, lambda text: "good" in text, rows)
    assert metrics["equal_style/accuracies/low"] > 0.9


def test_patterns_of_estimator_are_held_equal_too(policy):
    estimator = ConstantShift()
    estimator.style_features = StyleFeatures(["position"], [",", "!"], "--style")
    module = PreferenceModule(policy, uncertainty=Shuffled(estimator), style_patterns=["!"])
    assert module.controlled_features.labels == ["length", "lists", "headers", "bold", "emoji", "!", ","]


def test_style_patterns_are_held_equal(policy):
    rows = [
        {"prompt": f"{index}:", "chosen": " a,b" if index % 4 else " a.b", "rejected": " c.d"}
        for index in range(100)
    ]
    for patterns, expected in [(None, 0.87), ([","], 0.5)]:
        _, metrics = evaluate_reward_function(policy, lambda text: "," in text, rows, style_patterns=patterns)
        assert metrics["equal_style/accuracies"] == pytest.approx(expected, abs=0.05)
    with pytest.raises(InputError, match="--model.style_patterns '.' is not a regular expression"):
        PreferenceModule(policy, style_patterns=["("])
    with pytest.raises(InputError, match="style_patterns needs a module that ranks pairs, got SFTModule"):
        SFTModule(policy, style_patterns=[","])

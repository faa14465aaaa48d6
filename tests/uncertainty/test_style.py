"""Removing named style features from what the policy learns."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support.rows import WORDS, write_rows

from rdpo_lightning import FeatureUncertainty, InputError, LabelNoise, Style
from rdpo_lightning.cli import main

PAIR_COUNT = 400


def write_biased_rows():
    """Write pairs that the first four words win, and "please" with log-odds 2. Also return Δplease."""
    generator, rows, differences = random.Random(0), [], []
    for index in range(PAIR_COUNT):
        texts = [generator.choices(WORDS[:8], k=5) + generator.choices(["please", "never"]) for _ in range(2)]
        rewards = [sum(word in WORDS[:4] for word in words) + 2 * ("please" in words) for words in texts]
        uniform = generator.random()
        chosen, rejected = texts if rewards[0] - rewards[1] > np.log(uniform / (1 - uniform)) else texts[::-1]
        rows.append(
            {"prompt": f"{index}:", "chosen": " " + " ".join(chosen), "rejected": " " + " ".join(rejected)}
        )
        differences.append(("please" in chosen) - ("please" in rejected))
    return write_rows(Path("biased.jsonl"), rows), torch.tensor(differences).float()


def compute_pair_weights(estimator):
    """Return [pairs] the loss's derivative with respect to −z at z = 0."""
    indices = torch.arange(PAIR_COUNT)
    return 1 - estimator.get_flip_probabilities(indices) - estimator.get_margin_shifts(indices).sigmoid()


@pytest.mark.parametrize("has_soft_labels", [False, True])
def test_gradient_no_longer_follows_named_pattern(fit_module, has_soft_labels):
    path, differences = write_biased_rows()
    source = LabelNoise(None, FeatureUncertainty()) if has_soft_labels else FeatureUncertainty()
    style = Style(patterns=["please"], source=source)
    module = fit_module({"uncertainty": style}, {"path": path}, {"max_steps": 1})
    assert 1 < style.coefficients["please"] < 2.5  # Content that the features miss shrinks it.
    assert torch.cosine_similarity(torch.ones(PAIR_COUNT), differences, dim=0) > 0.35
    assert abs(torch.cosine_similarity(compute_pair_weights(style), differences, dim=0)) < 0.12
    assert style.shifts.any() != has_soft_labels
    assert (module.export_dir / "kappa.safetensors").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs --model.uncertainty.features"),
        ({"features": ["italics"]}, "italics"),
        ({"features": "length"}, "must be a list"),
        ({"patterns": ["("]}, "not a regular expression"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Style(**options)


def test_command_fits_length_and_reports_absent_feature(policy, data_path, capsys):
    arguments = ["--model.policy", policy, "--data.path", data_path, "--trainer.max_steps", "1"]
    main(
        ["fit", *arguments, "--model.uncertainty", "style", "--model.uncertainty.features", "[length, emoji]"]
    )
    log = capsys.readouterr().err
    assert "being longer is worth" in log
    assert "no pair differs in an emoji" in log


def test_style_config_removes_pattern_with_soft_labels(policy, capsys):
    path, _ = write_biased_rows()
    arguments = ["--model.policy", policy, "--data.path", str(path), "--trainer.max_steps", "1"]
    arguments += ["--config", "configs/style.yaml", "--model.uncertainty.patterns", "[please]"]
    main(["fit", *arguments, "--model.uncertainty.source.encoder", "null"])
    log = capsys.readouterr().err
    assert "a match of 'please' is worth +" in log
    assert "Training uses soft labels" in log

"""What a checkpoint stores, and how it is compared with the run that loads it."""

import re

import pytest
import torch
from support.models import save_model

from rdpo_lightning import GradientVariance, InputError, Lora, objectives
from rdpo_lightning.objectives import CDPO, DPO
from rdpo_lightning.uncertainty.registry import ESTIMATORS


def iterate_strings(value):
    """Yield every string in nested containers, dictionary keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from iterate_strings(list(value.items()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from iterate_strings(item)


def save_after_two_steps(fit_module, model_options, **trainer_options):
    fit_module(model_options, trainer={"max_steps": 2} | trainer_options).trainer.save_checkpoint("run.ckpt")
    return torch.load("run.ckpt", weights_only=True)


def test_checkpoint_stores_hyperparameters_as_plain_values(fit_module):
    model_options = {
        "objective": CDPO(epsilon=0.2),
        "uncertainty": GradientVariance(alpha=0.3),
        "lora": Lora(r=2),
        "beta": 0.4,
        "weight_decay": 0.01,
    }
    checkpoint = save_after_two_steps(fit_module, model_options, enable_checkpointing=True)
    record = checkpoint["rdpo"]
    assert record["format"] == 4
    expected = {
        "objective": {
            "name": "cdpo",
            "options": {"epsilon": 0.2, "length_normalized": False, "nll_weight": 0.0},
        },
        "uncertainty": {
            "name": "gradient_variance",
            "options": {
                "alpha": 0.3,
                "estimator": "fast",
                "buffer_size": 10,
                "normalize": True,
                "sign": "subtract",
            },
        },
        "beta": 0.4,
        "learning_rate": 1e-3,
        "weight_decay": 0.01,
        "warmup_fraction": 0.02,
    }
    assert {name: record["training"][name] for name in expected} == expected
    assert record["model"]["lora"]["r"] == 2
    assert record["data"]["batch_size"] == 4

    strings = set(iterate_strings(checkpoint))
    assert checkpoint["callbacks"] and strings >= checkpoint["callbacks"].keys()
    component_classes = [*objectives.OBJECTIVES.values(), *ESTIMATORS.values(), Lora]
    class_names = {base.__name__ for component in component_classes for base in component.__mro__[:-1]}
    class_names |= {"Fast", "Exact", "FastEstimator", "ExactEstimator", "Export", "Preemption", "Report"}
    forbidden_patterns = {
        "class name": rf"\b({'|'.join(class_names)})\b|\brdpo_lightning\.\w",
        "repr": r"\w\((\w+=|\))| object at 0x",
        "flag name": r"(^|\s)--\w",
    }
    for description, pattern in forbidden_patterns.items():
        assert [text for text in strings if re.search(pattern, text)] == [], description


def test_checkpoint_omits_frozen_parameters(fit_module):
    state_dict = save_after_two_steps(fit_module, {"lora": Lora()})["state_dict"]
    assert state_dict and all("lora_" in name for name in state_dict)


def test_resume_treats_equal_int_and_float_options_as_same(fit_module):
    save_after_two_steps(fit_module, {"objective": DPO(nll_weight=1)})
    assert fit_module({"objective": DPO(nll_weight=1.0)}, ckpt_path="run.ckpt").global_step == 6


def test_resume_error_names_changed_option_and_both_values(fit_module, tmp_path):
    model_options = {
        "objective": CDPO(epsilon=0.2),
        "uncertainty": "gradient_variance",
        "lora": Lora(alpha=8),
    }
    save_after_two_steps(fit_module, model_options)

    def assert_resume_fails(difference, model_overrides=(), **options):
        with pytest.raises(InputError, match=f"cannot resume from run.ckpt: .*{difference}"):
            fit_module(model_options | dict(model_overrides), **options, ckpt_path="run.ckpt")

    for model_overrides, option, stored, current in [
        ({"learning_rate": 0.1}, "learning_rate", 0.001, 0.1),
        ({"lora": Lora(alpha=1)}, "lora.alpha", 8, 1),
        ({"objective": "dpo"}, "objective", "cdpo", "dpo"),
        ({"objective": CDPO(epsilon=0.3)}, "objective.epsilon", 0.2, 0.3),
        ({"objective": CDPO(epsilon=0.2, nll_weight=0.5)}, "objective.nll_weight", 0.0, 0.5),
        ({"uncertainty": GradientVariance(alpha=0.5)}, "uncertainty.alpha", 0.2, 0.5),
    ]:
        assert_resume_fails(
            f"{option} is {stored} in the checkpoint and {current} in this run", model_overrides
        )
    assert_resume_fails("seed is 0 in the checkpoint and 1 in this run", seed=1)
    assert_resume_fails("initial policy", {"policy": save_model(tmp_path / "other", seed=1)})
    assert_resume_fails("the training data", data={"max_pairs": 22})

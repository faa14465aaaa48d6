"""Adapters' targets and variants, and loading stored ones."""

import copy
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from support.models import load_export, make_model
from support.scorers import assert_matches_unpacked, compute_flat_gradient, make_scorer, score_pairs
from support.scoring import compute_unpacked_logps, make_random_pairs

from rdpo_lightning import InputError
from rdpo_lightning.models.adapters import add_adapter, merge_adapter
from rdpo_lightning.models.lora import Lora, resolve_lora


@pytest.mark.parametrize(
    ("model_type", "expected_targets"),
    [
        ("llama", {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ("gpt2", {"c_attn", "c_proj"}),
        ("gpt_neox", {"query_key_value", "dense"}),
    ],
)
def test_default_targets_are_attention_projections(model_type, expected_targets):
    model = add_adapter(make_model(model_type), Lora(r=2))
    adapted_names = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    assert {name.rsplit(".", 1)[1] for name in adapted_names} == expected_targets
    assert not any("mlp" in name for name in adapted_names)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    assert_matches_unpacked(make_scorer(model))


def perturb_trainable_parameters(model, scale=0.1):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += scale * torch.randn_like(parameter)
    return model.eval()


def list_adapted_names(model):
    return [name for name, module in model.get_base_model().named_modules() if hasattr(module, "lora_A")]


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({"targets": "all-linear"}, 14),
        ({"targets": r".*\.1\.mlp\.(up|down)_proj"}, 2),
        ({"targets": "q_proj"}, 2),
        ({"targets": "all-linear", "exclude_modules": ["o_proj"]}, 12),
        ({"layers_to_transform": [0]}, 4),
    ],
)
def test_targets_select_layers(options, expected_count):
    assert len(list_adapted_names(add_adapter(make_model(), Lora(**options)))) == expected_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "("}, "--model.lora.targets '\\(' is not a regular expression"),
        ({"targets": "q_pro"}, "matches no layer's full name, such as 'model.layers.0.self_attn.q_proj'"),
        ({"targets": ["q_proj", "w1"]}, "no layer named 'w1'"),
        ({"modules_to_save": ["head"]}, "modules_to_save: the model has no module named 'head'"),
        ({"target_parameters": ["experts"]}, "target_parameters: the model has no parameter named"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights must be one of"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        add_adapter(make_model(), Lora(**options))


def test_peft_config_is_converted_or_refused():
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "q_proj"], use_rslora=True, task_type="CAUSAL_LM")
    assert resolve_lora(config) == Lora(4, 8, targets=["q_proj", "v_proj"], use_rslora=True)
    with pytest.raises(InputError, match=r"LoraConfig\(bias='all'\) is not supported"):
        resolve_lora(peft.LoraConfig(bias="all"))


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("qwen2", Lora(targets="all-linear", use_dora=True, use_rslora=True)),
        ("gpt2", Lora(use_dora=True, modules_to_save=["lm_head", "ln_f"])),
        ("mixtral", Lora(target_parameters=["gate_up_proj", "down_proj"])),
        ("mixtral", Lora(targets="all-linear")),
    ],
)
def test_variant_starts_at_base_and_matches_peft_and_merged_model(model_type, lora):
    base_model, pairs = make_model(model_type).bfloat16(), make_random_pairs()
    model = add_adapter(copy.deepcopy(base_model), lora).float().eval()
    assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)
    assert_close(compute_unpacked_logps(model, pairs), compute_unpacked_logps(base_model.float(), pairs))

    peft_model = copy.deepcopy(perturb_trainable_parameters(model))
    actual, expected = score_pairs(make_scorer(model), pairs), compute_unpacked_logps(peft_model, pairs)
    assert_close(actual, expected)
    assert_close(compute_flat_gradient(model, actual), compute_flat_gradient(peft_model, expected))
    merge_adapter(peft_model).save_pretrained("merged")
    assert_close(compute_unpacked_logps(load_export(Path("merged")), pairs), expected)


def test_dora_applies_dropout():
    scorer = make_scorer(
        perturb_trainable_parameters(add_adapter(make_model(), Lora(4, 8, 0.5, use_dora=True)))
    )
    expected = score_pairs(scorer, make_random_pairs())
    scorer.set_lora_dropout(True)
    assert not torch.allclose(score_pairs(scorer, make_random_pairs()), expected, atol=1e-2)

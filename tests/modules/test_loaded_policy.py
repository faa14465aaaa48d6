"""A loaded model and tokenizer as the policy."""

import shutil

import peft
import pytest
import torch
from support.models import flatten_trainable_parameters, load_export, make_model, make_tokenizer, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from rdpo_lightning import InputError, Lora, PreferenceModule, export_checkpoint

INPUT_IDS = torch.arange(8)[None]


def test_unchanged_model_uses_its_source(policy, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(policy), AutoTokenizer.from_pretrained(policy)
    tokenizer.pad_token, model.config.use_cache = tokenizer.eos_token, False
    assert PreferenceModule(model, tokenizer=tokenizer).loader.name == policy
    assert PreferenceModule(model).loader.name == policy
    assert not list(tmp_path.glob("cache/*/policy-*"))


def test_each_change_to_loaded_model_is_kept(policy):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(policy), AutoTokenizer.from_pretrained(policy)
    tokenizer.chat_template += "changed"
    assert PreferenceModule(model, tokenizer=tokenizer).tokenizer.chat_template.endswith("changed")
    longer = AutoModelForCausalLM.from_pretrained(policy, max_position_embeddings=9999)
    assert PreferenceModule(longer).loader.max_positions == 9999
    model.lm_head.weight.data.fill_(0.5)
    assert PreferenceModule(model).loader.load_causal_lm().lm_head.weight.eq(0.5).all()


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
def test_model_without_files_trains_like_its_directory(fit_module, tmp_path, lora):
    options, trainer_options = {"objective": "dpo", "lora": lora}, {"max_steps": 2}
    expected = fit_module(options | {"policy": save_model(tmp_path / "saved", seed=3)}, {}, trainer_options)
    model = make_model(seed=3)
    trained = fit_module(options | {"policy": model, "tokenizer": make_tokenizer()}, {}, trainer_options)
    assert torch.equal(flatten_trainable_parameters(trained), flatten_trainable_parameters(expected))
    assert torch.equal(model.lm_head.weight, make_model(seed=3).lm_head.weight)

    trained.trainer.save_checkpoint("run.ckpt")
    loaded = PreferenceModule.load_from_checkpoint("run.ckpt")
    export_checkpoint("run.ckpt", "converted", merge=bool(lora))
    shutil.rmtree(tmp_path / "cache")
    expected_logits = load_export(expected.export_dir)(INPUT_IDS).logits
    for result in (loaded.policy.model, load_export(trained.export_dir), load_export(tmp_path / "converted")):
        torch.testing.assert_close(result(INPUT_IDS).logits, expected_logits, atol=1e-4, rtol=1e-4)


def test_peft_model_is_trained_further(fit_module, policy):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(policy), config)
    trained = fit_module({"policy": model, "objective": "dpo"}, {}, {"max_steps": 1})
    update = flatten_trainable_parameters(trained) - flatten_trainable_parameters(model)
    assert update.abs().max() == pytest.approx(1e-3, rel=0.01)
    assert load_export(trained.export_dir).active_peft_config.base_model_name_or_path == policy

    model.get_input_embeddings().weight.data.zero_()
    with pytest.raises(InputError, match="the base model of this peft model differs"):
        PreferenceModule(model)


def test_invalid_policy_is_named(policy):
    partly_frozen = make_model()
    partly_frozen.lm_head.requires_grad_(False)
    for value, tokenizer, message in [
        (torch.nn.Linear(1, 1), None, "transformers or peft model, got Linear"),
        (make_model(), None, "needs `tokenizer`"),
        (policy, make_tokenizer(), "`tokenizer` needs a loaded model"),
        (partly_frozen, make_tokenizer(), "requires_grad=False"),
    ]:
        with pytest.raises(InputError, match=message):
            PreferenceModule(value, tokenizer=tokenizer)

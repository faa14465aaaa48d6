"""Loading a pretrained checkpoint keeps its values, and runs no code that the user did not ask for."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.families import save_family
from support.models import make_model, make_tokenizer, save_model
from support.scorers import score_pairs
from support.scoring import compute_unpacked_logps, make_random_pairs

from rdpo_lightning import InputError, Lora, PreferenceModule
from rdpo_lightning.models.builder import ModelSpec, build_scorer
from rdpo_lightning.models.loader import ModelLoader, hash_parameters
from rdpo_lightning.models.precision import PrecisionPolicy
from rdpo_lightning.models.probe import probe_model


def update_config(model_directory, **overrides):
    path = Path(model_directory) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "lfm2", "gemma2"])
def test_bf16_model_is_probed_like_fp32_model_and_keeps_dtype(model_type):
    config_overrides = {"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
    model = make_model(model_type, **config_overrides).bfloat16()
    model.save_pretrained("bf16")
    model.float().save_pretrained("fp32")
    bf16_model, fp32_model = ModelLoader("bf16").load_causal_lm(), ModelLoader("fp32").load_causal_lm()
    assert probe_model(bf16_model).packing_limit == probe_model(fp32_model).packing_limit
    assert hash_parameters(bf16_model) == hash_parameters(fp32_model)
    assert {parameter.dtype for parameter in bf16_model.parameters()} == {torch.bfloat16}
    assert {parameter.dtype for parameter in fp32_model.parameters()} == {torch.float32}
    pairs = make_random_pairs()
    assert torch.equal(
        compute_unpacked_logps(bf16_model.float(), pairs), compute_unpacked_logps(fp32_model, pairs)
    )


def test_bf16_config_does_not_round_fp32_parameters():
    update_config(save_model(Path("model")), dtype="bfloat16")
    assert hash_parameters(ModelLoader("model").load_causal_lm()) == hash_parameters(make_model())


@pytest.mark.parametrize("name", ["Qwen3-MoE", "GPT-OSS", "DeepSeek-V3"])
def test_frozen_experts_keep_stored_dtype_beside_fp32_tensor(name):
    path = Path(save_family(Path("model"), name, torch.bfloat16), "model.safetensors")
    norm_weight = torch.rand(32)
    save_file(load_file(path) | {"model.norm.weight": norm_weight}, path, {"format": "pt"})
    spec = ModelSpec(ModelLoader("model"), lora=Lora())
    scorer = build_scorer(spec, PrecisionPolicy(torch.bfloat16), 64)
    for model in (spec.load_initial_model(), scorer.language_model):
        assert {value.dtype for value in model.parameters() if value.ndim == 3} == {torch.bfloat16}
        assert torch.equal(model.model.norm.weight, norm_weight)
    with torch.autocast("cpu", torch.bfloat16):
        logps = score_pairs(scorer, make_random_pairs())
    logps.sum().backward()
    expected = compute_unpacked_logps(spec.load_initial_model().float(), make_random_pairs())
    torch.testing.assert_close(logps, expected, atol=0, rtol=0.03)


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma-3", "Mistral-3"])
def test_multimodal_model_gets_reward_head(name):
    spec = ModelSpec(ModelLoader(save_family(Path("model"), name)), "reward")
    scorer = build_scorer(spec, PrecisionPolicy(), 64)
    score_pairs(scorer, make_random_pairs()).sum().backward()
    assert all(value.grad is not None for value in scorer.parameters() if value.requires_grad)


def test_tokenizer_larger_than_embedding_error_has_both_sizes():
    save_model(Path("model"), vocab_size=300)
    with pytest.raises(
        InputError, match=f"has {len(make_tokenizer())} tokens, but its embedding has 300 rows"
    ):
        PreferenceModule("model")


def test_image_placeholder_may_lie_beyond_embedding():
    save_model(Path("model"), vocab_size=len(make_tokenizer()))
    make_tokenizer(extra_special_tokens={"image_token": "<image>"}).save_pretrained("model")
    assert len(ModelLoader("model").load_tokenizer()) == len(make_tokenizer()) + 1


def test_config_cannot_request_hub_kernels():
    save_family(Path("model"), "Qwen3-MoE")
    update_config("model", attn_implementation="owner/kernel", experts_implementation="sonicmoe")
    loader = ModelLoader("model")
    for model in (loader.load_causal_lm(), loader.load_reward_model(), loader.load_encoder(1)):
        assert model.config._attn_implementation == "sdpa"
        assert model.config._experts_implementation != "sonicmoe"


def test_hub_kernels_are_not_loaded(policy, monkeypatch):
    kernelized = []
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda model, **_: kernelized.append(model))
    ModelLoader(policy).load_causal_lm()
    ModelLoader(policy).load_encoder(1)
    assert not kernelized
    transformers.AutoModel.from_pretrained(policy, use_kernels=True)
    assert kernelized


def test_custom_code_requires_trust_remote_code(fit_module, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    save_model(Path("custom"))
    Path("custom/modeling_custom.py").write_text(
        "import pathlib, transformers\n"
        "pathlib.Path('imported').touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "modeling_custom.Config", "AutoModelForCausalLM": "modeling_custom.Model"}
    update_config("custom", model_type="custom", auto_map=auto_map)
    with pytest.raises(InputError, match="--model.trust_remote_code"):
        PreferenceModule("custom")
    assert not Path("imported").exists()
    module = fit_module({"policy": "custom", "trust_remote_code": True})
    assert type(module.policy.model).__name__ == "Model"

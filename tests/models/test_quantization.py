"""QLoRA equals peft on transformers' 4-bit model, and its export is the model that was evaluated."""

import math
import re
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.models import flatten_trainable_parameters, load_export, make_model, make_tokenizer, save_model
from support.scorers import compute_flat_gradient, score_pairs
from support.scoring import compute_unpacked_logps, make_random_pairs
from support.training import make_trainer

from rdpo_lightning import (
    GradientVariance,
    InputError,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
    export_checkpoint,
    export_merged_adapter,
)
from rdpo_lightning.models import quantization
from rdpo_lightning.models.builder import ModelSpec, build_scorer
from rdpo_lightning.models.loader import ModelLoader
from rdpo_lightning.models.precision import PrecisionPolicy
from rdpo_lightning.models.quantization import NF4_CONFIG, QuantizedLinear, import_bitsandbytes

QLORA = {"lora": Lora(targets="all-linear"), "quantization": "nf4", "objective": "dpo", "learning_rate": 1e-2}
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def disable_cpu_repacking(monkeypatch):
    """With bf16 instructions, `Linear4bit` would switch to an inference kernel in bf16."""
    assert import_bitsandbytes()
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def load_with_bitsandbytes(name, **options):
    config = transformers.BitsAndBytesConfig(**options)
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, device_map="cpu"
    )


def count_quantized_layers(model):
    return sum(isinstance(module, QuantizedLinear) for module in model.modules())


@pytest.mark.parametrize(("model_type", "use_dora"), [("qwen2", False), ("gpt2", False), ("llama", True)])
def test_qlora_matches_peft_on_bitsandbytes(model_type, use_dora):
    name, pairs = save_model(Path("base"), model_type), make_random_pairs()
    spec = ModelSpec(
        ModelLoader(name, quantization="nf4"), lora=Lora(targets="all-linear", use_dora=use_dora)
    )
    scorer = build_scorer(spec, PrecisionPolicy(), 64)
    assert scorer.options.is_packed
    for parameter in filter(lambda parameter: parameter.requires_grad, scorer.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    scorer.model.save_pretrained("adapter")
    model = peft.PeftModel.from_pretrained(
        load_with_bitsandbytes(name, **NF4_CONFIG), "adapter", is_trainable=True
    )
    actual, expected = score_pairs(scorer, pairs), compute_unpacked_logps(model.eval(), pairs)
    assert_close(actual, expected)
    assert_close(compute_flat_gradient(scorer, actual), compute_flat_gradient(model, expected))


def test_export_is_evaluated_model(fit_module, policy, data_path):
    holdout, pairs = {"val_fraction": 0.3}, make_random_pairs()
    unquantized = fit_module(QLORA | {"quantization": None}, holdout, {"max_steps": 1})
    module = fit_module(QLORA, holdout, {"enable_checkpointing": True, "max_steps": 2})
    logps = [run.reference_scores["train"].logps for run in (unquantized, module)]
    assert not torch.allclose(*logps, atol=0.1)  # The two share no cache entry.
    expected = score_pairs(module.policy, pairs)

    code = (module.export_dir / "README.md").read_text().partition("Load it with:")[2]
    code = code.replace("this directory", str(module.export_dir)).replace(
        "the base model's directory", policy
    )
    exec(re.sub("(?m)^ +", "", code), namespace := {})
    assert_close(compute_unpacked_logps(namespace["model"].cpu(), pairs), expected)
    export_merged_adapter(module.export_dir, "merged")
    export_checkpoint(".", "merged_checkpoint", merge=True)
    for directory in ("merged", "merged_checkpoint"):
        assert_close(compute_unpacked_logps(load_export(Path(directory)), pairs), expected)

    def compute_test_loss(test_module):
        (metrics,) = make_trainer(".").test(test_module, PreferenceDataModule(data_path), verbose=False)
        return next(value for name, value in metrics.items() if name.endswith("/loss"))

    expected_loss = pytest.approx(compute_test_loss(module), abs=1e-4)
    for name in (module.export_dir, "merged"):
        assert compute_test_loss(PreferenceModule(name, "dpo")) == expected_loss
    assert compute_test_loss(PreferenceModule(module.export_dir, "dpo", quantization="none")) != expected_loss

    stacked = fit_module(
        QLORA | {"policy": module.export_dir, "quantization": None}, holdout, {"max_steps": 1}
    )
    assert count_quantized_layers(stacked) == 14
    with stacked.provide_reference() as reference:
        assert_close(score_pairs(reference, pairs), expected)
    actual = compute_unpacked_logps(load_export(stacked.export_dir), pairs)
    assert_close(actual, score_pairs(stacked.policy, pairs))


def test_resumed_robust_run_in_bf16_equals_uninterrupted(fit_module):
    def fit(step_count, ckpt_path=None, **overrides):
        options = {"objective": "rdpo", "uncertainty": GradientVariance(), "warmup_fraction": 0} | overrides
        trainer = {"max_steps": step_count, "precision": "bf16-mixed"}
        return fit_module(QLORA | options, trainer=trainer, ckpt_path=ckpt_path)

    first = fit(1)
    assert first.trainer.callback_metrics["train/loss"].item() == pytest.approx(math.log(2), abs=0.02)
    first.trainer.save_checkpoint("step.ckpt")
    assert all("lora_" in name for name in torch.load("step.ckpt")["state_dict"])
    assert torch.equal(*map(flatten_trainable_parameters, (fit(3, "step.ckpt"), fit(3))))
    with pytest.raises(InputError, match="quantization is nf4 in the checkpoint and None in this run"):
        fit(3, "step.ckpt", quantization=None)


def test_reward_model_export_has_trained_rewards(policy, data_path):
    module = RewardModule(policy, Lora(targets="all-linear"), learning_rate=1e-2, quantization="nf4")
    make_trainer(".", max_steps=2).fit(module, PreferenceDataModule(data_path, val_fraction=0))
    exported = build_scorer(ModelSpec(ModelLoader(module.export_dir), "reward"), PrecisionPolicy(), 64)
    assert (count_quantized_layers(module), count_quantized_layers(exported)) == (14, 0)
    assert_close(*(score_pairs(scorer, make_random_pairs()) for scorer in (exported, module.policy)))


@pytest.mark.parametrize(
    "options",
    [NF4_CONFIG | {"bnb_4bit_use_double_quant": True}, {"load_in_4bit": True}, {"load_in_8bit": True}],
)
def test_quantized_checkpoint_trains_and_merges(fit_module, options):
    make_model().bfloat16().save_pretrained("base")
    model, pairs = load_with_bitsandbytes("base", **options), make_random_pairs()
    model.save_pretrained("quantized")
    make_tokenizer().save_pretrained("quantized")
    module = fit_module(QLORA | {"policy": "quantized", "quantization": None}, trainer={"max_steps": 1})
    assert count_quantized_layers(module) == (14 if "load_in_4bit" in options else 0)
    with module.provide_reference() as reference:
        expected = compute_unpacked_logps(model.dequantize(torch.bfloat16).float(), pairs)
        assert_close(score_pairs(reference, pairs), expected)
    export_merged_adapter(module.export_dir, "merged", dtype="float32")
    assert_close(
        compute_unpacked_logps(load_export(Path("merged")), pairs), score_pairs(module.policy, pairs)
    )


def save_encoded_model(model, quantization_config, encode):
    """Save `model` with each tensor replaced by `encode(key, tensor)`, and return it as loaded."""
    model.config.quantization_config = quantization_config
    model.config.save_pretrained("quantized")
    tensors = {key: value for item in model.state_dict().items() for key, value in encode(*item).items()}
    save_file(tensors, "quantized/model.safetensors", {"format": "pt"})
    return build_scorer(ModelSpec(ModelLoader("quantized")), PrecisionPolicy(), 64).model


def test_fp8_checkpoint_is_dequantized():
    def encode(key, tensor):
        if not key.endswith("_proj.weight"):
            return {key: tensor}
        scales = torch.full([size // 16 for size in tensor.shape], 0.5)
        return {key: tensor.to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}

    original = make_model().bfloat16()
    model = save_encoded_model(original, {"quant_method": "fp8", "weight_block_size": [16, 16]}, encode)
    name = "model.layers.0.mlp.up_proj.weight"
    expected = original.get_parameter(name).to(torch.float8_e4m3fn).float() / 2
    assert torch.equal(model.get_parameter(name), expected)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not hasattr(model.config, "quantization_config")


def test_mxfp4_checkpoint_is_dequantized():
    def encode(key, tensor):
        if tensor.ndim < 3:
            return {key: tensor}
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        return {  # Code 2 is 1.0, and a scale is an exponent with a bias of 127.
            f"{key}_blocks": torch.full((*shape, 16), 0x22, dtype=torch.uint8),
            f"{key}_scales": torch.full(shape, 127 - 3, dtype=torch.uint8),
        }

    original = make_model("gpt_oss", intermediate_size=32, num_local_experts=4, head_dim=8).bfloat16()
    model = save_encoded_model(original, {"quant_method": "mxfp4"}, encode)
    assert model.model.layers[0].mlp.experts.down_proj.eq(2**-3).all()
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not hasattr(model.config, "quantization_config")


def test_unsupported_use_is_named(fit_module, policy, monkeypatch):
    with pytest.raises(InputError, match="cannot be trained in full; pass --model.lora"):
        fit_module({"quantization": "nf4"})
    with pytest.raises(InputError, match="modules_to_save: 'mlp' is quantized"):
        fit_module(QLORA | {"lora": Lora(modules_to_save=["mlp"])})
    with pytest.raises(InputError, match="FSDP cannot shard the 4-bit layers"):
        build_scorer(
            ModelSpec(ModelLoader(policy, quantization="nf4")), PrecisionPolicy(is_deferred=True), 64
        )
    with pytest.raises(InputError, match="--model.quantization must be one of nf4, none, got 'int8'"):
        ModelLoader(policy, quantization="int8")
    make_model(quantization_config={"quant_method": "gptq", "bits": 4}).config.save_pretrained("gptq")
    with pytest.raises(InputError, match="is quantized with gptq"):
        ModelLoader("gptq")
    monkeypatch.setattr(quantization, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'rdpo-lightning\[quantization\]'"):
        ModelLoader(policy, quantization="nf4")


def test_bitsandbytes_cannot_import_hub_kernels(monkeypatch, tmp_path):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    kernels = None\n"
    )
    (tmp_path / "kernels.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    assert import_bitsandbytes.__wrapped__()
    assert sys.modules["bitsandbytes"].kernels is None
    assert sys.modules.get("kernels", "not imported") is not None

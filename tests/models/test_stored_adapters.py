"""A stored adapter keeps its effect in half precision, and may add tokens or hold whole modules."""

from pathlib import Path

import peft
import pytest
import torch
from support.models import VOCAB_SIZE, load_export, make_model, make_tokenizer
from support.scorers import compute_flat_gradient, score_pairs
from support.scoring import compute_unpacked_logps, make_random_pairs

from rdpo_lightning import Lora, export_merged_adapter
from rdpo_lightning.models.builder import ModelSpec, build_scorer
from rdpo_lightning.models.loader import ModelLoader, hash_parameters
from rdpo_lightning.models.precision import PrecisionPolicy, find_split_projections


def save_base_model(dtype=torch.bfloat16, **config):
    make_model(**config).to(dtype).save_pretrained("base")
    make_tokenizer().save_pretrained("base")
    return load_export(Path("base").resolve())


def save_adapter(model, scale, **options):
    adapted_model = peft.get_peft_model(model.float(), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted_model.parameters()):
        parameter.data += scale * torch.randn_like(parameter)
    adapted_model.save_pretrained("adapter")
    return adapted_model.eval()


@pytest.mark.parametrize("name", ["adapter", "merged"])
@pytest.mark.parametrize(
    "options",
    [{"lora": Lora()}, {"is_frozen": True, "merges_stored_adapter": True}, {"merges_stored_adapter": True}],
    ids=["new adapter", "reference", "full"],
)
def test_small_update_survives_bf16(name, options):
    model = save_adapter(save_base_model(), 1e-4, target_modules=["q_proj"])
    export_merged_adapter("adapter", "merged", dtype="float32")
    scorer = build_scorer(ModelSpec(ModelLoader(name), **options), PrecisionPolicy(torch.bfloat16), 64)
    assert len(scorer.fp32_overrides.split_projections) == 2

    layer, inputs = model.get_base_model().model.layers[0].self_attn.q_proj, torch.randn(2**16, 32).bfloat16()
    with torch.no_grad():
        base_outputs = layer.base_layer(inputs.float())
        update = layer(inputs.float()) - base_outputs
        with torch.autocast("cpu", torch.bfloat16):
            outputs = scorer.language_model.model.layers[0].self_attn.q_proj(inputs)
    # Rounding the outputs adds noise, which the regression on the update averages out.
    retained_fraction = ((outputs - base_outputs) * update).sum() / update.square().sum()
    assert retained_fraction.item() == pytest.approx(1, abs=0.05)


def test_split_projections_have_gradients_of_fp32_model():
    save_adapter(save_base_model(attention_bias=True), 1e-4, target_modules="all-linear")
    spec, pairs = ModelSpec(ModelLoader("adapter"), merges_stored_adapter=True), make_random_pairs()
    scorer = build_scorer(spec, PrecisionPolicy(), 64).requires_grad_(True)
    expected = compute_flat_gradient(scorer, score_pairs(scorer, pairs))
    with torch.autocast("cpu", torch.bfloat16):
        logps = score_pairs(scorer, pairs)
    assert (compute_flat_gradient(scorer, logps) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_model_without_small_update_has_no_split_projections(dtype):
    assert not find_split_projections(make_model().to(dtype).float())


@pytest.mark.parametrize(
    ("is_tied", "options"),
    [
        (False, {}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        (True, {"trainable_token_indices": [VOCAB_SIZE]}),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word")
def test_adapter_with_added_tokens_loads_trains_and_merges(fit_module, is_tied, options):
    model, tokenizer = save_base_model(tie_word_embeddings=is_tied), make_tokenizer()
    tokenizer.add_tokens([f"<extra{index}>" for index in range(VOCAB_SIZE + 2 - len(tokenizer))])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model, pairs = save_adapter(model, 0.05, target_modules=["q_proj"], **options), make_random_pairs()
    tokenizer.save_pretrained("adapter")
    loader = ModelLoader("adapter")
    scorer = build_scorer(ModelSpec(loader), PrecisionPolicy(), 64)
    assert scorer.parameter_hash == hash_parameters(loader.load_causal_lm())
    expected = compute_unpacked_logps(model, pairs)
    torch.testing.assert_close(score_pairs(scorer, pairs), expected, atol=1e-4, rtol=1e-5)

    module = fit_module({"policy": "adapter", "objective": "dpo"}, trainer={"max_steps": 1})
    export_merged_adapter(module.export_dir, "merged", dtype="float32")
    actual = compute_unpacked_logps(load_export(Path("merged")), pairs)
    torch.testing.assert_close(actual, score_pairs(module.policy, pairs), atol=1e-4, rtol=1e-5)

"""A sharded scorer computes what it does on one device, and gathers its matrices in half precision."""

import pytest
import torch
from safetensors.torch import save_file
from support.models import PACKABLE_CONFIGS, make_model
from support.process_groups import join_process_group
from support.scorers import score_pairs
from support.scoring import make_random_pairs

from rdpo_lightning import Lora
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.distributed.parameters import get_local_shard, get_trainable_parameters, is_sharded_tensor
from rdpo_lightning.errors import InputError
from rdpo_lightning.models import file_backed, probe, shared_loading
from rdpo_lightning.models.adapters import add_adapter, merge_adapter
from rdpo_lightning.models.architecture import find_transformer_blocks
from rdpo_lightning.models.builder import ModelSpec, build_scorer
from rdpo_lightning.models.forward_paths import track_embedding_gradients
from rdpo_lightning.models.loader import ModelLoader
from rdpo_lightning.models.precision import PrecisionPolicy
from rdpo_lightning.models.sharding import shard_scorer

CPU = torch.device("cpu")
BF16_CONTEXT = DeviceContext(CPU, torch.bfloat16)
MAX_LENGTH = 64


def make_spec(model_type, **options):
    make_model(model_type, **PACKABLE_CONFIGS[model_type]).bfloat16().save_pretrained("model")
    return ModelSpec(ModelLoader("model"), **options)


def build_seeded_scorer(spec, precision):
    torch.manual_seed(0)
    scorer = build_scorer(spec, precision, MAX_LENGTH)
    for parameter in get_trainable_parameters(scorer).values():
        # These values are not representable in half precision, and an adapter has an effect.
        parameter.data = parameter.data.float() + 0.01 * torch.randn(parameter.shape)
    return scorer


def build_sharded_scorer(spec, device_context):
    scorer = build_seeded_scorer(spec, PrecisionPolicy(is_deferred=True))
    shard_scorer(scorer, device_context)
    return scorer


def compute_values_and_gradient(scorer, device_context):
    with device_context.autocast():
        values = score_pairs(scorer, make_random_pairs())
    values.sum().backward()
    parameters = get_trainable_parameters(scorer).values()
    return values, torch.cat([get_local_shard(parameter.grad).flatten() for parameter in parameters])


@pytest.mark.parametrize(
    ("model_type", "options", "dtype"),
    [
        ("llama", {"lora": Lora()}, torch.float32),
        ("llama", {"lora": Lora(targets=["embed_tokens", "lm_head"])}, torch.float16),
        ("llama", {"task": "reward"}, torch.bfloat16),
        ("gemma2", {}, torch.bfloat16),
        ("gemma2", {"lora": Lora()}, torch.bfloat16),
        ("mixtral", {"lora": Lora()}, torch.bfloat16),
        ("gpt_neox", {}, torch.bfloat16),
        ("gpt_neox", {"lora": Lora()}, torch.bfloat16),
    ],
)
def test_sharded_scorer_equals_unsharded_scorer(monkeypatch, model_type, options, dtype):
    if model_type == "gpt_neox":  # Every fp32 override applies.
        monkeypatch.setattr(probe, "MAX_LOGIT_OFFSET", 0)
        monkeypatch.setattr(probe, "MAX_ATTENTION_SCORE", 0)
    spec, device_context = make_spec(model_type, **options), DeviceContext(CPU, dtype)
    expected = compute_values_and_gradient(build_seeded_scorer(spec, PrecisionPolicy(dtype)), device_context)
    with join_process_group():
        actual = compute_values_and_gradient(build_sharded_scorer(spec, device_context), device_context)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [None, Lora()])
def test_matrices_are_gathered_in_half_precision(lora):
    with join_process_group(world_size=2):
        scorer = build_sharded_scorer(make_spec("mixtral", lora=lora), BF16_CONTEXT)
        for name, parameter in scorer.named_parameters():
            is_fp32 = parameter.requires_grad or "norm" in name or "mlp.gate" in name
            assert parameter.dtype == (torch.float32 if is_fp32 else torch.bfloat16), name
            assert get_local_shard(parameter).numel() == parameter.numel() / 2
        block = find_transformer_blocks(scorer.model)[0]
        scorer.unshard()
        block.unshard()
    assert {name for name, parameter in block.named_parameters() if parameter.dtype != torch.bfloat16} == {
        "input_layernorm.weight",
        "post_attention_layernorm.weight",
        "mlp.gate.weight",
    }


def test_pass_without_parameter_gradients_frees_each_block():
    """κ̂'s probes need only the gradients of the activations."""
    spec = make_spec("llama")
    unsharded_scorer = build_seeded_scorer(spec, PrecisionPolicy(torch.bfloat16))
    with join_process_group():
        scorer = build_sharded_scorer(spec, BF16_CONTEXT).requires_grad_(False)
        blocks, are_sharded = find_transformer_blocks(scorer.model), []
        with track_embedding_gradients(scorer.language_model) as leaves, BF16_CONTEXT.autocast():
            values = score_pairs(scorer, make_random_pairs())
        leaves[0].register_hook(lambda _: are_sharded.extend(map(is_sharded_tensor, blocks.parameters())))
        values.sum().backward()
        assert are_sharded and all(are_sharded)
        actual = compute_values_and_gradient(scorer.requires_grad_(True), BF16_CONTEXT)
    expected = compute_values_and_gradient(unsharded_scorer, BF16_CONTEXT)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_sharded_scorer_rejects_other_dtype():
    with join_process_group():
        scorer = build_sharded_scorer(make_spec("llama"), BF16_CONTEXT)
        shard_scorer(scorer, BF16_CONTEXT)
        with pytest.raises(InputError, match="sharded for torch.bfloat16, but this run needs torch.float32"):
            shard_scorer(scorer, DeviceContext(CPU))


def test_frozen_experts_are_stored_in_half_precision_on_one_device():
    scorer = build_scorer(make_spec("mixtral", lora=Lora()), PrecisionPolicy(torch.bfloat16), MAX_LENGTH)
    assert {parameter.dtype for parameter in scorer.parameters() if parameter.ndim == 3} == {torch.bfloat16}


def test_converted_and_merged_parameters_are_mapped_from_one_file(monkeypatch, tmp_path):
    def list_private_names(model):
        return [name for name, value in model.named_parameters() if value.untyped_storage().resizable()]

    def save_and_count(tensors, path):
        saved_paths.append(path)
        save_file(tensors, path)

    def load_merged_model():
        torch.manual_seed(0)
        model = add_adapter(spec.load_initial_model(), Lora(r=2, targets=["q_proj"]))
        for parameter in get_trainable_parameters(model).values():
            torch.nn.init.normal_(parameter)
        return merge_adapter(model)

    saved_paths = []
    monkeypatch.setattr(file_backed, "MIN_FILE_BYTES", 1024)
    monkeypatch.setattr(shared_loading, "save_file", save_and_count)
    monkeypatch.setattr(shared_loading, "all_gather_list", lambda items: items)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spec = make_spec("mixtral")
    expected = load_merged_model()
    assert len(list_private_names(expected)) == 6  # Each block has two expert tensors and one merged layer.
    with join_process_group(world_size=2), shared_loading.share_loaded_parameters():
        models = [load_merged_model() for _ in range(2)]  # One for each rank.
    assert len(saved_paths) == 6 and not list(tmp_path.glob("rdpo-*"))
    for model in models:
        assert not list_private_names(model)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)

"""Writing a model one shard at a time gives the tensors that `save_pretrained` writes."""

import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.models import make_model

from rdpo_lightning.checkpoint import model_files
from rdpo_lightning.checkpoint.model_files import write_model_files


@pytest.mark.parametrize("model_type", ["mixtral", "gpt2", "gpt_neox"])
def test_shards_equal_save_pretrained(monkeypatch, model_type):
    monkeypatch.setattr(model_files, "SHARD_BYTES", 1)
    model = make_model(model_type)
    write_model_files(Path("actual"), model, model.get_parameter, torch.bfloat16)
    model.bfloat16().save_pretrained("expected")
    shards = [load_file(path) for path in Path("actual").glob("*.safetensors")]
    assert len(shards) == 3
    actual = {key: tensor for shard in shards for key, tensor in shard.items()}
    torch.testing.assert_close(actual, load_file("expected/model.safetensors"), atol=0, rtol=0)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("actual")
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_written_shards_are_released(monkeypatch):
    monkeypatch.setattr(model_files, "SHARD_BYTES", 1)
    model, storages, live_counts = make_model(num_hidden_layers=4), weakref.WeakSet(), []

    def read_tensor(name):
        values = model.get_parameter(name).detach().clone()
        storages.add(values.untyped_storage())
        live_counts.append(len(storages))
        return values

    write_model_files(Path("out"), model, read_tensor, torch.float32)
    assert max(live_counts) == len(list(model.model.layers[0].parameters()))


def test_parameter_that_transformers_keeps_in_fp32_is_not_rounded():
    model = make_model()
    model._keep_in_fp32_modules_strict = ["input_layernorm"]
    write_model_files(Path("out"), model, model.get_parameter, torch.bfloat16)
    for name, tensor in load_file("out/model.safetensors").items():
        assert tensor.dtype == (torch.float32 if "input_layernorm" in name else torch.bfloat16)

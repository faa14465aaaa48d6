"""The default token budget fits the device's memory."""

import numpy as np
import pytest
import torch
import transformers
from support.fake_tensors import replace_with_fake_parameters, select_varlen_kernel
from support.models import make_model
from support.scorers import make_scorer

from rdpo_lightning import Lora
from rdpo_lightning.data.packing import Completion, pack_completions
from rdpo_lightning.models.adapters import add_adapter
from rdpo_lightning.models.precision import PrecisionPolicy
from rdpo_lightning.models.token_budget import estimate_available_bytes, estimate_token_bytes, plan_memory
from rdpo_lightning.modules import memory


def measure_saved_bytes(scorer, sequence_length):
    """Return the row's length, and the size of the tensors that its forward pass saves."""
    token_ids = np.arange(3, 3 + sequence_length, dtype=np.int32)
    batch = pack_completions([[Completion.from_marked_ids(token_ids, token_ids + shift) for shift in (0, 1)]])
    storages = set()

    def record_storage(tensor):
        storages.add(tensor.untyped_storage())
        return tensor

    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(record_storage, id):
        scorer(batch)
    return np.array([len(batch.input_ids), sum(storage.nbytes() for storage in storages)])


@pytest.mark.parametrize(
    ("model_type", "has_adapter"), [("llama", True), ("gpt_neox", False), ("gemma3_text", True)]
)
def test_estimate_bounds_saved_activations(monkeypatch, model_type, has_adapter):
    model = make_model(model_type, hidden_size=256, intermediate_size=896, head_dim=64, num_hidden_layers=4)
    scorer = make_scorer(add_adapter(model, Lora()) if has_adapter else model, prunes_last_block=False)
    scorer.apply_precision(PrecisionPolicy(torch.bfloat16))
    replace_with_fake_parameters(scorer)
    select_varlen_kernel(monkeypatch)
    token_count, saved_bytes = measure_saved_bytes(scorer, 60) - measure_saved_bytes(scorer, 20)
    estimate = estimate_token_bytes(scorer.language_model, 2, uses_checkpointing=False)
    assert 1 < estimate / (saved_bytes / token_count) < 3


def test_pythia_with_kappa_fits_80_gb_by_checkpointing():
    config = transformers.GPTNeoXConfig(
        vocab_size=50304,
        hidden_size=2560,
        intermediate_size=10240,
        num_hidden_layers=32,
        num_attention_heads=32,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    def plan(copy_count, uses_checkpointing=None):
        available_bytes = estimate_available_bytes(model, 80 * 2**30, 2, 4 * copy_count, shard_count=1)
        return plan_memory(model, available_bytes, 2, 768, uses_checkpointing)

    dpo, rdpo = plan(copy_count=2), plan(copy_count=4)
    assert not dpo.uses_checkpointing and dpo.token_budget >= 4096
    assert rdpo.uses_checkpointing and rdpo.token_budget >= 4096
    assert 768 <= plan(copy_count=4, uses_checkpointing=False).token_budget < 2048


def test_run_follows_device_memory_without_changing_gradient(record_steps, monkeypatch):
    model, data = {"objective": "dpo"}, {"batch_size": 23}
    expected = record_steps(model, data)
    monkeypatch.setattr(memory, "get_device_bytes", lambda _: 4_000_000)
    actual = record_steps(model, data)
    assert actual.module.data.sampler.budget.batch_tokens == 256
    assert actual.module.policy.options.uses_checkpointing
    assert actual.module.trainer.accumulate_grad_batches > expected.module.trainer.accumulate_grad_batches
    torch.testing.assert_close(actual.gradients, expected.gradients, atol=1e-5, rtol=1e-4)

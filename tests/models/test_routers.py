"""The routers' load-balancing loss equals transformers' for the same sequences, however they are run."""

import pytest
import torch
from support.families import make_family, save_family
from support.models import make_model
from support.rows import make_rows, write_rows
from support.scorers import make_scorer
from support.scoring import make_random_pairs
from support.trl_step import run_trl_step
from torch.nn.utils.rnn import pad_sequence

from rdpo_lightning import InputError
from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models.routers import resolve_router_loss_coefficient, score_with_router_loss


def compute_aux_loss(model, pairs):
    sequences = [torch.tensor([*item.prompt_ids, *item.input_ids]).long() for pair in pairs for item in pair]
    input_ids = pad_sequence(sequences, batch_first=True, padding_value=-1)
    return model(input_ids.clamp(min=0), attention_mask=input_ids >= 0, output_router_logits=True).aux_loss


def compute_gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen3-MoE", {}),
        ("Qwen3-MoE", {"is_packed": False, "uses_checkpointing": True}),
        ("GPT-OSS", {"uses_checkpointing": True}),
    ],
)
def test_router_loss_and_gradients_match_transformers(name, options):
    model, reference, pairs = make_family(name), make_family(name), make_random_pairs()
    scorer, batch = make_scorer(model, **options), pack_completions(pairs)
    output, loss = score_with_router_loss(scorer, batch, model.config)
    expected = compute_aux_loss(reference, pairs)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(compute_gradients(model, loss), compute_gradients(reference, expected))
    torch.testing.assert_close(output.values, scorer(batch).values)
    assert all(getattr(module, "last_logits", None) is None for module in model.modules())


def test_training_step_matches_trl(record_steps, tmp_path):
    policy, rows = save_family(tmp_path / "experts", "Qwen3-MoE"), make_rows(6)
    options = {"policy": policy, "objective": "dpo", "beta": 0.1}
    data = {"path": write_rows(tmp_path / "rows.jsonl", rows), "batch_size": 6}
    gradients = record_steps(options | {"router_aux_loss_coef": 0.5}, data).gradients[0]
    expected = run_trl_step(policy, policy, rows, beta=0.1, router_aux_loss_coef=0.5)
    torch.testing.assert_close(gradients, expected.gradients, atol=1e-5, rtol=1e-4)
    plain_gradients = record_steps(options | {"router_aux_loss_coef": 0}, data).gradients[0]
    name = "model.layers.1.mlp.gate.weight"
    assert (gradients[name] - plain_gradients[name]).abs().max() > 1e-3


def test_coefficient_defaults_to_that_of_config():
    config, dense_config = make_family("Qwen3-MoE", router_aux_loss_coef=0.02).config, make_model().config
    assert resolve_router_loss_coefficient(None, config) == 0.02
    assert resolve_router_loss_coefficient(0.0, config) == 0
    assert resolve_router_loss_coefficient(None, dense_config) == 0
    with pytest.raises(InputError, match="router_aux_loss_coef 0.1 needs a mixture of experts"):
        resolve_router_loss_coefficient(0.1, dense_config)

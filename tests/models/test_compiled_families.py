"""Blocks with attention sinks and routers compile as one graph, and give eager results."""

from functools import partial

import pytest
import torch
from support.families import make_family
from support.scorers import compute_flat_gradient, make_scorer
from support.scoring import make_random_pairs

from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models.compilation import compile_function
from rdpo_lightning.models.routers import score_with_router_loss


@pytest.fixture
def forbid_graph_breaks(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    yield
    compile_function.cache_clear()
    torch.compiler.reset()


def test_sinks_and_router_loss_compile(forbid_graph_breaks):
    model = make_family("GPT-OSS", num_hidden_layers=2, layer_types=["sliding_attention"] * 2)
    model.set_experts_implementation("batched_mm")  # The compiler has `grouped_mm` in bf16 only.
    scorer, batch = make_scorer(model, uses_checkpointing=True), pack_completions(make_random_pairs())
    results = []
    for is_compiled in (True, False):
        scorer.configure(is_compiled=is_compiled)
        output, loss = score_with_router_loss(scorer, batch, model.config)
        results.append((output.values, loss, compute_flat_gradient(scorer, output.values * loss)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)

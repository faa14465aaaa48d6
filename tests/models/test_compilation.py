"""Each block is one graph, attention included, and so is the head. No length compiles again."""

from collections import Counter

import pytest
import torch
from support.fake_tensors import replace_with_fake_parameters, select_varlen_kernel
from support.models import PACKABLE_CONFIGS, make_model
from support.scorers import compute_flat_gradient, make_scorer
from support.scoring import make_random_pairs
from torch._dynamo.backends.debugging import aot_eager

from rdpo_lightning import Lora
from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models import probe
from rdpo_lightning.models.adapters import add_adapter


def make_batches():
    """Return rows that differ in their length, their number of sequences and their longest sequence."""
    pairs = make_random_pairs()
    return [
        pack_completions(examples) for examples in (pairs, pairs[:2], pairs[1:], make_random_pairs(1)[:1])
    ]


def count_graphs_by_kernel(graphs):
    kernels = ("varlen_attn", "blocked_attention", "logsumexp")
    return Counter(kernel for graph in graphs for kernel in kernels if kernel in graph.code)


@pytest.mark.parametrize(
    ("model_type", "has_adapter", "is_pruned"),
    [
        ("llama", True, False),
        ("qwen2", False, True),
        ("gpt_neox", False, False),
        ("gemma3_text", False, False),
    ],
)
def test_cuda_path_compiles_once_for_all_lengths(
    monkeypatch, record_graphs, model_type, has_adapter, is_pruned
):
    graphs, model = record_graphs(), make_model(model_type, num_hidden_layers=3, head_dim=8)
    scorer = make_scorer(add_adapter(model, Lora()) if has_adapter else model, is_compiled=True)
    scorer.configure(prunes_last_block=is_pruned)
    replace_with_fake_parameters(scorer)
    select_varlen_kernel(monkeypatch)
    for batch in make_batches():
        with torch.autocast("cpu", torch.bfloat16):
            scorer(batch)
    block_graph_count = 2 if is_pruned else 1  # A pruned last block has a graph of its own.
    assert count_graphs_by_kernel(graphs) == {"varlen_attn": block_graph_count, "logsumexp": 1}
    assert len(graphs) == block_graph_count + 1


@pytest.mark.parametrize(("model_type", "block_graph_count"), [("gemma2", 2), ("gpt_neox", 1)])
def test_blocked_path_compiles_once_and_matches_eager(
    monkeypatch, record_graphs, model_type, block_graph_count
):
    """Gemma-2 has a soft cap and two kinds of block. GPT-NeoX is given the fp32 overrides."""
    monkeypatch.setattr(probe, "MAX_ATTENTION_SCORE", 0 if model_type == "gpt_neox" else 1e9)
    graphs = record_graphs(aot_eager)
    model = make_model(model_type, num_hidden_layers=3, **PACKABLE_CONFIGS[model_type])
    scorer = make_scorer(
        model, fp32_overrides=probe.probe_model(model).fp32_overrides, prunes_last_block=False
    )
    for batch in make_batches():
        results = []
        for is_compiled in (True, False):
            scorer.configure(is_compiled=is_compiled)
            logps = scorer(batch).values
            results.append((logps, compute_flat_gradient(scorer, logps)))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)
    assert count_graphs_by_kernel(graphs) == {"blocked_attention": block_graph_count, "logsumexp": 1}
    assert len(graphs) == block_graph_count + 1

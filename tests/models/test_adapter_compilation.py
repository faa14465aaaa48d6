"""A block is one graph with 4-bit layers, DoRA, split projections and adapted experts too."""

import pytest
import torch
from support.models import make_model
from support.scorers import compute_flat_gradient, make_scorer, score_pairs
from support.scoring import make_random_pairs

from rdpo_lightning import Lora
from rdpo_lightning.models.adapters import add_adapter
from rdpo_lightning.models.precision import Fp32Overrides
from rdpo_lightning.models.quantization import load_quantized


@pytest.mark.parametrize("variant", ["qlora", "split dora", "experts"])
def test_block_compiles_once_and_matches_eager(graphs, variant):
    overrides = None
    if variant == "qlora":
        model = add_adapter(load_quantized(make_model, "nf4"), Lora(targets=["q_proj", "down_proj"]))
    elif variant == "split dora":
        model = make_model()
        overrides = Fp32Overrides(split_projections=[block.mlp.up_proj for block in model.model.layers])
        model = add_adapter(model, Lora(targets=["up_proj"], use_dora=True))
    else:
        model = make_model("mixtral", num_local_experts=4).bfloat16()
        model = add_adapter(model, Lora(targets=[], target_parameters=["gate_up_proj", "down_proj"]))
    scorer, pairs = make_scorer(model, fp32_overrides=overrides, prunes_last_block=False), make_random_pairs()
    for examples in (pairs, pairs[1:]):
        results = []
        for is_compiled in (True, False):
            scorer.configure(is_compiled=is_compiled)
            with torch.autocast("cpu", torch.bfloat16):
                logps = score_pairs(scorer, examples)
            results.append((logps, compute_flat_gradient(scorer, logps)))
        for actual, expected in zip(*results, strict=True):
            assert (actual - expected).norm() < 0.03 * expected.norm()
    assert len(graphs) == 2  # The blocks' and the head's.

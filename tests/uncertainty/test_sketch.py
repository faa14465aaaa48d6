"""Random projections of per-pair gradients."""

import re

import pytest
import torch
from support.gradients import BeforeEachStep, compute_flat_gradient, compute_unpacked_margins
from support.models import save_model
from support.rows import make_rows, write_rows

from rdpo_lightning.uncertainty.probe_passes import ProbePasses
from rdpo_lightning.uncertainty.sketch import sketch_margin_gradients


@pytest.mark.parametrize(
    ("model_type", "hidden_size", "options"),
    [
        ("llama", 72, {}),
        ("llama", 32, {"packing": False, "activation_checkpointing": True}),
        ("gpt2", 32, {}),
    ],
)
def test_sketch_preserves_gradient_norm(fit_module, tmp_path, model_type, hidden_size, options):
    norm_ratios = []

    def record_norm_ratios(module, pair_indices):
        model, context = module.policy.model, module.training_context
        sketched_parameters = [
            parameter
            for name, parameter in model.named_parameters()
            if name.endswith("weight") and not re.search("embed|wte|wpe|head", name)
        ]
        _, sketches = sketch_margin_gradients(ProbePasses(context), pair_indices)
        for index, sketch in zip(pair_indices, sketches, strict=True):
            margin = compute_unpacked_margins(model, context, [index])
            norm_ratios.append(sketch.norm() / compute_flat_gradient(margin, sketched_parameters).norm())

    rows = [row | {"prompt": "the same:"} for row in make_rows(8)]
    policy = save_model(tmp_path / model_type, model_type, hidden_size=hidden_size)
    fit_module(
        {"policy": policy, "objective": "dpo"} | options,
        {"path": write_rows(tmp_path / "shared_prompt.jsonl", rows)},
        {"callbacks": [BeforeEachStep(record_norm_ratios)]},
    )
    torch.testing.assert_close(torch.stack(norm_ratios), torch.ones(8), atol=0.1, rtol=0)

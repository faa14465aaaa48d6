"""Activation checkpointing does not change training."""

import pytest
import torch
from support.models import flatten_trainable_parameters

from rdpo_lightning import Lora


@pytest.mark.parametrize("options", [{"lora": Lora(dropout=0.3)}, {}, {"packing": False}])
def test_activation_checkpointing_preserves_results(fit_module, options):
    options = options | {"objective": "rdpo"}  # κ̂'s probes run the recomputed blocks too.
    module = fit_module(options | {"activation_checkpointing": True})
    assert module.policy.options.uses_checkpointing
    expected = flatten_trainable_parameters(fit_module(options))
    assert torch.equal(flatten_trainable_parameters(module), expected)

"""Scorers for in-memory models, and comparisons of their results with the unpacked reference."""

import math

import torch

from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models.padded_passes import PaddingMode
from rdpo_lightning.models.precision import Fp32Overrides
from rdpo_lightning.models.probe import PackingLimit, ProbeResult
from rdpo_lightning.models.scorer import Scorer

from .scoring import compute_unpacked_logps, make_random_pairs


def make_scorer(model, is_packed=True, fp32_overrides=None, **options):
    """Wrap `model` in place, without running the probe."""
    padding_mode = PaddingMode(
        True, True, getattr(model.config, "original_max_position_embeddings", math.inf)
    )
    probe_result = ProbeResult(PackingLimit(math.inf, ""), fp32_overrides or Fp32Overrides(), padding_mode)
    scorer = Scorer(model, parameter_hash="", probe_result=probe_result)
    scorer.configure(is_packed=is_packed, **options)
    return scorer


def score_pairs(scorer, pairs):
    """Return [pairs, 2] log-probabilities."""
    return scorer(pack_completions(pairs)).values


def compute_flat_gradient(model, logps):
    """Return the gradient of a weighted sum of `logps`, concatenated over the trainable parameters."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    coefficients = torch.linspace(-1, 1, logps.numel()).view_as(logps)
    gradients = torch.autograd.grad((logps * coefficients).sum(), parameters)
    return torch.cat([gradient.flatten() for gradient in gradients])


def assert_matches_unpacked(scorer):
    """Compare values and gradients with those of one ordinary forward pass per completion."""
    model, pairs = scorer.model, make_random_pairs()
    actual, expected = score_pairs(scorer, pairs), compute_unpacked_logps(model, pairs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        compute_flat_gradient(model, actual), compute_flat_gradient(model, expected), atol=1e-4, rtol=1e-5
    )

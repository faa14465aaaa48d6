"""Padding a row for a CUDA graph changes no result. tests/test_cuda.py tests the graphs themselves."""

import numpy as np
import pytest
import torch
from support.models import make_model
from support.scorers import compute_flat_gradient, make_scorer
from support.scoring import make_random_pairs
from support.varlen_kernel import make_fake_varlen_kernel

from rdpo_lightning.data.packing import Completion, pack_completions
from rdpo_lightning.kernels import attention, varlen_attention
from rdpo_lightning.models.cuda_graphs import PaddedBackbone, pad_row
from rdpo_lightning.models.forward_paths import compute_packed_hidden_states


def compute_padded_hidden_states(model, batch):
    shape, inputs = pad_row(batch)
    return PaddedBackbone(model, batch.attention, shape.max_seqlen)(*inputs)[batch.predictor_indices]


def test_padding_preserves_values_and_gradients(monkeypatch):
    model, batch = make_scorer(make_model()).language_model, pack_completions(make_random_pairs())
    expected = compute_packed_hidden_states(model, batch)
    monkeypatch.setattr(varlen_attention, "is_supported", lambda _: True)
    monkeypatch.setattr(varlen_attention, "varlen_attn", make_fake_varlen_kernel())
    monkeypatch.setattr(attention, "verify_varlen_kernel", lambda *_: True)
    actual = compute_padded_hidden_states(model, batch)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [compute_flat_gradient(model.base_model, states) for states in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_blocked_attention_refuses_padded_row():
    with pytest.raises(ValueError, match="padded for a CUDA graph"):
        compute_padded_hidden_states(make_model(), pack_completions(make_random_pairs()))


def test_rows_fall_into_few_shapes_with_little_padding():
    generator, shapes = np.random.default_rng(0), set()

    def sample_ids(max_length):
        return generator.integers(3, 100, generator.integers(5, max_length), dtype=np.int32)

    for _ in range(100):
        prompts = [sample_ids(300) for _ in range(16)]
        batch = pack_completions(
            [[Completion.from_marked_ids(ids, sample_ids(150)) for _ in range(2)] for ids in prompts]
        )
        shape, (input_ids, _, cu_seqlens_q, cu_seqlens_k, key_indices) = pad_row(batch)
        assert len(input_ids) == cu_seqlens_q[-1] == shape.row_length < 1.15 * len(batch.input_ids)
        assert len(key_indices) == cu_seqlens_k[-1] == shape.key_count
        assert (cu_seqlens_q.diff() > 0).all() and (cu_seqlens_k.diff() >= cu_seqlens_q.diff()).all()
        assert cu_seqlens_k.diff().max() <= shape.max_seqlen
        shapes.add(shape)
    assert len(shapes) <= 12

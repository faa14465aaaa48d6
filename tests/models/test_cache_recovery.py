"""A run recovers from an interrupted reference pass and from a corrupted cache."""

import pytest
import torch
from support.models import flatten_trainable_parameters

from rdpo_lightning.models import reference


def test_interrupted_reference_pass_reuses_completed_shards(fit_module, monkeypatch, tmp_path):
    model = {"uncertainty": "features"}
    call_count, score_shard = 0, reference._ScoringPass._score

    def fail_on_third_shard(*args):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise MemoryError
        return score_shard(*args)

    monkeypatch.setattr(reference, "BATCHES_PER_SHARD", 5)
    monkeypatch.setattr(reference._ScoringPass, "_score", fail_on_third_shard)
    data_options = {"token_budget": 50}
    with pytest.raises(MemoryError):
        fit_module(model, data_options)
    assert len(list(tmp_path.rglob("reference-*/*"))) == 2
    resumed = fit_module(model, data_options)
    shard_count = call_count - 1  # Only the shard that failed was scored twice.
    uninterrupted = fit_module(model | {"cache_dir": "empty"}, data_options)
    assert torch.equal(flatten_trainable_parameters(resumed), flatten_trainable_parameters(uninterrupted))
    assert call_count == 2 * shard_count + 1


def test_token_cache_with_flipped_bit_is_rebuilt(fit_module, tmp_path):
    expected = flatten_trainable_parameters(fit_module())
    (tokens_path,) = tmp_path.rglob("tokens")
    content = tokens_path.read_bytes()
    tokens_path.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    assert torch.equal(flatten_trainable_parameters(fit_module()), expected)

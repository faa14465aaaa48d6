"""Features that are stored in a file and read in chunks."""

import errno
import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from support.models import flatten_trainable_parameters

from rdpo_lightning.errors import WriteError
from rdpo_lightning.models import feature_writer, features, reference
from rdpo_lightning.models.feature_writer import FeatureWriter


@pytest.fixture
def use_file(monkeypatch):
    monkeypatch.setattr(feature_writer, "MAX_MEMORY_BYTES", 0)


def assert_round_trip(directory):
    """Pairs index the completions in random order, with repeats, and some completions are in no pair."""
    generator = torch.Generator().manual_seed(0)
    rows, indices = torch.randn(30, 50, generator=generator), torch.randint(30, (23, 2), generator=generator)
    writer = FeatureWriter(indices, directory)
    for start in range(0, len(rows), 7):
        writer.write(start, rows[start : start + 7])
    result = writer.finish()
    assert (len(result), result.width) == (23, 50)
    assert torch.equal(result.to_tensor(), rows[indices])
    return result


@pytest.mark.parametrize("max_memory_bytes", [0, 2**20])
def test_chunks_are_in_example_order_and_leave_no_file(tmp_path, monkeypatch, max_memory_bytes):
    monkeypatch.setattr(feature_writer, "MAX_MEMORY_BYTES", max_memory_bytes)
    monkeypatch.setattr(features, "PAIRS_PER_CHUNK", 10)
    result = assert_round_trip(tmp_path)
    assert [len(chunk) for chunk in result.iterate_chunks()] == [10, 10, 3]
    assert torch.equal(result.map_chunks(lambda chunk: chunk[:, 1]), result.to_tensor()[:, 1])
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("use_file")
def test_unwritable_directory_falls_back_to_temporary_directory(data_path):
    assert_round_trip(data_path)


@pytest.mark.usefixtures("use_file")
def test_full_disk_is_an_error_only_without_space_in_either_directory(tmp_path, monkeypatch):
    error = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    monkeypatch.setattr(os, "posix_fallocate", Mock(side_effect=[error, None, error, error]), raising=False)
    assert_round_trip(tmp_path)
    with pytest.raises(WriteError, match=f"cannot write the features to {tmp_path} or .*quota"):
        assert_round_trip(tmp_path)
    assert not list(tmp_path.iterdir())


def test_streamed_run_equals_run_in_memory_and_survives_cache_deletion(fit_module, tmp_path, monkeypatch):
    model, data = {"uncertainty": "features"}, {"token_budget": 50}
    expected = fit_module(model | {"cache_dir": "whole"}, data)
    monkeypatch.setattr(feature_writer, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(reference, "COMPLETIONS_PER_SHARD", 8)
    miss, hit = fit_module(model, data), fit_module(model, data)
    assert len(list(tmp_path.glob("cache/*/reference-*/*"))) >= 46 / 8
    shutil.rmtree(tmp_path / "cache")
    for module in (miss, hit):
        assert "features" not in vars(module.training_context)  # Built-in estimators read chunks.
        assert torch.equal(module.training_context.features, expected.training_context.features)
        assert torch.equal(flatten_trainable_parameters(module), flatten_trainable_parameters(expected))

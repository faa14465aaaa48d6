import pickle
import shutil
from pathlib import Path
from unittest.mock import Mock
from zipfile import ZipFile

import pytest
import torch

from rdpo_lightning.checkpoint import verification
from rdpo_lightning.checkpoint.files import read_checkpoint, read_checkpoint_summary, write_checkpoint
from rdpo_lightning.errors import InputError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def zero_bytes(path, content):
    """Overwrite the first occurrence of `content` in the file with zeros."""
    path.write_bytes(path.read_bytes().replace(content, bytes(len(content)), 1))


def damage_tensor(path):
    tensor = next(iter(torch.load(path)["state_dict"].values()))
    zero_bytes(path, tensor.numpy().tobytes()[:64])


@pytest.fixture
def path(tmp_path):
    checkpoint = {"global_step": 7, "score": torch.tensor(0.123), "state_dict": {"weight": torch.randn(99)}}
    write_checkpoint(checkpoint, tmp_path / "step.ckpt")
    return tmp_path / "step.ckpt"


@pytest.mark.parametrize("name", ["format1/dpo.ckpt", "format1/fsdp-full.ckpt", "format2/full.ckpt"])
def test_damaged_tensor_is_refused_in_files_of_earlier_releases(tmp_path, name):
    path = Path(shutil.copy(STORED_DIRECTORY / name, tmp_path))
    read_checkpoint(path)
    damage_tensor(path)
    with pytest.raises(InputError, match="ckpt is damaged: .* fails its checksum"):
        read_checkpoint(path)


def test_unchanged_file_is_verified_once(path, monkeypatch):
    monkeypatch.setattr(verification, "ZipFile", Mock(wraps=ZipFile))
    assert read_checkpoint(path)["global_step"] == read_checkpoint(Path(path.name))["global_step"] == 7
    assert verification.ZipFile.call_count == 1


def test_summary_verifies_only_small_entries(path):
    damage_tensor(path)
    assert read_checkpoint_summary(path) == {"global_step": 7, "score": torch.tensor(0.123)}
    zero_bytes(path, torch.tensor(0.123).numpy().tobytes())
    with pytest.raises(InputError, match="is damaged"):
        read_checkpoint_summary(path)


class FileCreator:
    def __reduce__(self):
        return Path.touch, (Path("created"),)


@pytest.fixture
def pickled_shards(tmp_path):
    return Path(shutil.copytree(STORED_DIRECTORY / "format1/fsdp-sharded.ckpt", tmp_path / "old.ckpt"))


def test_pickled_metadata_of_format_1_runs_no_code(pickled_shards):
    (pickled_shards / ".metadata").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(InputError, match="holds pickled objects"):
        read_checkpoint(pickled_shards)
    assert not Path("created").exists()


def test_damaged_shard_of_format_1_is_refused(pickled_shards):
    tensors = read_checkpoint(pickled_shards)["state_dict"]
    weight = next(tensor for name, tensor in tensors.items() if "lora_A" in name)
    zero_bytes(pickled_shards / "__0_0.distcp", weight.numpy().tobytes()[:64])
    with pytest.raises(InputError, match="fails its checksum"):
        read_checkpoint(pickled_shards)

"""Sharded checkpoints in one process. `strategies/test_distributed.py` writes them from two ranks."""

import copy
import errno
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.process_groups import join_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from rdpo_lightning.checkpoint import files, shards
from rdpo_lightning.checkpoint.files import (
    read_checkpoint,
    read_checkpoint_summary,
    write_checkpoint,
    write_sharded_checkpoint,
)
from rdpo_lightning.errors import InputError, WriteError

PATH = Path("run/latest.ckpt")
WEIGHT = torch.linspace(1, 2, 100).view(5, 20)


def shard_tensor(tensor):
    return DTensor.from_local(tensor, init_device_mesh("cpu", (1,)), [Shard(0)])


def write_step(step):
    with join_process_group():
        state = {0: {"step": torch.tensor(step), "exp_avg": shard_tensor(-WEIGHT)}}
        checkpoint = {"state_dict": {"weight": shard_tensor(step * WEIGHT)}, "optimizer_states": [state]}
        write_sharded_checkpoint(checkpoint | {"global_step": step}, PATH)


def assert_has_step(step):
    assert read_checkpoint_summary(PATH)["global_step"] == step
    assert torch.equal(read_checkpoint(PATH)["state_dict"]["weight"], step * WEIGHT)
    assert list(PATH.parent.iterdir()) == [PATH]


def test_nested_tensors_are_restored_from_several_files(monkeypatch):
    monkeypatch.setattr(shards, "_BYTES_PER_FILE", WEIGHT.nbytes)
    write_step(1)
    assert len(list(PATH.rglob("*.safetensors"))) == 2
    (state,) = copy.deepcopy(read_checkpoint(PATH)["optimizer_states"])
    assert type(state[0]) is dict
    torch.testing.assert_close(state[0], {"step": torch.tensor(1), "exp_avg": -WEIGHT})


def test_torch_reads_shard_directory():
    write_step(1)
    tensors = {"state_dict.weight": torch.empty_like(WEIGHT)}
    with join_process_group():
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(next(PATH.glob("shards-*")))))
    assert torch.equal(tensors["state_dict.weight"], WEIGHT)


def test_file_and_directory_replace_each_other():
    write_step(1)
    write_step(2)
    assert_has_step(2)
    assert len(list(PATH.glob("shards-*"))) == 1
    write_checkpoint({"global_step": 3, "state_dict": {"weight": 3 * WEIGHT}}, PATH)
    assert_has_step(3)
    write_step(4)
    assert_has_step(4)


def test_other_directory_is_not_replaced():
    PATH.mkdir(parents=True)
    (PATH / "notes.txt").write_text("kept")
    with pytest.raises(OSError):
        write_step(1)
    assert [path.name for path in PATH.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("target", [(dcp.HuggingFaceStorageWriter, "write_data"), (files.torch, "save")])
def test_failed_write_keeps_previous_checkpoint(monkeypatch, target):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_step(1)
    monkeypatch.setattr(*target, raise_disk_full)
    with pytest.raises(WriteError, match="cannot write run/latest.ckpt.*No space left"):
        write_step(2)
    assert_has_step(1)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", lambda data: data.replace(WEIGHT.numpy().tobytes()[:64], bytes(64)), "checksum"),
        ("*.safetensors", lambda data: data[:-1], "is damaged"),
        ("*.safetensors", None, "is incomplete"),
        ("index.json", lambda data: data.replace(b" 5,", b" 4,"), "checksum"),
        ("meta.pt", lambda data: data.replace(b"global_step", b"global_stop"), "checksum"),
    ],
)
def test_damage_is_refused(pattern, damage, message):
    write_step(1)
    (path,) = PATH.rglob(pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        read_checkpoint(PATH)["state_dict"]["weight"]

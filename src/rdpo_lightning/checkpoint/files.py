"""Writing a checkpoint atomically, and reading it without running pickled code.

A checkpoint is one file, or under FSDP a directory. That holds `meta.pt`, which has everything but the
sharded tensors, and the subdirectory of shards that `meta.pt` names.
"""

import math
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from uuid import uuid4
from zipfile import BadZipFile

import torch
import torch.distributed as dist

from ..distributed.collectives import raise_on_all_ranks
from ..errors import InputError, require
from ..storage.atomic import name_write_errors, write_atomically
from .migrations import SHARDED_METADATA_FILE, read_sharded_checkpoint
from .schema import Checkpoint
from .shards import attach_shards, create_shared_directory, write_shards
from .verification import verify_archive, verify_pickled_shards

_SHARDS_KEY = "shards"
_SHARDS_PREFIX = "shards-"
_LARGE_ENTRIES = ("state_dict", "optimizer_states", "gradient_variance")
_MAX_SUMMARY_TENSOR_BYTES = 64


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(checkpoint, file)
        if _is_sharded_checkpoint(path):
            # A rename cannot replace a directory, which is discarded once the new file is on disk.
            file.flush()
            os.fsync(file.fileno())
            path.rename(temporary_path.with_name(uuid4().hex))


def write_sharded_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Every rank must call this, and writes its shard of each sharded tensor."""
    with name_write_errors(path), create_shared_directory(path.parent) as directory:
        structure, index_checksum = write_shards(checkpoint, directory / _SHARDS_KEY)
        with raise_on_all_ranks():
            if dist.get_rank() == 0:
                _publish_shards(structure, index_checksum, directory / _SHARDS_KEY, path)


def _publish_shards(structure: Checkpoint, index_checksum: str, shard_directory: Path, path: Path) -> None:
    """No rename replaces a directory, so an existing checkpoint is switched by replacing its `meta.pt`."""
    is_replacing = _is_sharded_checkpoint(path)
    directory = path if is_replacing else shard_directory.with_name("checkpoint")
    directory.mkdir(exist_ok=True)
    name = f"{_SHARDS_PREFIX}{uuid4().hex}"
    shard_directory.rename(directory / name)
    write_checkpoint(structure | {_SHARDS_KEY: (name, index_checksum)}, directory / SHARDED_METADATA_FILE)
    if not is_replacing:
        if path.is_file() or path.is_symlink():
            path.unlink()
        directory.rename(path)
    for stale_directory in set(path.glob(f"{_SHARDS_PREFIX}*")) - {path / name}:
        shutil.rmtree(stale_directory, ignore_errors=True)


def _is_sharded_checkpoint(path: Path) -> bool:
    return not path.is_symlink() and (path / SHARDED_METADATA_FILE).is_file()


def read_checkpoint(path: Path, weights_only: bool = True) -> Checkpoint:
    """Return a checkpoint whose tensors are memory-mapped, or read one at a time from their shards.

    A file's checksums are verified at once, and a shard's when it is read.
    """
    with _translate_read_errors(path):
        checkpoint = _read_archive(path, weights_only, math.inf)
        if not path.is_dir():
            return checkpoint
        if _SHARDS_KEY not in checkpoint:
            verify_pickled_shards(path)
            return read_sharded_checkpoint(path)
        name, index_checksum = checkpoint.pop(_SHARDS_KEY)
        return attach_shards(checkpoint, index_checksum, path / name)


def read_checkpoint_summary(path: Path) -> Checkpoint:
    """Return `global_step`, `callbacks` and the other small entries, without reading the parameters."""
    with _translate_read_errors(path):
        checkpoint = _read_archive(path, True, _MAX_SUMMARY_TENSOR_BYTES)
    return {key: value for key, value in checkpoint.items() if key not in _LARGE_ENTRIES}


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    require(path.exists(), f"no such checkpoint: {path}")
    try:
        yield
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds pickled objects that weights_only=True does not load"
        ) from error
    except (RuntimeError, OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} is not a complete checkpoint") from error


def _read_archive(path: Path, weights_only: bool, max_verified_bytes: float) -> Checkpoint:
    archive_path = path / SHARDED_METADATA_FILE if path.is_dir() else path
    status = archive_path.stat()
    _verify_once(archive_path.resolve(), (status.st_ino, status.st_ctime_ns), max_verified_bytes)
    checkpoint = torch.load(archive_path, "cpu", weights_only=weights_only, mmap=True)
    require(isinstance(checkpoint, dict), f"{path} is not a checkpoint")
    return checkpoint


@cache
def _verify_once(path: Path, file_version: tuple[int, int], max_tensor_bytes: float) -> None:
    """`file_version` is part of the cache's key, so that a file that has changed is verified again."""
    verify_archive(path, path, max_tensor_bytes)

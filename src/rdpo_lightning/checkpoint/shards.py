"""Sharded tensors on disk. Each rank writes its rows, and any number of processes can read them.

`torch.distributed.checkpoint` writes safetensors files, since its default format needs a pickle. The index
lists each tensor's shards with their checksums, so a process reads and verifies only the shards it needs.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor
lazy import torch.distributed.checkpoint as dcp

from ..distributed.collectives import all_gather_list, get_host_group, raise_on_all_ranks
from ..distributed.parameters import get_local_rows, is_sharded_tensor
from ..errors import InputError, require
from ..storage.atomic import TEMPORARY_PREFIX, write_atomically
from ..storage.hashing import hash_bytes

_INDEX_FILE = "index.json"
# In a stored structure, this key marks a dictionary whose sharded values have been moved to the files.
_SHARDED_KEYS = "sharded_keys"
# A rank holds one file's content in host memory while it writes.
_BYTES_PER_FILE = 2**31


class Shard(NamedTuple):
    file_name: str
    row_count: int
    checksum: str


@dataclass(frozen=True, eq=False)
class ShardedTensors(Mapping[str, Tensor]):
    """A stored dictionary whose sharded tensors are read, and verified, on each access.

    Attributes:
        index: Each stored tensor's shards, in row order, by its key in the files.
        sharded_keys: That key, for each sharded tensor of this dictionary.
        replicated: The dictionary's other values.
    """

    directory: Path
    index: dict[str, list[Shard]]
    sharded_keys: dict[str, str]
    replicated: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.sharded_keys) + len(self.replicated)

    def __iter__(self) -> Iterator[str]:
        return iter([*self.sharded_keys, *self.replicated])

    def __contains__(self, name: object) -> bool:
        return name in self.sharded_keys or name in self.replicated

    def __getitem__(self, name: str) -> Tensor:
        if name in self.replicated:
            return self.replicated[name]
        return torch.cat(self.read_rows(name, 0, math.inf))

    def __deepcopy__(self, memo: object) -> dict[str, Tensor]:
        """A copy must not depend on files that a later save may replace."""
        return dict(self) | {name: tensor.clone() for name, tensor in self.replicated.items()}

    def read_rows(self, name: str, start: int, stop: float) -> list[Tensor]:
        """Return memory-mapped tensors that concatenate to these rows."""
        key, offset, chunks = self.sharded_keys[name], 0, []
        for shard in self.index[key]:
            if offset < stop and start < offset + shard.row_count:
                rows = slice(max(start - offset, 0), int(min(stop - offset, shard.row_count)))
                chunks.append(self._read_shard(key, shard)[rows])
            offset += shard.row_count
        return chunks

    def _read_shard(self, key: str, shard: Shard) -> Tensor:
        path = self.directory / shard.file_name
        try:
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        require(_hash_tensor(tensor) == shard.checksum, f"{path} is damaged: {key} fails its checksum")
        return tensor


def _hash_tensor(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.flatten().view(torch.uint8).numpy().data)


def read_local_shard(stored: Mapping[str, Tensor], name: str, parameter: Tensor) -> Tensor:
    """Return a copy of the rows of `stored[name]` that this rank holds of `parameter`, on its device."""
    if not is_sharded_tensor(parameter):
        return stored[name].view(parameter.shape).to(parameter.device, copy=True)
    rows = get_local_rows(parameter)
    if isinstance(stored, ShardedTensors):
        chunks = stored.read_rows(name, rows.start, rows.stop)
    else:
        chunks = [stored[name].view(parameter.shape)[rows]]
    no_rows = torch.empty(0, *parameter.shape[1:], dtype=parameter.dtype)
    return torch.cat(chunks or [no_rows]).to(parameter.device)


@contextmanager
def create_shared_directory(parent: Path) -> Iterator[Path]:
    """Yield the same temporary directory on every rank. Rank 0 removes it afterwards."""
    with ExitStack() as stack:
        names = []
        with raise_on_all_ranks():
            if dist.get_rank() == 0:
                parent.mkdir(parents=True, exist_ok=True)
                names.append(stack.enter_context(TemporaryDirectory(dir=parent, prefix=TEMPORARY_PREFIX)))
        directory = Path(*all_gather_list(names))
        with raise_on_all_ranks():
            require(
                directory.is_dir(),
                f"under FSDP every rank writes its shard, but rank {dist.get_rank()} cannot see {parent}; "
                "set --trainer.default_root_dir to a directory on storage that all nodes share",
            )
        yield directory


def write_shards[T](value: T, directory: Path) -> tuple[T, str]:
    """Write the sharded tensors in nested dictionaries and lists. Every rank must call this.

    Returns:
        The rest of `value` and the checksum of the index, which `attach_shards` takes.
    """
    tensors: dict[str, Tensor] = {}
    structure = _detach_sharded_tensors(value, "", tensors)
    offsets = accumulate(tensor.numel() * tensor.itemsize for tensor in tensors.values())
    bytes_per_file_set = _BYTES_PER_FILE * dist.get_world_size()
    file_indices = {
        key: offset // bytes_per_file_set + 1 for key, offset in zip(tensors, offsets, strict=True)
    }
    writer = dcp.HuggingFaceStorageWriter(str(directory), file_indices, save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=get_host_group())
    except dcp.CheckpointException as error:  # Every rank gets it, with the failures of all.
        cause, _ = next(iter(error.failures.values()))
        raise cause from error
    with raise_on_all_ranks():
        local_shards = list(_list_local_shards(directory))
    index: dict[str, list[Shard]] = {key: [] for key in tensors}
    for key, shard in all_gather_list(local_shards):
        index[key].append(shard)
    content = json.dumps(index).encode()
    with raise_on_all_ranks():
        if dist.get_rank() == 0:
            with write_atomically(directory / _INDEX_FILE) as temporary_path:
                temporary_path.write_bytes(content)
    return structure, hash_bytes(content)


def _detach_sharded_tensors(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Move the sharded tensors to `tensors`, under keys such as "state_dict.weight"."""
    if type(value) is list:
        return [_detach_sharded_tensors(item, f"{key}{index}.", tensors) for index, item in enumerate(value)]
    if type(value) is not dict:
        return value
    sharded_keys = {name: f"{key}{name}" for name, item in value.items() if is_sharded_tensor(item)}
    if not sharded_keys:
        return {name: _detach_sharded_tensors(item, f"{key}{name}.", tensors) for name, item in value.items()}
    tensors |= {file_key: value[name] for name, file_key in sharded_keys.items()}
    replicated = {name: item for name, item in value.items() if name not in sharded_keys}
    return {_SHARDED_KEYS: sharded_keys, "replicated": replicated}


def _list_local_shards(directory: Path) -> Iterator[tuple[str, Shard]]:
    for path in directory.glob(f"shard-{dist.get_rank() + 1:05}-*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if len(tensor := file.get_tensor(key)):  # A tensor may have fewer rows than there are ranks.
                    yield key, Shard(path.name, len(tensor), _hash_tensor(tensor))


def attach_shards(structure: Any, index_checksum: str, directory: Path) -> Any:
    """Invert `write_shards`, with `ShardedTensors` for each dictionary that had sharded tensors."""
    index = _read_index(directory, index_checksum)

    def attach(value: Any) -> Any:
        if type(value) is list:
            return list(map(attach, value))
        if type(value) is not dict:
            return value
        if _SHARDED_KEYS in value:
            return ShardedTensors(directory, index, value[_SHARDED_KEYS], value["replicated"])
        return {name: attach(item) for name, item in value.items()}

    return attach(structure)


def _read_index(directory: Path, checksum: str) -> dict[str, list[Shard]]:
    path = directory / _INDEX_FILE
    content = path.read_bytes()
    require(hash_bytes(content) == checksum, f"{path} is damaged: it fails its checksum")
    index = {key: [Shard(*shard) for shard in shards] for key, shards in json.loads(content).items()}
    for file_name in {shard.file_name for shards in index.values() for shard in shards}:
        require((directory / file_name).is_file(), f"{directory} is incomplete: it lacks {file_name}")
    return index


@contextmanager
def open_full_tensors(state_dict: dict[str, Tensor], parent: Path) -> Iterator[Mapping[str, Tensor]]:
    """Yield a mapping from which rank 0 alone can read one full tensor at a time. Every rank must enter.

    Sharded tensors go through a temporary directory under `parent`, so that no rank gathers the model.
    """
    if not any(map(is_sharded_tensor, state_dict.values())):
        yield state_dict
        return
    with create_shared_directory(parent) as directory:
        structure, index_checksum = write_shards(state_dict, directory)
        yield attach_shards(structure, index_checksum, directory) if dist.get_rank() == 0 else {}

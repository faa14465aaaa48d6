"""The cache of a pass over distinct completions. It is stored in shards, so an interrupted pass resumes."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..distributed.collectives import all_gather_concatenated, all_reduce_on_host
from ..storage.cache import CacheEntry

log = logging.getLogger(__name__)
_TENSOR_FILE = "tensors.safetensors"
Tensors = dict[str, Tensor]


class ShardCache:
    """Only rank 0 reads and writes it, since other machines may have another cache.

    Args:
        names: The tensors that each shard must have.
        description: What is cached, for the warning that it cannot be.
    """

    def __init__(self, directory: Path, names: list[str], description: str, rank: int) -> None:
        self.directory = directory
        self._names = names
        self._description = description
        self._can_read = self._can_write = rank == 0

    def load_or_compute(self, indices: range, compute: Callable[[], Tensors]) -> Tensors:
        """Return the [completions, ...] tensors of a shard. Every rank must call this."""
        entry = CacheEntry(self.directory / f"{indices.start}-{indices.stop}")
        tensors = entry.load(self._read) if self._can_read else None
        if all_reduce_on_host(torch.tensor(1 if tensors else 0)):
            return {
                name: all_gather_concatenated(tensors[name] if tensors else torch.empty(0))
                for name in self._names
            }
        computed = compute()
        try:
            if self._can_write:
                entry.store(lambda directory: save_file(computed, directory / _TENSOR_FILE))
        except (OSError, SafetensorError) as error:  # The run does not need the cache.
            log.warning("Cannot cache %s: %s", self._description, error)
            self._can_write = False
        return computed

    def _read(self, directory: Path) -> Tensors | None:
        tensors = load_file(directory / _TENSOR_FILE)
        return tensors if tensors.keys() >= set(self._names) else None

"""Collects the features of distinct completions in a temporary file, in example order."""

import io
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from socket import gethostname
from tempfile import NamedTemporaryFile, gettempdir

import torch
from torch import Tensor

from ..distributed.collectives import all_gather_list, all_reduce_on_host, raise_on_all_ranks
from ..storage.atomic import TEMPORARY_PREFIX, name_write_errors
from .features import PairFeatures

# Features of up to this size stay in memory.
MAX_MEMORY_BYTES = 2**26
# A larger buffer would be filled from the file before writes that do not need it.
_BUFFER_BYTES = 512


class FeatureWriter:
    """Reorders features as they arrive, so that each later pass over the pairs is one sequential read.

    The file has no name, so it survives the cache's deletion and disappears with the last process. It is not
    memory-mapped, since mapped pages count as resident. The ranks of a machine share one file, and every rank
    must make the same calls.

    Args:
        example_indices: [pairs, 2] indices of the distinct completions.
        directory: Where the file is created. If that fails, the system's temporary directory is used.
    """

    def __init__(self, example_indices: Tensor, directory: Path, rank: int = 0) -> None:
        self._completion_indices = example_indices.flatten()
        self._directory = directory
        self._rank = rank
        self._width = 0
        self._file: io.BufferedIOBase = io.BytesIO()
        self._is_writing_rank = True

    def write(self, first_index: int, features: Tensor) -> None:
        """Add the [completions, width] features of consecutive distinct completions."""
        if not self._width:
            self._width = features.shape[1]
            if (byte_count := len(self._completion_indices) * self._row_bytes) > MAX_MEMORY_BYTES:
                self._open_shared_file(byte_count)
        if not self._is_writing_rank:
            return
        rows, indices = features.float().contiguous().numpy(), self._completion_indices - first_index
        (file_indices,) = torch.where((indices >= 0) & (indices < len(rows)))
        with name_write_errors(self._directory):
            for file_index, index in zip(file_indices.tolist(), indices[file_indices].tolist(), strict=True):
                self._file.seek(file_index * self._row_bytes)
                self._file.write(rows[index].data)
            self._file.flush()

    def finish(self) -> PairFeatures:
        """Return the features, once all of them have been written."""
        all_reduce_on_host(torch.tensor(0))  # Waits for the writing ranks.
        return PairFeatures(len(self._completion_indices) // 2, self._width, self._read_pairs)

    @property
    def _row_bytes(self) -> int:
        return self._width * torch.float32.itemsize

    def _read_pairs(self, start: int, stop: int) -> Tensor:
        features = torch.empty(stop - start, 2, self._width, dtype=torch.float32)
        self._file.seek(2 * start * self._row_bytes)
        byte_count = self._file.readinto(features.numpy().data)
        if byte_count != features.nbytes:
            raise OSError(f"cannot read features: expected {features.nbytes} bytes, got {byte_count}")
        return features

    def _open_shared_file(self, byte_count: int) -> None:
        first_rank = all_gather_list([gethostname()]).index(gethostname())
        with ExitStack() as stack, name_write_errors(f"the features to {self._directory} or {gettempdir()}"):
            path = None
            with raise_on_all_ranks():
                if self._rank == first_rank:
                    path = stack.enter_context(_reserve_file(self._directory, byte_count))
            shared_path = all_gather_list([path])[first_rank]
            with raise_on_all_ranks():  # Also keeps the name until every rank has opened the file.
                assert shared_path
                if not shared_path.exists():  # Containers can have one host name and separate disks.
                    path = stack.enter_context(_reserve_file(self._directory, byte_count))
                self._is_writing_rank = path is not None
                self._file = io.BufferedRandom(io.FileIO(path or shared_path, "r+"), _BUFFER_BYTES)
                weakref.finalize(self, self._file.close)


@contextmanager
def _reserve_file(directory: Path, byte_count: int) -> Iterator[Path]:
    """Yield the path of a private file with allocated space, so that no later write finds the disk full."""
    with ExitStack() as stack:

        def create_file(directory: Path | None) -> Path:
            file = stack.enter_context(NamedTemporaryFile(dir=directory, prefix=TEMPORARY_PREFIX))
            if hasattr(os, "posix_fallocate"):  # macOS lacks it.
                os.posix_fallocate(file.fileno(), 0, byte_count)
            return Path(file.name)

        try:
            path = create_file(directory)
        except OSError:  # The run does not need the cache.
            stack.close()  # A failed allocation may keep part of the space.
            path = create_file(None)
        yield path

"""A cache of directories, each addressed by a hash of everything that its content depends on."""

import atexit
import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from filelock import FileLock

from .atomic import write_atomically
from .hashing import hash_file, hash_json

log = logging.getLogger(__name__)
CACHE_FORMAT = 7
_CHECKSUM_FILE = "checksums.json"


@dataclass(frozen=True)
class CacheEntry:
    """One directory of a cache. It appears complete or not at all, and a damaged one counts as absent."""

    path: Path

    def load[T](self, read: Callable[[Path], T]) -> T | None:
        """Return `read(directory)`, or None if the entry is absent or damaged."""
        with suppress(OSError):
            if (self.path / _CHECKSUM_FILE).read_bytes() == _compute_checksums(self.path):
                return read(self.path)
        return None

    def store(self, write: Callable[[Path], None]) -> None:
        """Call `write` with an empty directory, which then becomes the entry."""
        self.delete()
        with write_atomically(self.path) as directory:
            directory.mkdir(mode=0o700)  # Entries are derived from the user's text.
            write(directory)
            (directory / _CHECKSUM_FILE).write_bytes(_compute_checksums(directory))

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


@dataclass(frozen=True)
class Cache:
    directory: Path

    @classmethod
    def open(cls, directory: str | Path | None) -> Self:
        """Use `directory`, or else the user's cache directory."""
        if directory:
            return cls(Path(directory).expanduser())
        return cls(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdpo_lightning")

    def get_entry(self, kind: str, key: object) -> CacheEntry:
        return CacheEntry(self.directory / f"{kind}-{hash_json([CACHE_FORMAT, key])}")

    def load_or_build[T](
        self, kind: str, key: object, write: Callable[[Path], None], read: Callable[[Path], T]
    ) -> T:
        """Read an entry, and write it first if necessary. Other processes wait for the one that writes."""
        entry = self.get_entry(kind, key)
        if (value := entry.load(read)) is not None:
            return value
        try:
            lock = FileLock(self.directory / f".{entry.path.name}.lock").acquire()
        except OSError as error:  # The run does not need the cache.
            log.warning("Cannot cache the prepared data: %s", error)
            temporary_directory = Path(mkdtemp(prefix="rdpo-"))
            atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
            return Cache(temporary_directory).load_or_build(kind, key, write, read)
        with lock:
            if (value := entry.load(read)) is not None:
                return value
            entry.store(write)
        return read(entry.path)


def _compute_checksums(directory: Path) -> bytes:
    paths = sorted(path for path in directory.iterdir() if path.name != _CHECKSUM_FILE)
    return json.dumps({path.name: hash_file(path) for path in paths}).encode()

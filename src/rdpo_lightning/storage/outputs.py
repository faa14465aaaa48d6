"""A command's output files, which replace only what the same command wrote and nobody has changed since."""

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from ..errors import require
from .atomic import find_unused_path, name_write_errors, write_atomically
from .hashing import hash_bytes, hash_file

log = logging.getLogger(__name__)
# Beside the outputs. It has a JSON line, [command, file name, content hash], for each write.
MANIFEST_FILE = ".rdpo-outputs"


class Outputs:
    """The files that a command may write. Create it before the work: it raises if one cannot be written.

    A symbolic link is kept, and its target is checked and written.

    Args:
        command: The subcommand, such as "audit".
        paths: The files.
        input_paths: The files that the command reads. They are never replaced, even if it wrote them.
        has_earlier_run: Whether the directory is known to hold this command's results. Without a manifest,
            which versions before 0.6.0 did not write, its files may have been edited, so they are renamed.
    """

    def __init__(
        self,
        command: str,
        paths: Iterable[Path],
        input_paths: Sequence[Path] = (),
        has_earlier_run: bool = False,
    ) -> None:
        self._command = command
        self._input_paths = input_paths
        self._paths = {path.name: path.expanduser() for path in paths}
        entry_prefix = f"[{json.dumps(command)},"
        has_manifest = any(entry_prefix in _read_manifests(path) for path in self._paths.values())
        self._unverifiable_paths = []
        if has_earlier_run and not has_manifest:
            self._unverifiable_paths = [
                path for path in self._paths.values() if path.is_file() and not path.is_symlink()
            ]
        for path in self._paths.values():
            self._check(path)

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Write `contents` by file name. No file is replaced until all have been written."""
        for name in contents:
            self._check(self._paths[name])  # It may have changed during the work.
        with ExitStack() as stack:
            for name, content in contents.items():
                target = self._paths[name].resolve()
                stack.enter_context(write_atomically(target)).write_bytes(content)
            for name, content in contents.items():
                # Appending before the rename keeps both versions replaceable if the process is killed.
                target = self._paths[name].resolve()
                with name_write_errors(target), _find_writable_manifest(target).open("a") as manifest:
                    manifest.write(self._format_entry(target, hash_bytes(content)) + "\n")
            while self._unverifiable_paths:
                path = self._unverifiable_paths.pop()
                backup_path = path.rename(find_unused_path(path.with_stem(f"{path.stem}-old")))
                log.info("The earlier %s is now %s", path.name, backup_path)

    def _check(self, path: Path) -> None:
        _check_parent_directory(path)
        if not path.exists():
            return
        require(path.is_file(), f"--output {path} is not a regular file")
        for input_path in self._input_paths:
            is_input = input_path.exists() and path.samefile(input_path)
            require(not is_input, f"--output would overwrite the data file {input_path}")
        if path in self._unverifiable_paths:
            return
        manifest = _read_manifests(path)
        require(
            manifest and self._format_entry(path.resolve(), hash_file(path)) in manifest,
            f"--output would overwrite {path}, which `rdpo {self._command}` did not write or which has "
            "changed since; move that file, or pass another --output",
        )

    def _format_entry(self, target: Path, content_hash: str) -> str:
        return json.dumps([self._command, target.name, content_hash])


def check_new_directory(path: Path) -> None:
    """Raise unless a directory can be written at `path` as a whole. An earlier one is never replaced."""
    _check_parent_directory(path)
    require(
        not path.exists() or (path.is_dir() and not any(path.iterdir())),
        f"--output {path} already exists; pass a new or empty directory",
    )


def _check_parent_directory(path: Path) -> None:
    parent = next((directory for directory in path.resolve().parents if directory.exists()), path)
    require(parent.is_dir(), f"--output: {parent} must be a directory, but is a file")
    require(os.access(parent, os.W_OK), f"--output: cannot write in {parent}")


def _find_writable_manifest(target: Path) -> Path:
    """In a shared directory, such as /tmp, another user may own the first manifest."""
    names = (f"{MANIFEST_FILE}-{index}" if index else MANIFEST_FILE for index in count())
    paths = map(target.with_name, names)
    return next(path for path in paths if not path.exists() or os.access(path, os.W_OK))


def _read_manifests(path: Path) -> str:
    """Return the entries that could list `path`. They are searched as text, so a torn line is harmless."""
    manifests = path.resolve().parent.glob(f"{MANIFEST_FILE}*")
    return "".join(
        manifest.read_text(errors="replace") for manifest in manifests if os.access(manifest, os.R_OK)
    )

"""Outputs that appear complete or not at all."""

import errno
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import InputError, WriteError, list_causes

TEMPORARY_PREFIX = ".draft-"
_STORAGE_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def find_storage_full_message(error: BaseException | None) -> str | None:
    """Return the system's message if `error` is due to a full disk, a quota or a limit on file size.

    torch raises its own error while it handles the `OSError`. safetensors and tokenizers keep only the text.
    """
    texts = [str(cause) for cause in list_causes(error)]
    return next((message for message in _STORAGE_FULL_MESSAGES for text in texts if message in text), None)


@contextmanager
def name_write_errors(path: Path | str) -> Iterator[None]:
    """Convert any library's error for full storage to a `WriteError` for `path`, unless it names its own."""
    try:
        yield
    except Exception as error:
        is_named = any(isinstance(cause, WriteError | InputError) for cause in list_causes(error))
        if not is_named and (message := find_storage_full_message(error)):
            raise WriteError(f"cannot write {path}: {message}") from error
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` on success."""
    with name_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=TEMPORARY_PREFIX) as directory:
            temporary_path = Path(directory) / path.name
            yield temporary_path
            for file_path in filter(Path.is_file, [temporary_path, *temporary_path.rglob("*")]):
                with file_path.open("rb+") as file:  # Otherwise a power failure could leave an empty file.
                    os.fsync(file.fileno())
            temporary_path.replace(path)


def find_unused_path(path: Path) -> Path:
    """Return the first of `name`, `name-1`, `name-2` and so on that does not exist."""
    candidates = (path.with_stem(f"{path.stem}-{index}") if index else path for index in count())
    return next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False))


def encode_json_lines(records: Iterable[object]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def write_json_lines(path: Path, records: Iterable[object]) -> None:
    """Write a file of a run's directory. A path that the user chose is written through `Outputs`."""
    with write_atomically(path.resolve()) as temporary_path:
        temporary_path.write_bytes(encode_json_lines(records))

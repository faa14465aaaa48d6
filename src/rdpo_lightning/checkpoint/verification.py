"""Checks that torch omits when it reads a checkpoint: checksums, and what a pickle may construct."""

import io
import math
import pickle
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch

from ..errors import InputError

_READ_BYTES = 2**20
_METADATA_GLOBALS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32", "float16", "bfloat16"),
    "pathlib": ("PosixPath",),
}


def verify_archive(file: Path | io.BytesIO, path: Path, max_tensor_bytes: float = math.inf) -> None:
    """Check the CRCs of what `torch.save` wrote, except for larger tensors. Errors name `path`."""
    with ZipFile(file) as archive:
        for record in archive.infolist():
            is_skipped = "/data/" in record.filename and record.file_size > max_tensor_bytes
            if is_skipped or not record.CRC:  # `torch.serialization.set_crc32_options(False)` stores 0.
                continue
            try:
                with archive.open(record) as content:
                    while content.read(_READ_BYTES):
                        pass
            except BadZipFile as error:
                raise InputError(f"{path} is damaged: {record.filename} fails its checksum") from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return super().find_class(module, name)


def verify_pickled_shards(directory: Path) -> None:
    """Check a directory in `torch.distributed.checkpoint`'s default format, whose reader runs any pickle."""
    with (directory / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    for location in metadata.storage_data.values():
        with (directory / location.relative_path).open("rb") as file:
            file.seek(location.offset)
            content = file.read(location.length)
        verify_archive(io.BytesIO(content), directory)
        torch.load(io.BytesIO(content), "cpu", weights_only=True)

"""Loading a model on several ranks of one machine without a private copy on each."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import torch
import torch.distributed as dist
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..distributed.collectives import all_gather_list, all_reduce_on_host
from ..storage.cache import Cache
from .file_backed import map_anonymous_parameters

log = logging.getLogger(__name__)
_TENSOR_FILE = "parameter.safetensors"


@contextmanager
def share_loaded_parameters() -> Iterator[None]:
    """Map converted and merged parameters from temporary files. Every rank must enter.

    The ranks of a machine that compute the same values map the same file.
    """
    if dist.get_world_size() == 1:
        yield
        return
    cache = Cache(Path(tempfile.gettempdir()) / f"rdpo-{all_gather_list([uuid4().hex])[0]}")
    errors: list[Exception] = []

    def map_shared_file(values: Tensor) -> Tensor:
        if errors:
            return values
        content_hash = xxhash.xxh3_128_hexdigest(values.flatten().view(torch.uint8).numpy().data)
        try:
            return cache.load_or_build(
                "parameter",
                [content_hash, values.shape, values.dtype],
                lambda directory: save_file({"values": values}, directory / _TENSOR_FILE),
                lambda directory: load_file(directory / _TENSOR_FILE)["values"],
            )
        except (OSError, SafetensorError) as error:
            errors.append(error)
            log.warning("Keeping converted parameters in memory; set TMPDIR to share them: %s", error)
            return values

    try:
        with map_anonymous_parameters(map_shared_file):
            yield
        all_reduce_on_host(torch.zeros(1))  # Every rank has mapped its files, which outlive their names.
    finally:
        shutil.rmtree(cache.directory, ignore_errors=True)

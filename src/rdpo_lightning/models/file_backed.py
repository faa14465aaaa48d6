"""Keeping a model's parameters in memory-mapped files, which the kernel can evict."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

MIN_FILE_BYTES = 2**20


@contextmanager
def map_anonymous_parameters(map_values: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each large parameter that a module receives in anonymous memory with `map_values` of it.

    transformers memory-maps a checkpoint, but it copies the parameters that it converts, such as stacked
    experts. Merging an adapter makes copies too.
    """

    def map_parameter(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        is_large = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.nbytes >= MIN_FILE_BYTES
        if is_large and parameter.untyped_storage().resizable():  # A mapped storage is not resizable.
            parameter.data = map_values(parameter.detach().contiguous())
            release_freed_memory()

    with (
        register_module_parameter_registration_hook(map_parameter),
        # transformers' threads would convert parameters faster than they can be written.
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def back_parameters_with_files(directory: Path) -> AbstractContextManager[None]:
    """Map parameters from files in `directory` that have no names, and last as long as their tensors."""
    return map_anonymous_parameters(partial(_copy_to_file, directory))


def _copy_to_file(directory: Path, parameter: Tensor) -> Tensor:
    with NamedTemporaryFile(dir=directory) as file:
        # On a full disk `write` raises OSError, whereas copying into a mapping would end in SIGBUS.
        file.write(parameter.flatten().view(torch.uint8).numpy().data)
        file.flush()
        values = torch.from_file(file.name, shared=True, size=parameter.numel(), dtype=parameter.dtype)
    return values.view(parameter.shape)


def release_freed_memory() -> None:
    """glibc keeps freed tensors' pages, and cannot reuse a block once a small allocation has split it."""
    if platform.libc_ver()[0] == "glibc":
        # The padding keeps the top of the heap, which the command has marked for huge pages.
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(sys.maxsize))

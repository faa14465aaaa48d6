"""Process-wide settings. Only the command applies them, so that importing the package changes nothing."""

import ctypes
import io
import logging
import mmap
import os
import platform
import sys
import warnings
from functools import cache

import torch
from lightning.pytorch.utilities import rank_zero_only
from transformers.utils.logging import set_tqdm_hook

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def configure_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every console can encode κ. In a file that both streams share, lines must stay in order.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    handler = logging.StreamHandler()
    handler.addFilter(_is_printed_on_this_rank)
    logger = logging.getLogger("rdpo_lightning")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    _silence_library_noise()
    if not torch.cuda.device_count():
        configure_allocator()


def _is_printed_on_this_rank(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or rank_zero_only.rank == 0  # type: ignore[attr-defined]


def _is_actionable(record: logging.LogRecord) -> bool:
    """transformers imports torchao if it is installed, and torch logs a deprecation in torchao's code."""
    return "register_constant() on Enum subclasses" not in record.getMessage()


def _silence_library_noise() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):  # Their banners and tips are at INFO.
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("torch.utils._pytree").addFilter(_is_actionable)
    warnings.filterwarnings("ignore", "LightningCLI's args parameter|.*treespec, LeafSpec")
    warnings.filterwarnings("ignore", ".*does not implement _stable_hash_for_caching")
    warnings.filterwarnings("ignore", "Total length of `list`")  # Validation is optional.
    # These bars count loaded and saved tensors. `disable_progress_bar` would hide the hub's downloads too.
    set_tqdm_hook(lambda build_bar, args, options: build_bar(*args, **options | {"disable": True}))


@cache
def configure_allocator() -> None:
    """Make glibc keep and reuse large blocks, on huge pages. By default each new tensor page-faults again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Grow the heap once in order to mark it. Pages that are never touched cost nothing.
    size = os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
    if address := libc.malloc(ctypes.c_size_t(size)):
        page_address = address - address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(page_address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))

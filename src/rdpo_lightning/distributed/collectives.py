"""Collectives that also work in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError

# A pickled collective allocates the largest message once for each rank.
ITEMS_PER_MESSAGE = 1024


@lru_cache(maxsize=1)
def _create_host_group(default_group: dist.ProcessGroup) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo"))


def get_host_group() -> dist.ProcessGroup | None:
    """Return a group of all ranks for CPU tensors, or None for the default one. Every rank must call this."""
    return _create_host_group(dist.group.WORLD) if dist.get_backend() == "nccl" else None


def all_reduce_on_host(tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
    """Reduce a CPU tensor over all ranks in place, and return it. This does not wait for the device."""
    if dist.is_initialized():
        dist.all_reduce(tensor, op, get_host_group())
    return tensor


def all_gather_list[T](items: list[T]) -> list[T]:
    """Return every rank's items, in rank order. They are pickled, so a training step must not call this."""
    if not dist.is_initialized():
        return items
    items_by_rank: list[list[T]] = [[] for _ in range(dist.get_world_size())]
    max_item_count = int(all_reduce_on_host(torch.tensor(len(items)), dist.ReduceOp.MAX))
    for start in range(0, max_item_count, ITEMS_PER_MESSAGE):
        messages: list[Any] = [None] * len(items_by_rank)
        dist.all_gather_object(messages, items[start : start + ITEMS_PER_MESSAGE], get_host_group())
        for rank_items, message in zip(items_by_rank, messages, strict=True):
            rank_items += message
    return [item for rank_items in items_by_rank for item in rank_items]


def all_gather_concatenated(values: Tensor) -> Tensor:
    """Concatenate every rank's [items, ...] CPU tensor, unpickled. A rank may have any number of items."""
    if not dist.is_initialized():
        return values
    layouts = all_gather_list([(values.shape, values.dtype)])
    shape, dtype = max(layouts, key=lambda layout: layout[0][0])  # An empty tensor may have any layout.
    item_counts = [rank_shape[0] for rank_shape, _ in layouts]
    result = torch.empty(sum(item_counts), *shape[1:], dtype=dtype)
    for rank, chunk in enumerate(result.split(item_counts)):
        if not chunk.numel():
            continue
        if rank == dist.get_rank():
            chunk.copy_(values)
        dist.broadcast(chunk.view(torch.uint8), rank, get_host_group())
    return result


@contextmanager
def raise_on_all_ranks() -> Iterator[None]:
    """If file access or an input check fails on one rank, raise on all. The body must have no collective."""
    errors: list[Exception] = []
    try:
        yield
    except (OSError, InputError) as error:
        errors.append(error)
    if errors := all_gather_list(errors):
        raise errors[0]

"""Process groups for tests in a single process."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextmanager
def join_process_group(rank=0, world_size=1):
    """With one rank the collectives are real. With more, this process plays one rank and they do nothing."""
    backend, store = ("gloo", dist.HashStore()) if world_size == 1 else ("fake", FakeStore())
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group(backend, rank=rank, world_size=world_size, store=store)
    try:
        yield
    finally:
        dist.destroy_process_group()

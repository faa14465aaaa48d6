"""The private API of torch's compiler."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    """Make compiled code that receives this tensor serve any size of this dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def configure_compiler(dynamic_sources: str, recompile_limit: int) -> AbstractContextManager[None]:
    """Set these options for one call. `dynamic_sources` matches the names of the inputs that vary."""
    return torch.compiler.config.patch(  # type: ignore[attr-defined]
        dynamic_sources=dynamic_sources, recompile_limit=recompile_limit
    )

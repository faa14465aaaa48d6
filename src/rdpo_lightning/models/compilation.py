"""Calling a function as compiled code that serves every row length."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..internals.dynamo import configure_compiler, mark_dynamic

# The inputs that vary but are not among the arguments themselves, by the compiler's names for them.
_DYNAMIC_SOURCES = ".*tree_metadata.*,.*output_indices.*,.*pair_membership.*,.*sketch_leaf.*"
# One function has a graph for each kind of layer and of pass: with and without gradients, or an adapter.
_MAX_GRAPHS_PER_FUNCTION = 64


@cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def run_compiled(function: Callable[..., Any], token_dimension: int, *args: object, **kwargs: object) -> Any:
    """Call `function` compiled. Only the token count is symbolic, so kernels know every other size.

    Args:
        token_dimension: The dimension that counts tokens, in every tensor argument that has it.
    """
    for argument in (*args, *kwargs.values()):
        for value in argument if isinstance(argument, tuple) else [argument]:
            if isinstance(value, Tensor) and value.ndim > token_dimension:
                mark_dynamic(value, token_dimension)
    with configure_compiler(_DYNAMIC_SOURCES, _MAX_GRAPHS_PER_FUNCTION):
        return compile_function(function)(*args, **kwargs)

"""An optimizer's state as plain tensors.

torchao keeps quantized moments in tensor subclasses, which `weights_only=True` would not load.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..distributed.parameters import is_sharded_tensor
from .components import find_imported_subclass, get_class_path

OptimizerState = dict[str, Any]
_CLASS_KEY = "tensor_class"


def flatten_state(state_dict: OptimizerState) -> OptimizerState:
    """Return a copy in which each quantized tensor is a dictionary. No values are copied."""

    def flatten(value: Any) -> object:
        if not hasattr(value, "__tensor_flatten__") or is_sharded_tensor(value):
            return value
        names, attributes = value.__tensor_flatten__()
        tensors = {name: getattr(value, name) for name in names}
        return {_CLASS_KEY: get_class_path(type(value)), "tensors": tensors, "attributes": attributes}

    state = {
        index: {name: flatten(value) for name, value in values.items()}
        for index, values in state_dict["state"].items()
    }
    return state_dict | {"state": state}


def unflatten_state(state_dict: OptimizerState) -> None:
    """Invert `flatten_state`, in place."""
    for values in state_dict["state"].values():
        for name, value in values.items():
            if isinstance(value, dict) and _CLASS_KEY in value:
                tensor_class: Any = find_imported_subclass(Tensor, value[_CLASS_KEY])
                values[name] = tensor_class.__tensor_unflatten__(value["tensors"], value["attributes"])


def count_state_bytes(optimizer: Optimizer) -> int:
    return _count_bytes(flatten_state(optimizer.state_dict())["state"])


def _count_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_count_bytes, value.values()))
    return value.nbytes if isinstance(value, Tensor) else 0

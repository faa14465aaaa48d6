"""Reading and writing parameters, whether they are on one device, replicated or sharded.

FSDP shards the first dimension: the ranks' rows concatenate in rank order to the full tensor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch.distributed as dist
from torch import Tensor, nn
lazy from torch.distributed.tensor import DTensor

from .device import DeviceContext


def is_sharded_tensor(value: object) -> bool:
    """Return whether this is a DTensor, without the second that importing the class takes."""
    return hasattr(value, "to_local")


def get_local_rows(parameter: Tensor) -> slice:
    """Return the rows of a sharded parameter that this rank holds. The last ranks may hold fewer, or none."""
    row_count = math.ceil(len(parameter) / dist.get_world_size())
    return slice(dist.get_rank() * row_count, (dist.get_rank() + 1) * row_count)


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return a detached view of this rank's shard, or of the full tensor if it is not a DTensor."""
    detached = tensor.detach()
    return detached.to_local() if is_sharded_tensor(detached) else detached  # type: ignore[attr-defined]


def wrap_local_shard(shard: Tensor, parameter: Tensor) -> Tensor:
    """Invert `get_local_shard` for a tensor that is shaped and sharded like `parameter`, with no copy."""
    if not is_sharded_tensor(parameter):
        return shard
    template = cast(DTensor, parameter)
    return DTensor.from_local(
        shard, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )


def get_trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the trainable parameters by name. Under FSDP they are the sharded ones."""
    for unit in module.modules():
        # After a forward pass with no backward pass, as in validation, gathered parameters hide the shards.
        if reshard := getattr(type(unit), "reshard", None):
            reshard(unit)
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


@dataclass(frozen=True)
class TrainableModel:
    """Access to a model's forward pass and trainable parameters, under any strategy.

    Attributes:
        forward_module: The module to call. It is not DDP's wrapper, which would average gradients.
        get_parameters: Returns this rank's trainable parameters, with their names and order on one device.
    """

    forward_module: nn.Module
    get_parameters: Callable[[], dict[str, nn.Parameter]]
    is_sharded: bool
    device_context: DeviceContext

    def get_local_gradients(self) -> list[Tensor]:
        parameters = self.get_parameters().values()
        return [get_local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]

    def sum_over_shards(self, values: Tensor) -> Tensor:
        """Add the other shards' `values` in place, on the device, and return the sums."""
        if self.is_sharded:
            dist.all_reduce(values)
        return values

"""Fitting a run into the device's memory, and checking that at once rather than hours later."""

import torch
import torch.distributed as dist

from ..data.sampler import TrainBatchSampler
from ..distributed.collectives import all_reduce_on_host
from ..distributed.device import DeviceContext
from ..distributed.parameters import TrainableModel, get_local_shard
from ..models.scorer import Scorer
from ..models.token_budget import MemoryPlan, estimate_available_bytes, plan_memory

# A shorter run reaches its largest step soon enough.
_MIN_STEPS_FOR_MEMORY_CHECK = 32


def get_device_bytes(device: torch.device) -> int | None:
    """Return a GPU's total memory. Its free memory would make the plan differ between equal runs."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def plan_device_memory(
    policy: Scorer,
    device_context: DeviceContext,
    state_bytes: float,
    is_low_memory: bool,
    pair_length: int,
    uses_checkpointing: bool | None,
) -> MemoryPlan | None:
    """Return the plan for the smallest GPU of any rank, or None on another kind of device.

    Args:
        state_bytes: What the optimizer and the estimators hold for each trainable parameter.
    """
    if not (device_bytes := get_device_bytes(device_context.device)):
        return None
    device_bytes = int(all_reduce_on_host(torch.tensor(device_bytes, device="cpu"), dist.ReduceOp.MIN))
    model, itemsize = policy.language_model, device_context.dtype.itemsize
    shard_count = device_context.world_size if device_context.is_sharded else 1
    if device_context.world_size > shard_count:
        state_bytes += 2 if is_low_memory else 4  # DDP reduces a copy of the gradients.
    available_bytes = estimate_available_bytes(
        model, device_bytes, itemsize, state_bytes, shard_count, is_low_memory
    )
    return plan_memory(model, available_bytes, itemsize, pair_length, uses_checkpointing)


def check_peak_memory(model: TrainableModel, sampler: TrainBatchSampler, state_bytes: float) -> None:
    """Run the largest micro-batch while holding `state_bytes` for each trainable parameter."""
    if sampler.step_count < _MIN_STEPS_FOR_MEMORY_CHECK:
        return
    shards = map(get_local_shard, model.get_parameters().values())
    reserved_buffers = [
        shard.new_zeros(int(shard.numel() * state_bytes), dtype=torch.uint8) for shard in shards
    ]
    batch = sampler.examples.collate(sampler.find_largest_micro_batch()).to(model.device_context.device)
    with model.device_context.autocast():
        values = model.forward_module(batch).values
    values.sum().backward()
    model.forward_module.zero_grad()
    del reserved_buffers

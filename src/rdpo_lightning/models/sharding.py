"""Sharding a scorer over all ranks with FSDP 2, so that it computes what it would on one device."""

from dataclasses import fields
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
lazy from torch.distributed.device_mesh import DeviceMesh
lazy from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from ..distributed.device import DeviceContext
from ..distributed.parameters import is_sharded_tensor
from ..errors import require
from .architecture import find_transformer_blocks, get_output_head, is_projection
from .precision import PrecisionPolicy, cast_parameter, find_preserved_modules
from .scorer import Scorer

# A scorer stays sharded after a run, and the next run finds its compute dtype here.
_DTYPE_ATTRIBUTE = "sharded_compute_dtype"


def shard_scorer(scorer: Scorer, device_context: DeviceContext, reshard_after_forward: bool = True) -> None:
    """Cast and shard one unit at a time: each block, the embedding unless it is tied, and the rest.

    Trainable shards are fp32, and so is the reduction of their gradients. The matrices that autocast would
    round are gathered in the compute dtype, and all other parameters in fp32.

    Args:
        scorer: Built with a deferred `PrecisionPolicy`.
        reshard_after_forward: Whether a block is gathered again for the backward pass, rather than kept.
    """
    if sharded_dtype := getattr(scorer, _DTYPE_ATTRIBUTE, None):
        require(
            sharded_dtype == device_context.dtype,
            f"this module has been sharded for {sharded_dtype}, but this run needs {device_context.dtype}; "
            "load its export instead",
        )
        return
    mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), device_context.device.type)
    model, policy = scorer.language_model, PrecisionPolicy(device_context.dtype)
    overrides = scorer.fp32_overrides
    preserved = find_preserved_modules(model, overrides)

    def shard_unit(unit: nn.Module, unit_dtype: torch.dtype, reshard_after_forward: bool) -> None:
        """FSDP gathers each parameter either in `unit_dtype` or in the dtype of its shard."""
        fp32_parameter_ids = set()
        for module in unit.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if is_sharded_tensor(parameter):
                    continue
                parameter.data = parameter.data.to(device_context.device)
                if unit_dtype == torch.float32 and not parameter.requires_grad:
                    continue  # It stays in its stored dtype until it is gathered.
                cast_parameter(module, name, policy.get_dtype(module, name, module in preserved), overrides)
                compute_dtype = policy.get_compute_dtype(module, name, module in preserved)
                if compute_dtype == torch.float32 != unit_dtype:
                    fp32_parameter_ids.add(id(module.get_parameter(name)))
        mp_policy = _build_mixed_precision_policy(unit_dtype, fp32_parameter_ids)
        fully_shard(unit, mesh=mesh, mp_policy=mp_policy, reshard_after_forward=reshard_after_forward)

    for block in find_transformer_blocks(model):
        shard_unit(block, device_context.dtype, reshard_after_forward)
    embedding, head = model.get_input_embeddings(), get_output_head(model)
    if is_projection(head) and policy.get_dtype(head, "weight", head in preserved) != torch.float32:
        # As on one device, a frozen head in half precision is no longer tied to the embedding.
        head.weight = nn.Parameter(head.get_parameter("weight").data, requires_grad=False)
    if set(embedding.parameters()).isdisjoint(head.parameters()):
        shard_unit(embedding, torch.float32, reshard_after_forward)  # The residual stream is fp32.
        if isinstance(embedding, nn.Embedding):  # Unlike an adapter's, its backward pass reads no parameter.
            cast(FSDPModule, embedding).set_unshard_in_backward(False)
    shard_unit(scorer, device_context.dtype, reshard_after_forward=False)  # The backward pass starts with it.
    setattr(scorer, _DTYPE_ATTRIBUTE, device_context.dtype)


def _build_mixed_precision_policy(dtype: torch.dtype, fp32_parameter_ids: set[int]) -> MixedPrecisionPolicy:
    """FSDP keeps the policy, so references instead of the ids would keep the unsharded parameters."""
    build_policy = partial(MixedPrecisionPolicy, reduce_dtype=torch.float32, cast_forward_inputs=False)
    if not fp32_parameter_ids:
        return build_policy(dtype)
    if "param_dtype_override_fn" not in {field.name for field in fields(MixedPrecisionPolicy)}:
        return build_policy(None)  # With torch 2.11, every shard is gathered as it is stored.
    return build_policy(
        dtype,
        param_dtype_override_fn=lambda value: torch.float32 if id(value) in fp32_parameter_ids else None,
    )

"""Full fine-tuning with bf16 parameters and gradients, for an optimizer that rounds stochastically."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..distributed.device import DeviceContext
from ..errors import require
from ..models.builder import ModelSpec
from ..models.precision import PrecisionPolicy, find_preserved_modules
from ..models.scorer import Scorer
from ..uncertainty.base import Uncertainty


def check_low_memory(
    spec: ModelSpec, estimators: Sequence[Uncertainty], device_context: DeviceContext
) -> None:
    require(
        not spec.trains_adapter,
        "--model.low_memory is for full fine-tuning; for an adapter, use --model.optimizer adamw_torch_8bit",
    )
    for estimator in estimators:
        require(
            not estimator.parameter_copy_count,
            f"--model.low_memory cannot be used with {type(estimator).__name__}, which needs fp32 copies of "
            "the parameters; use the default method or --model.objective dpo, or another --model.uncertainty",
        )
    require(
        not device_context.is_sharded,
        "--model.low_memory cannot be used with FSDP; use one device, or --trainer.strategy ddp",
    )
    require(
        device_context.dtype == torch.bfloat16,
        f"--model.low_memory needs --trainer.precision bf16-mixed, got {device_context.dtype}",
    )


def store_matrices_in_bf16(scorer: Scorer) -> None:
    """Store the embeddings, and the matrices that autocast would round, in bf16. The rest is fp32."""
    model, policy = scorer.language_model, PrecisionPolicy(torch.bfloat16)
    preserved = find_preserved_modules(model, scorer.fp32_overrides)
    dtypes: dict[nn.Parameter, torch.dtype] = {}
    for module in model.modules():
        is_embedding = isinstance(module, nn.Embedding)
        if is_embedding:
            module.register_forward_hook(_upcast_output)  # The residual stream stays fp32.
        for name, parameter in module.named_parameters(recurse=False):
            dtype = policy.get_compute_dtype(module, name, module in preserved)
            # A tied parameter has the wider of its two dtypes.
            if dtypes.get(parameter) != torch.float32:
                dtypes[parameter] = torch.bfloat16 if is_embedding else dtype
    for parameter, dtype in dtypes.items():
        parameter.data = parameter.data.to(dtype)


def _upcast_output(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.float()

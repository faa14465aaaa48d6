"""The dtype in which each parameter is stored."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..internals.torch import substitute_parameters
from ..kernels.layers import CenterAndRound
from .architecture import (
    Model,
    get_output_head,
    get_text_backbone,
    is_multimodal,
    is_projection,
    is_reward_model,
)

_SAMPLE_SIZE = 2**16


@dataclass(frozen=True)
class Fp32Overrides:
    """The modules of one model that half precision would make inaccurate.

    Attributes:
        attention_modules: For each attention module that runs in fp32, its input and its output projections.
            The output projections still run in half precision.
        centered_head: The head, if its logits share an offset that must be removed before rounding.
        split_projections: The projections whose weight holds an update that rounding would remove.
    """

    attention_modules: dict[nn.Module, tuple[list[nn.Module], list[nn.Module]]] = field(default_factory=dict)
    centered_head: nn.Module | None = None
    split_projections: tuple[nn.Module, ...] = ()


@dataclass(frozen=True)
class PrecisionPolicy:
    """Trainable parameters are fp32, since half precision rounds small updates away.

    Frozen projections and experts are stored in `compute_dtype`, which gives autocast's result without
    casting on every call. Preserved modules and all other floating-point parameters are fp32. Integer
    (quantized) parameters are left as they are.

    Attributes:
        is_deferred: Whether parameters stay as stored, for `shard_scorer` to cast one block at a time.
    """

    compute_dtype: torch.dtype = torch.float32
    is_deferred: bool = False

    def get_dtype(self, module: nn.Module, name: str, is_preserved: bool) -> torch.dtype:
        """Return the dtype in which a parameter is stored."""
        if module.get_parameter(name).requires_grad:
            return torch.float32
        return self.get_compute_dtype(module, name, is_preserved)

    def get_compute_dtype(self, module: nn.Module, name: str, is_preserved: bool) -> torch.dtype:
        """Return the dtype in which the forward pass needs a parameter."""
        parameter = module.get_parameter(name)
        if not parameter.is_floating_point():
            return parameter.dtype
        is_expert_matrix = parameter.ndim == 3 and "Experts" in type(module).__name__
        is_matrix = is_expert_matrix or (is_projection(module) and name == "weight")
        return self.compute_dtype if is_matrix and not is_preserved else torch.float32


def find_preserved_modules(model: Model, overrides: Fp32Overrides) -> set[nn.Module]:
    """Return the modules whose matrices must not be rounded before the forward pass."""
    preserved = set(overrides.split_projections)
    for attention, (_, output_layers) in overrides.attention_modules.items():
        preserved |= set(attention.modules()) - set(output_layers)
    head = get_output_head(model)
    if is_reward_model(model) or hasattr(head, "modules_to_save"):
        preserved |= set(head.modules())
    elif hasattr(head, "base_layer"):  # peft exports an adapted head's base weight too.
        preserved.add(head.get_submodule("base_layer"))
    elif head is overrides.centered_head and head.weight.requires_grad:  # Each pass centers it anew.
        preserved.add(head)
    return preserved | {copy for original, copy in list_saved_copies(model) if original in preserved}


def list_saved_copies(model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Return each module under peft's `modules_to_save`, with the trainable copy that replaces it."""
    return [
        pair
        for wrapper in model.modules()
        if type(wrapper).__name__ == "ModulesToSaveWrapper"
        for pair in zip(
            wrapper.get_submodule("original_module").modules(),
            wrapper.get_submodule("modules_to_save.default").modules(),
            strict=True,
        )
    ]


def find_split_projections(model: nn.Module) -> tuple[nn.Module, ...]:
    """Return the projections whose fp32 weight is a half-precision matrix plus a small update.

    A merged adapter and the fp32 export of a short run are such weights, and rounding restores the matrix.
    """
    return tuple(
        module
        for name, module in model.named_modules()
        if is_projection(module)
        and "lora_" not in name
        and "weight" in dict(module.named_parameters(recurse=False))
        and module.weight.dtype == torch.float32
        and _loses_update(module.weight.detach())
    )


def _loses_update(weight: Tensor) -> bool:
    """Return whether the values cluster around those of a half-precision dtype, without being equal to them.

    With x a value in units of that dtype's spacing, the mean of cos 2πx is 0 if rounding is unbiased. For a
    Gaussian update, it is about half of the fraction that rounding removes.
    """
    bits = weight.flatten()[:_SAMPLE_SIZE].view(torch.int32)
    for spacing in (2**16, 2**13):  # Those of bf16 and fp16, in units of fp32's.
        remainders = bits % spacing
        phases = remainders[remainders != 0] * (2 * math.pi / spacing)
        # For unbiased rounding, 4 / √n is 5.7 standard deviations.
        if len(phases) and phases.cos().mean() > 4 / math.sqrt(len(phases)):
            return True
    return False


def apply_precision_policy(model: Model, policy: PrecisionPolicy, overrides: Fp32Overrides) -> None:
    """Cast the language model. A vision or audio tower never runs, and is exported as it is stored."""
    preserved = find_preserved_modules(model, overrides)
    roots = [get_text_backbone(model), get_output_head(model)] if is_multimodal(model) else [model]
    for module in nn.ModuleList(roots).modules():
        for name, _ in list(module.named_parameters(recurse=False)):
            cast_parameter(module, name, policy.get_dtype(module, name, module in preserved), overrides)


def cast_parameter(module: nn.Module, name: str, dtype: torch.dtype, overrides: Fp32Overrides) -> None:
    """Store a parameter in `dtype`. A head that needs centering is centered before it is rounded."""
    parameter = module.get_parameter(name)
    if dtype == torch.float32 or not parameter.is_floating_point():
        parameter.data = parameter.data.to(dtype)
        return
    if module is overrides.centered_head:
        values = CenterAndRound.apply(parameter.float(), dtype)
    else:
        values = parameter.to(dtype)
    # A new parameter, since a head may share its weight with the embedding, which is fp32.
    setattr(module, name, nn.Parameter(values, requires_grad=False))


@contextmanager
def emulate_fp32(model: nn.Module) -> Iterator[None]:
    """Run as the fp32 model would, upcasting one layer's parameters at a time."""
    with ExitStack() as stack:
        matmul = torch.backends.cuda.matmul  # Many scripts allow TF32, which has half precision's mantissa.
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "ieee"
        for module in model.modules():
            if any(parameter.dtype != torch.float32 for parameter in module.parameters(recurse=False)):
                # Without checkpointing, the backward pass would keep every upcast parameter.
                forward = partial(checkpoint, partial(_call_in_fp32, module), use_reentrant=False)
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
        yield


def _call_in_fp32(module: nn.Module, *args: object, **kwargs: object) -> object:
    upcast = {
        name: parameter.detach().float()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.is_floating_point()
    }
    with substitute_parameters(module, upcast):
        return type(module).forward(module, *args, **kwargs)

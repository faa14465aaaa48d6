"""Replacement forward methods. `install_forwards` is the only function that assigns them to layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
lazy from peft.tuners.lora import Linear as LoraLinear
lazy from peft.tuners.lora import LoraLayer

from ..distributed.device import DeviceContext, get_autocast_dtype
from ..kernels import mixed_linear
from ..kernels.layers import CenterAndRound, Fp32Linear, RoundedRMSNorm, is_faster_with_onednn
from ..kernels.split_linear import SplitLinear
from .adapters import compute_row_norms, is_plain_lora
from .precision import Fp32Overrides, list_saved_copies
from .quantization import QuantizedLinear, is_quantized

# These compute weight × x / rms(x), and under these names their output goes to projections alone.
_PLAIN_NORM_CLASSES = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")
_PRE_PROJECTION_NORMS = ("input_layernorm", "post_attention_layernorm")
# For a weight with fewer elements, the overhead of a Python autograd function exceeds the speedup.
MIN_ONEDNN_WEIGHT_SIZE = 2**16
Forward = Callable[..., Any]


def install_forwards(model: nn.Module, overrides: Fp32Overrides) -> None:
    """Give each known layer a forward method that computes the same in fewer passes, or more precisely."""
    forwards: dict[nn.Module, Forward] = {}
    for name, module in model.named_modules():
        class_name = type(module).__name__
        if type(module) is nn.Linear or class_name == "Conv1D":
            forwards.setdefault(module, run_projection)
        elif class_name == "NewGELUActivation":
            forwards[module] = _run_gelu
        elif class_name in _PLAIN_NORM_CLASSES and name.endswith(_PRE_PROJECTION_NORMS):
            if not overrides.attention_modules:  # Attention that runs in fp32 needs its input unrounded.
                forwards[module] = _run_rms_norm
        elif class_name == "Linear" and hasattr(module, "lora_A"):
            if is_plain_lora(module):
                forwards[module] = _run_lora
                forwards[module.get_submodule("lora_B.default")] = _run_lora_output
            elif module.use_dora == {"default": True}:
                forwards[module] = _run_dora
        elif class_name == "ParamWrapper" and list(module.lora_A) == ["default"]:
            forwards[module] = _run_parameter_lora
    forwards |= dict.fromkeys(overrides.split_projections, _run_split_projection)
    for attention, (input_layers, output_layers) in overrides.attention_modules.items():
        forwards[attention] = _run_fp32_attention
        # A quantized layer computes in the dtype of its input.
        forwards |= {layer: _run_attention_input for layer in input_layers if not is_quantized(layer)}
        forwards |= dict.fromkeys(output_layers, _run_attention_output)
    if overrides.centered_head:
        forwards[overrides.centered_head] = _run_centered_head
    forwards |= {
        copy: forwards[original] for original, copy in list_saved_copies(model) if original in forwards
    }
    for module, forward in forwards.items():
        module.forward = partial(forward, module)


def _run_fp32_projection(layer: Any, inputs: Tensor, backward_dtype: torch.dtype) -> Tensor:
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    return Fp32Linear.apply(inputs, weight, layer.bias, backward_dtype)


def run_projection(layer: Any, inputs: Tensor) -> Tensor:
    if isinstance(layer, QuantizedLinear):
        return QuantizedLinear.forward(layer, inputs)
    dtype, weight = get_autocast_dtype(inputs.device), layer.weight
    if dtype and weight.requires_grad and weight.dtype == torch.float32 and mixed_linear.is_supported(weight):
        weight = weight if isinstance(layer, nn.Linear) else weight.T
        return mixed_linear.MixedLinear.apply(inputs, weight, layer.bias, dtype)
    is_fp32 = inputs.dtype == weight.dtype == torch.float32 and not dtype
    if is_fp32 and is_faster_with_onednn(inputs) and layer.weight.numel() >= MIN_ONEDNN_WEIGHT_SIZE:
        return _run_fp32_projection(layer, inputs, torch.float32)
    return type(layer).forward(layer, inputs)


def _run_split_projection(layer: Any, inputs: Tensor) -> Tensor:
    dtype = get_autocast_dtype(inputs.device)
    if not dtype or layer.weight.dtype != torch.float32:
        return run_projection(layer, inputs)
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    outputs = SplitLinear.apply(inputs.flatten(0, -2), weight, layer.bias, dtype)
    return outputs if inputs.ndim == 2 else outputs.unflatten(0, inputs.shape[:-1])


def _run_gelu(layer: nn.Module, inputs: Tensor) -> Tensor:
    """GPT-2's implementation evaluates the formula in eight elementwise passes."""
    return F.gelu(inputs, approximate="tanh")


def _run_rms_norm(layer: Any, inputs: Tensor) -> Tensor:
    dtype = get_autocast_dtype(inputs.device)
    if not dtype or not inputs.dtype == layer.weight.dtype == torch.float32:
        return type(layer).forward(layer, inputs)
    if inputs.is_cpu and not torch.compiler.is_compiling():
        return RoundedRMSNorm.apply(inputs, layer.weight, layer.variance_epsilon, dtype)
    return F.rms_norm(inputs, layer.weight.shape, layer.weight, layer.variance_epsilon).to(dtype)


def _is_adapter_active(layer: LoraLayer) -> bool:
    return not (layer.merged or layer.disable_adapters) and layer.active_adapters == ["default"]


def _run_lora(layer: LoraLinear, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
    """peft's implementation casts the input to fp32 and back, and makes two more passes over the output."""
    if args or kwargs or not _is_adapter_active(layer):
        return type(layer).forward(layer, inputs, *args, **kwargs)
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    rows = inputs.flatten(0, -2).to(get_autocast_dtype(inputs.device) or down.weight.dtype)
    low_rank = down(layer.lora_dropout["default"](rows)) * layer.scaling["default"]
    return up(low_rank, layer.base_layer(rows)).unflatten(0, inputs.shape[:-1])


def _run_lora_output(layer: nn.Linear, low_rank: Tensor, base_output: Tensor | None = None) -> Tensor:
    if base_output is None:
        return F.linear(low_rank, layer.weight)
    return base_output.addmm_(low_rank.to(base_output.dtype), layer.weight.to(base_output.dtype).T)


def _run_dora(layer: LoraLinear, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
    """peft's implementation computes the norms in half precision, and skips dropout in evaluation mode."""
    if args or kwargs or not _is_adapter_active(layer):
        return type(layer).forward(layer, inputs, *args, **kwargs)
    base_layer, dropout = layer.base_layer, layer.lora_dropout["default"]
    row_scales = layer.lora_magnitude_vector["default"].weight / compute_row_norms(layer)
    outputs, adapter_inputs = base_layer(inputs), dropout(inputs)
    projected = base_layer(adapter_inputs) if dropout.training else outputs
    if base_layer.bias is not None:
        projected = projected - base_layer.bias
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    adapter_inputs = adapter_inputs.to(get_autocast_dtype(inputs.device) or down.weight.dtype)
    update = up(down(adapter_inputs)) * layer.scaling["default"]
    return (outputs + (row_scales - 1) * projected + row_scales * update).to(outputs.dtype)


def _run_parameter_lora(layer: Any, *args: object, **kwargs: object) -> object:
    """peft's implementation creates a class in every call, so the compiler could never reuse a graph."""
    base_layer, parameters = layer.get_base_layer(), {}
    while layer is not base_layer:  # Each adapted parameter has a wrapper of its own.
        if _is_adapter_active(layer):
            parameters[layer.parameter_name] = layer.get_param() + layer.get_delta_weight("default")
        layer = layer.base_layer
    return functional_call(base_layer, parameters, args, kwargs)


def _run_centered_head(head: nn.Linear, hidden_states: Tensor) -> Tensor:
    """A frozen head in half precision was centered when it was rounded."""
    dtype = get_autocast_dtype(hidden_states.device)
    if head.weight.dtype == torch.float32 and dtype:
        return F.linear(hidden_states, CenterAndRound.apply(head.weight, dtype), head.bias)
    return run_projection(head, hidden_states)


def _run_fp32_attention(attention: nn.Module, *args: object, **kwargs: object) -> object:
    """Run an attention module with its queries, keys and scores in fp32."""
    device = next(attention.parameters()).device
    # The disabled context carries the outer dtype to the projections. An attribute would not compile.
    with torch.autocast(device.type, get_autocast_dtype(device) or torch.float32, enabled=False):
        upcast_kwargs = {name: _upcast(value) for name, value in kwargs.items()}
        return type(attention).forward(attention, *map(_upcast, args), **upcast_kwargs)


def _run_attention_input(layer: Any, inputs: Tensor) -> Tensor:
    """Queries and keys need fp32, but their gradients do not."""
    return _run_fp32_projection(layer, inputs, torch.get_autocast_dtype(inputs.device.type))


def _run_attention_output(layer: nn.Module, inputs: Tensor) -> Tensor:
    with DeviceContext(inputs.device, torch.get_autocast_dtype(inputs.device.type)).autocast():
        return run_projection(layer, inputs)


def _upcast(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

"""Frozen 4-bit projections (QLoRA), and checkpoints that are stored quantized."""

import logging
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from bitsandbytes.functional import QuantState, dequantize_blockwise, quantize_4bit
lazy from transformers import FineGrainedFP8Config, Mxfp4Config, PreTrainedConfig, PreTrainedModel
lazy from transformers.pytorch_utils import Conv1D

from ..distributed.device import get_autocast_dtype
from ..errors import require, require_choice
from ..internals.transformers import stays_in_fp32
from ..kernels.quantized_linear import multiply_quantized
from .architecture import Model, get_text_backbone, is_projection

# "none" overrides the quantization that an adapter's export records.
Quantization = Literal["nf4", "none"]
# In an adapter's export: the arguments of the `BitsAndBytesConfig` with which its base model was loaded.
QUANTIZATION_FILE = "base_quantization_config.json"
NF4_CONFIG = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_READABLE_METHODS = ("bitsandbytes", "fp8", "mxfp4")


class WeightFormat(NamedTuple):
    """How to decode a 4-bit weight. bitsandbytes rounds it to `dtype`, that of the original weight."""

    block_size: int
    quant_type: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class QuantizedLinear(nn.Linear):
    """A frozen linear layer that computes what bitsandbytes' `Linear4bit` does.

    Its state is plain parameters, so hashing, checkpoints and the compiler need no special case. `Linear4bit`
    also repacks its weight for inference on some CPUs, after which it has no backward pass.

    Attributes:
        codes: Two 4-bit values in each byte.
        scales: The largest magnitude in each block of the weight.
        down, up: If set, the [rank, in] and [out, rank] factors of a term that is added to the weight.
    """

    down: nn.Parameter
    up: nn.Parameter | None

    def __init__(self, codes: Tensor, state: QuantState, bias: Tensor | None, was_conv1d: bool) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = state.shape
        self.format = WeightFormat(state.blocksize, state.quant_type, tuple(state.shape), state.dtype)
        self.was_conv1d = was_conv1d
        scales = state.absmax
        if state.nested:  # Double quantization.
            scales = dequantize_blockwise(scales, state.state2) + state.offset
        self.codes = nn.Parameter(codes.view(torch.uint8), requires_grad=False)
        self.scales = nn.Parameter(scales.float(), requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), False))
        self.register_parameter("down", None)
        self.register_parameter("up", None)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantized [out, in] weight, which is computed on each access."""
        weight = torch.ops.bitsandbytes.dequantize_4bit(self.codes, self.scales, *self.format)
        return weight if self.up is None else weight.float().addmm_(self.up, self.down)

    def add_low_rank_term(self, down: Tensor, up: Tensor) -> None:
        """Add `up @ down` to the weight exactly. Quantizing the sum would round most of the term away."""
        if self.up is not None:
            down, up = torch.cat([self.down, down]), torch.cat([self.up, up], dim=1)
        self.down, self.up = (nn.Parameter(factor.detach().float(), False) for factor in (down, up))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(get_autocast_dtype(inputs.device) or inputs.dtype)
        outputs = multiply_quantized(inputs, self.codes, self.scales, *self.format, True)
        if self.bias is not None:
            outputs = outputs + self.bias.to(outputs.dtype)
        return outputs if self.up is None else outputs + F.linear(F.linear(inputs, self.down), self.up)

    def dequantize(self) -> nn.Module:
        """Return the equivalent layer of the original class."""
        with torch.device("meta"):
            if self.was_conv1d:
                layer = Conv1D(self.out_features, self.in_features)
            else:
                layer = nn.Linear(self.in_features, self.out_features)
        weight = self.weight.T.contiguous() if self.was_conv1d else self.weight
        layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), self.bias
        return layer


@cache
def import_bitsandbytes() -> bool:
    """Return whether bitsandbytes is installed, and if so import it, which registers its operators.

    On a CPU with bf16 instructions, that import would download a kernel from the hub and run it. peft imports
    bitsandbytes whenever it is installed, so this must run first.
    """
    if not find_spec("bitsandbytes"):
        return False
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would report the failure.
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
    return True


def check_quantization(name: str, config: PreTrainedConfig, quantization: Quantization | None) -> None:
    """Raise unless the model `name` can be loaded with this value of `--model.quantization`."""
    require_choice("--model.quantization", quantization or "none", get_args(Quantization))
    method = get_stored_method(config)
    require(
        method is None or method in _READABLE_METHODS,
        f"{name} is quantized with {method}, and only {', '.join(_READABLE_METHODS)} checkpoints can be "
        "loaded; use the unquantized model with --model.quantization nf4",
    )
    require(
        not method or quantization != "nf4" or keeps_quantized_layers(config, None),
        f"--model.quantization nf4 needs an unquantized model, but {name} is quantized with {method}",
    )
    if method == "bitsandbytes" or quantization == "nf4":
        subject = f"the quantized checkpoint {name}" if method else "--model.quantization nf4"
        require(
            find_spec("bitsandbytes"),
            f"{subject} needs bitsandbytes: pip install 'rdpo-lightning[quantization]'",
        )


def get_stored_method(config: PreTrainedConfig) -> str | None:
    """Return the `quant_method` of a checkpoint that is stored quantized."""
    stored = getattr(config, "quantization_config", None)
    return stored.get("quant_method", "bitsandbytes") if stored else None


def keeps_quantized_layers(config: PreTrainedConfig, quantization: Quantization | None) -> bool:
    """Return whether the loaded model has 4-bit layers, so that only an adapter can be trained on it."""
    stored = getattr(config, "quantization_config", None) or {}
    return quantization == "nf4" or bool(stored.get("load_in_4bit"))


def get_quantized_load_options(config: PreTrainedConfig) -> dict[str, object]:
    """Return `from_pretrained`'s options for a quantized checkpoint. FP8 and MXFP4 have no backward pass."""
    match get_stored_method(config):
        case "bitsandbytes":
            import_bitsandbytes()
            return {"device_map": {"": torch.get_default_device()}}
        case "fp8":
            return {"quantization_config": FineGrainedFP8Config(dequantize=True)}
        case "mxfp4":
            return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {}


def convert_bitsandbytes_layers(model: PreTrainedModel) -> None:
    """Replace a loaded checkpoint's 4-bit layers with `QuantizedLinear`, and dequantize its 8-bit layers."""
    if getattr(model, "is_loaded_in_8bit", False):
        model.dequantize()
        model.requires_grad_(True).is_loaded_in_8bit = False
    elif getattr(model, "is_loaded_in_4bit", False):
        for name, layer in list(model.named_modules()):
            if type(layer).__name__ == "Linear4bit":
                was_conv1d = layer.source_cls is Conv1D
                state = layer.weight.quant_state
                model.set_submodule(name, QuantizedLinear(layer.weight.data, state, layer.bias, was_conv1d))
        model.hf_quantizer.remove_quantization_config(model)
        model.is_loaded_in_4bit = False


def load_quantized(load: Callable[[], PreTrainedModel], quantization: Quantization | None) -> PreTrainedModel:
    """Return the model that `load` returns, quantized before it reaches torch's default device.

    It is quantized on the CPU, so that its values and its hash do not depend on the device.
    """
    if quantization != "nf4":
        return load()
    with torch.device("cpu"):
        model = load()
        if not is_quantized(model):
            _quantize_projections(model)
    return model.to(torch.get_default_device())


def _quantize_projections(model: PreTrainedModel) -> None:
    """Give the text backbone's projections the values that transformers gives them with `NF4_CONFIG`."""
    import_bitsandbytes()
    backbone = get_text_backbone(model)
    for name in [name for name, layer in backbone.named_modules() if is_projection(layer)]:
        layer = backbone.get_submodule(name)
        if type(layer) in (nn.Linear, Conv1D) and not stays_in_fp32(model, name, torch.float16):
            was_conv1d = type(layer) is Conv1D
            weight = layer.weight.detach().T.contiguous() if was_conv1d else layer.weight.detach()
            codes, state = quantize_4bit(weight, quant_type="nf4")
            backbone.set_submodule(name, QuantizedLinear(codes, state, layer.bias, was_conv1d))


def dequantize_model(model: Model) -> Model:
    """Replace each quantized layer, those under an adapter included, with a plain one of the same values."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            plain_layer = layer.dequantize()
            model.set_submodule(name, plain_layer)
            if name.endswith(".base_layer"):
                model.get_submodule(name.removesuffix(".base_layer")).fan_in_fan_out = layer.was_conv1d
    return model


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, QuantizedLinear) for module in model.modules())

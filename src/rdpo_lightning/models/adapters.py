"""Adding, loading and merging low-rank adapters."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch
from torch import Tensor, nn
lazy from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
lazy from peft.tuners.lora import LoraLayer
lazy from transformers import PreTrainedModel

from ..distributed.device import get_autocast_dtype
from ..errors import InputError, require
from .architecture import (
    Model,
    get_output_head,
    get_text_backbone,
    is_multimodal,
    is_projection,
    is_reward_model,
)
from .lora import ALL_LINEAR, PEFT_NAMES
from .lora import Lora as Lora
from .precision import list_saved_copies
from .quantization import QuantizedLinear, import_bitsandbytes, is_quantized
from .text_only import build_key_mapping

# peft maps these names of single experts' layers to the parameters that hold all experts.
_EXPERT_LAYER_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


@contextmanager
def ignore_tied_layer_warning() -> Iterator[None]:
    """peft warns that an adapter on a tied layer may merge wrongly, which `merge_adapter` prevents."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        yield


def add_adapter(model: PreTrainedModel, lora: Lora) -> PeftModel:
    """Adapt the language model, and no vision or audio tower. Until it is trained, no output changes."""
    import_bitsandbytes()
    language_modules = _get_language_modules(model)
    options = {PEFT_NAMES.get(name, name): value for name, value in asdict(lora).items() if value is not None}
    options |= {
        "target_modules": _resolve_targets(language_modules, lora),
        "exclude_modules": _build_exclusion_pattern(model, lora),
        "modules_to_save": _resolve_saved_modules(model, language_modules, lora),
        "fan_in_fan_out": any(type(layer).__name__ == "Conv1D" for layer in language_modules.values()),
        "task_type": None if is_reward_model(model) else "CAUSAL_LM",
    }
    try:
        # Random values come from the CPU, so a seed gives the same on any device.
        with torch.device("cpu"), ignore_tied_layer_warning():
            adapted_model = get_peft_model(model, LoraConfig(**options))
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"cannot add LoRA to {lora.targets or options['target_modules']}: {cause}"
        ) from error
    for layer in adapted_model.modules():
        if isinstance(layer, LoraLayer):
            _reset_in_fp32(layer, lora)
    if is_reward_model(model):
        model.score.requires_grad_(True)
    return adapted_model


def load_adapter(model: PreTrainedModel, name: str) -> PeftModel:
    """Attach a stored adapter. If it holds embeddings, the vocabulary is first resized to theirs."""
    import_bitsandbytes()
    embeddings = {model.get_input_embeddings(), model.get_output_embeddings()}
    layer_names = "|".join(
        key.rpartition(".")[2] for key, layer in model.named_modules() if layer in embeddings
    )
    pattern = rf".*\.({layer_names})(\.base_layer|\.token_adapter\.base_layer)?\.weight"
    key_mapping = build_key_mapping(model) or None
    tensors = load_peft_weights(name, "cpu", key_mapping=key_mapping)
    stored = [tensor for key, tensor in tensors.items() if re.fullmatch(pattern, key)]
    if stored:
        resize_vocabulary(model, len(stored[0]))
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            # Loading would round the stored values to the base model's dtype.
            layer.to(torch.promote_types(layer.weight.dtype, stored[0].dtype))
    with ignore_tied_layer_warning():
        adapted_model = PeftModel.from_pretrained(
            model, name, is_trainable=True, torch_device="cpu", key_mapping=key_mapping
        )
    if copies := list_saved_copies(adapted_model):  # Loading has rounded these likewise.
        nn.ModuleList(copy for _, copy in copies).float()
        set_peft_model_state_dict(adapted_model, tensors)
    return adapted_model


def resize_vocabulary(model: PreTrainedModel, size: int) -> None:
    """Give each new token the mean row. transformers' random rows would change the model's hash."""
    original_size = len(model.get_input_embeddings().weight)
    if size != original_size:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[original_size:] = layer.weight.data[:original_size].mean(0)


def merge_adapter(model: Model) -> PreTrainedModel:
    """Return the model with any adapter merged into fp32 copies of the adapted layers' parameters.

    A quantized layer stays quantized and keeps the adapter as a frozen term, except under DoRA.
    An adapter on an embedding does not apply to a head that is tied to it, or vice versa, so they are untied.
    """
    if not hasattr(model, "merge_and_unload"):
        return model
    _merge_into_quantized_layers(model)
    adapted_layers = [layer for layer in model.modules() if hasattr(layer, "base_layer")]
    for base_layer in dict.fromkeys(layer.get_base_layer() for layer in adapted_layers):
        _merge_into_copy(
            base_layer, [layer for layer in adapted_layers if layer.get_base_layer() is base_layer]
        )
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(layer in adapted_layers or hasattr(layer, "modules_to_save") for layer in embeddings):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        merged_model = model.merge_and_unload()
    vars(merged_model).pop("peft_config", None)
    return merged_model


def is_plain_lora(layer: LoraLayer) -> bool:
    """Return whether a linear layer's adapter adds B A x, and nothing else."""
    return (
        list(layer.lora_A) == ["default"] and not layer.lora_variant and layer.lora_B["default"].bias is None
    )


@torch.no_grad()
def compute_row_norms(layer: LoraLayer) -> Tensor:
    """Return the [out] fp32 norms of the rows of W + scaling × B A, by which DoRA divides."""
    weight = layer.get_base_layer().weight
    if layer.lora_magnitude_vector["default"].fan_in_fan_out:
        weight = weight.T
    if layer.lora_A:
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    else:
        down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    if dtype := get_autocast_dtype(weight.device):  # The forward pass uses these rounded factors.
        down, up = down.to(dtype), up.to(dtype)
    with torch.autocast(weight.device.type, enabled=False):
        return torch.addmm(weight.float(), up.float(), down.float(), alpha=layer.scaling["default"]).norm(
            dim=1
        )


def _merge_into_copy(base_layer: nn.Module, adapted_layers: list[LoraLayer]) -> None:
    """Registration hooks see the merged values, so they can move one layer out of memory before the next."""
    for name, parameter in list(base_layer.named_parameters(recurse=False)):
        if parameter.is_floating_point():
            setattr(base_layer, name, nn.Parameter(parameter.detach(), parameter.requires_grad))
            base_layer.get_parameter(name).data = parameter.detach().to(torch.float32, copy=True)
    for layer in adapted_layers:
        layer.float().merge()
    for name, parameter in list(base_layer.named_parameters(recurse=False)):
        base_layer.register_parameter(name, parameter)


def _merge_into_quantized_layers(model: PeftModel) -> None:
    for name, layer in list(model.named_modules()):
        base_layer = getattr(layer, "base_layer", None)
        if not isinstance(base_layer, QuantizedLinear):
            continue
        if is_plain_lora(layer):
            up = layer.lora_B["default"].weight * layer.scaling["default"]
            base_layer.add_low_rank_term(layer.lora_A["default"].weight, up)
            model.set_submodule(name, base_layer)
        else:
            layer.base_layer, layer.fan_in_fan_out = base_layer.dequantize(), base_layer.was_conv1d


def _reset_in_fp32(layer: LoraLayer, lora: Lora) -> None:
    """peft has rounded the initial values to the base layer's dtype."""
    device = next(layer.parameters()).device
    adapter_layers = nn.ModuleList(getattr(layer, name) for name in layer.adapter_layer_names).cpu().float()
    layer.reset_lora_parameters("default", lora.init_lora_weights)
    adapter_layers.to(device)
    if lora.use_dora:
        layer.lora_magnitude_vector["default"].weight.data = compute_row_norms(layer)


def _get_language_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    modules = {*get_text_backbone(model).modules(), get_output_head(model)}
    return {name: module for name, module in model.named_modules() if module in modules}


def _has_suffix(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def _resolve_targets(modules: dict[str, nn.Module], lora: Lora) -> list[str] | str:
    """Return peft's `target_modules`. peft itself ignores a name that matches nothing."""
    parameters = {
        f"{module_name}.{name}": parameter
        for module_name, module in modules.items()
        for name, parameter in module.named_parameters(recurse=False)
    }
    for target in lora.target_parameters or []:
        exists = any(_has_suffix(name, target) for name in parameters)
        require(exists, f"--model.lora.target_parameters: the model has no parameter named {target!r}")
    if lora.targets == ALL_LINEAR:
        return ALL_LINEAR
    if isinstance(lora.targets, str):
        # In a mixture of experts, peft would reduce the expression to the last part of each matching name.
        targets = [
            name for name in modules if re.fullmatch(lora.targets, name) or _has_suffix(name, lora.targets)
        ]
        example = [name for name, module in modules.items() if is_projection(module)][0]
        require(
            targets,
            f"--model.lora.targets {lora.targets!r} matches no layer's full name, such as {example!r}",
        )
        return targets
    if lora.targets is None:
        targets = _find_attention_projections([name for name in modules if is_projection(modules[name])])
    else:
        targets = lora.targets
    require(
        targets or lora.target_parameters,
        "LoRA has no layer to train in this model; name some with --model.lora.targets",
    )
    has_experts = any(parameter.ndim == 3 and "experts" in name for name, parameter in parameters.items())
    for target in targets:
        exists = any(_has_suffix(name, target) for name in modules)
        require(
            exists or (has_experts and target in _EXPERT_LAYER_NAMES),
            f"--model.lora.targets: the model has no layer named {target!r}",
        )
    return targets


def _find_attention_projections(names: list[str]) -> list[str]:
    """Return names with their parent's, since GPT-2's `c_proj` is in both the attention and the MLP."""
    matches = (re.search(r"\w*(attn|attention)\w*\.\w+$", name, re.IGNORECASE) for name in names)
    return sorted({match.group() for match in matches if match})


def _build_exclusion_pattern(model: PreTrainedModel, lora: Lora) -> str | None:
    """Return peft's `exclude_modules`. It is saved, so loading the export leaves the towers out too."""
    if isinstance(lora.exclude_modules, str):
        patterns = [lora.exclude_modules]
    else:
        patterns = [rf"(.*\.)?{re.escape(name)}" for name in lora.exclude_modules or []]
    if is_multimodal(model):
        roots = (get_text_backbone(model), get_output_head(model))
        prefixes = "|".join(re.escape(name) for name, module in model.named_modules() if module in roots)
        patterns.append(rf"(?!({prefixes})(\.|$)).*")
    if is_reward_model(model) and lora.targets == ALL_LINEAR:
        patterns.append("score")
    return "|".join(patterns) or None


def _resolve_saved_modules(
    model: PreTrainedModel, modules: dict[str, nn.Module], lora: Lora
) -> list[str] | None:
    """Return peft's `modules_to_save`. A reward model's head is always trained, and needs no copy."""
    saved_names = []
    for suffix in lora.modules_to_save or []:
        names = [name for name in modules if _has_suffix(name, suffix)]
        require(names, f"--model.lora.modules_to_save: the model has no module named {suffix!r}")
        require(
            not any(is_quantized(modules[name]) for name in names),
            f"--model.lora.modules_to_save: {suffix!r} is quantized, so it cannot be trained in full",
        )
        if names != ["score"]:
            saved_names += names if is_multimodal(model) else [suffix]
    return saved_names or None

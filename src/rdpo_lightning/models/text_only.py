"""Multimodal models that `AutoModelForCausalLM` loads without their other modalities, as it does Qwen3.5.

That text-only class names its parameters differently. Version 0.5.0 trained it, and other trainers do.
"""

import re
from collections.abc import Mapping

lazy from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from .architecture import (
    Model,
    get_output_head,
    get_text_backbone,
    is_multimodal,
    is_reward_model,
    unwrap_peft_model,
)


def extends_causal_lm(model: Model) -> bool:
    """Return whether this language model has submodels that `AutoModelForCausalLM` would not load."""
    model = unwrap_peft_model(model)
    if not is_multimodal(model) or is_reward_model(model) or model.is_remote_code():
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is not type(model)


def build_key_mapping(model: Model) -> dict[str, str]:
    """Return regular expressions for the text-only class's parameter names, with their replacements."""
    if not extends_causal_lm(model):
        return {}
    names = {module: name for name, module in unwrap_peft_model(model).named_modules()}
    backbone = get_text_backbone(model)
    child_names = "|".join(name for name, _ in backbone.named_children())
    return {rf"^model(?=\.({child_names})\.)": names[backbone], "^lm_head": names[get_output_head(model)]}


def rename_text_only_keys[T](values: Mapping[str, T], model: Model) -> Mapping[str, T]:
    """Rename the keys of a module's state dict to those of `model`. No value is read unless a key changes."""
    key_mapping = build_key_mapping(model)

    def rename_key(key: str) -> str:
        name = key.removeprefix("policy.model.").removeprefix("base_model.model.")
        prefix = key.removesuffix(name)
        for pattern, replacement in key_mapping.items():
            name = re.sub(pattern, replacement, name)
        return prefix + name

    if all(rename_key(key) == key for key in values):
        return values
    return {rename_key(key): values[key] for key in values}

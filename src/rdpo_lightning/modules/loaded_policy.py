"""A policy that the caller has already loaded.

The reference, other processes and `rdpo export` all load the initial model again, so it needs a location.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import nn
lazy from peft import PeftModel
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.word_tokenizer import hash_tokenizer
from ..errors import InputError, require
from ..internals.transformers import serialize_config_without_path
from ..models.architecture import Model
from ..models.loader import ModelLoader, hash_parameters
from ..storage.cache import Cache

log = logging.getLogger(__name__)
# Scripts often set these, and none affects a log-probability.
_IGNORED_CONFIG_FIELDS = ("dtype", "use_cache", "pad_token_id")


class PolicyLocation(NamedTuple):
    """A hub name or directory.

    Attributes:
        is_cached: Whether it is a copy in the cache, on which an export must not depend.
    """

    name: str | Path
    is_cached: bool = False


def locate_policy(
    policy: str | Path | nn.Module, tokenizer: object, cache: Cache, trust_remote_code: bool
) -> PolicyLocation:
    """Return where a loaded model came from if it is unchanged, and otherwise save it in the cache."""
    if not isinstance(policy, nn.Module):
        require(
            tokenizer is None,
            f"`tokenizer` needs a loaded model as the policy, got {str(policy)!r}, which has its own",
        )
        return PolicyLocation(policy)
    is_adapter = isinstance(policy, PeftModel)
    require(
        is_adapter or (isinstance(policy, PreTrainedModel) and policy.__module__.startswith("transformers")),
        f"policy must be a name, a directory, or a transformers or peft model, got {type(policy).__name__}",
    )
    if tokenizer is None:
        require(policy.name_or_path, "a policy that was not loaded by from_pretrained needs `tokenizer`")
        tokenizer = ModelLoader(str(policy.name_or_path), trust_remote_code).load_tokenizer()
    require(
        isinstance(tokenizer, PreTrainedTokenizerBase),
        f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}",
    )
    require(
        not getattr(policy, "is_quantized", False),
        'a loaded policy must not be quantized; pass its name or directory, with quantization="nf4"',
    )
    is_trainable = {parameter.requires_grad for parameter in policy.parameters()}
    require(
        is_adapter or len(is_trainable) == 1,
        "some of the policy's parameters have requires_grad=False, which would be ignored; "
        "to train a part of it, pass lora=Lora(modules_to_save=[...])",
    )
    parameter_hash = hash_parameters(policy)
    if not is_adapter and _matches_source(policy, parameter_hash, tokenizer, trust_remote_code):
        return PolicyLocation(str(policy.name_or_path))
    directory = _save_in_cache(policy, parameter_hash, tokenizer, cache)
    if is_adapter:  # Only the adapter was saved.
        loader = ModelLoader(directory, trust_remote_code)
        require(
            _matches_model(policy, parameter_hash, loader),
            f"the base model of this peft model differs from {policy.name_or_path!r} as it is stored; "
            "pass the base model as the policy, and its LoraConfig as `lora`",
        )
    return PolicyLocation(directory, is_cached=not is_adapter)


def _matches_source(
    model: Model, parameter_hash: str, tokenizer: PreTrainedTokenizerBase, trust_remote_code: bool
) -> bool:
    if not model.name_or_path:
        return False
    with suppress(InputError):  # The source may have been deleted, or have no tokenizer.
        loader = ModelLoader(model.name_or_path, trust_remote_code)
        stored_tokenizer = loader.load_tokenizer()
        if tokenizer.pad_token in stored_tokenizer.all_special_tokens:  # Packed sequences have no padding.
            stored_tokenizer.pad_token = tokenizer.pad_token
        has_same_tokenizer = hash_tokenizer(stored_tokenizer) == hash_tokenizer(tokenizer)
        return has_same_tokenizer and _matches_model(model, parameter_hash, loader)
    return False


def _matches_model(model: Model, parameter_hash: str, loader: ModelLoader) -> bool:
    stored = loader.load_classifier("auto") if loader.is_classifier else loader.load_causal_lm()
    return _describe_config(stored) == _describe_config(model) and hash_parameters(stored) == parameter_hash


def _describe_config(model: Model) -> dict[str, object]:
    return serialize_config_without_path(model.config) | dict.fromkeys(_IGNORED_CONFIG_FIELDS)


def _save_in_cache(
    model: Model, parameter_hash: str, tokenizer: PreTrainedTokenizerBase, cache: Cache
) -> Path:
    def write(directory: Path) -> None:
        log.info("Saving the loaded policy in %s; the run's checkpoints depend on it.", cache.directory)
        model.save_pretrained(str(directory))
        tokenizer.save_pretrained(directory, save_jinja_files=False)  # An entry has no subdirectories.

    adapter_config = model.active_peft_config.to_dict() if isinstance(model, PeftModel) else {}
    key = [
        parameter_hash,
        str(model.dtype),
        model.config.to_json_string(use_diff=False),
        model.can_generate() and model.generation_config.to_json_string(),
        {name: sorted(value) if isinstance(value, set) else value for name, value in adapter_config.items()},
        hash_tokenizer(tokenizer),
    ]
    return cache.load_or_build("policy", key, write, lambda directory: directory)

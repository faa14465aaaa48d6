"""transformers' private API."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
lazy from transformers import PreTrainedConfig, PreTrainedModel
lazy from transformers.core_model_loading import revert_weight_conversion
lazy from transformers.utils import cached_file


def get_attention_name(config: PreTrainedConfig) -> str:
    return config._attn_implementation


@contextmanager
def use_attention(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """Switch the attention function temporarily, so that the model still generates and saves as usual."""
    original_name, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = original_name


def skip_packed_sequence_detection() -> AbstractContextManager[object]:
    """Declare that each row is one sequence. transformers would wait for the device to find that out."""
    return patch("transformers.masking_utils.find_packed_sequence_indices", lambda _position_ids: None)


def serialize_config_without_path(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the config's fields, which are then equal for copies of a model in different directories."""
    return config.to_dict() | {"_name_or_path": None}


def convert_to_stored_layout(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename, split and join tensors as `save_pretrained` does. It stores each expert separately, say."""
    return {key: tensor.contiguous() for key, tensor in revert_weight_conversion(model, tensors).items()}


def stays_in_fp32(model: PreTrainedModel, parameter_name: str, dtype: torch.dtype) -> bool:
    """Return whether `from_pretrained` keeps this parameter in fp32 when it loads the model in `dtype`."""
    return any(re.search(pattern, parameter_name) for pattern in model._get_dtype_plan(dtype))


def find_optional_file(model_name: str, file_name: str) -> str | None:
    """Return the local path of a file in a model's directory or hub repository, or None if it has none."""
    return cached_file(
        model_name,
        file_name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )

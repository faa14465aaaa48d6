"""Writing a transformers model's config and safetensors files, one shard at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
lazy from transformers import PreTrainedModel
lazy from transformers.dynamic_module_utils import custom_object_save

from ..internals.transformers import convert_to_stored_layout, stays_in_fp32
from ..models.file_backed import release_freed_memory

# A shard ends with the transformer block that reaches this size.
SHARD_BYTES = 2 * 2**30
TensorReader = Callable[[str], Tensor]


def write_model_files(
    directory: Path, model: PreTrainedModel, read_tensor: TensorReader, dtype: torch.dtype
) -> None:
    """Write what `save_pretrained` would, with each parameter's values from `read_tensor`, in `dtype`."""
    _write_configs(directory, model, dtype)
    shard_keys: list[list[str]] = []
    total_size = 0
    for shard in _build_shards(model, read_tensor, dtype):
        save_file(shard, directory / f"shard-{len(shard_keys)}", {"format": "pt"})
        shard_keys.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # Before the next one is built.
        release_freed_memory()
    if len(shard_keys) == 1:
        (directory / "shard-0").rename(directory / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, keys in enumerate(shard_keys):
        file_name = f"model-{index + 1:05}-of-{len(shard_keys):05}.safetensors"
        (directory / f"shard-{index}").rename(directory / file_name)
        weight_map |= dict.fromkeys(keys, file_name)
    fields = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(fields, indent=2) + "\n")


def _write_configs(directory: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
    directory.mkdir(exist_ok=True)
    config = deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    for name in config.sub_configs:
        if sub_config := getattr(config, name):
            sub_config.dtype = dtype
    if model.is_remote_code():
        custom_object_save(model, directory, config)
    config.save_pretrained(directory)
    if model.can_generate():
        model.generation_config.save_pretrained(directory)


def _build_shards(
    model: PreTrainedModel, read_tensor: TensorReader, dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    """Yield tensors under their stored keys. A key conversion may need several tensors of one block."""
    parameters = dict(model.named_parameters())  # A tied parameter is listed once.
    buffers = dict(model.named_buffers())
    blocks = defaultdict(list)
    for name in model.state_dict():
        if name in parameters or name in buffers:
            block_name = re.match(r".*?\.\d+\.", name)
            blocks[block_name[0] if block_name else ""].append(name)

    def read_stored_tensor(name: str) -> Tensor:
        if name in buffers:
            return buffers[name].cpu()
        values = read_tensor(name).detach().cpu()
        is_cast = values.is_floating_point() and not stays_in_fp32(model, name, dtype)
        return values.to(dtype) if is_cast else values

    shard: dict[str, Tensor] = {}
    for names in blocks.values():
        shard |= convert_to_stored_layout(model, {name: read_stored_tensor(name) for name in names})
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard

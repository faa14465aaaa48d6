"""Writing a directory that transformers or peft loads, from a run, a checkpoint or an adapter."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor
lazy from huggingface_hub import snapshot_download
lazy from transformers import PreTrainedModel

from ..errors import require, require_choice
from ..internals.transformers import stays_in_fp32
from ..models.adapters import Lora, merge_adapter
from ..models.architecture import Model
from ..models.builder import ModelSpec
from ..models.file_backed import back_parameters_with_files
from ..models.loader import ModelLoader, hash_parameters
from ..models.quantization import NF4_CONFIG, QUANTIZATION_FILE, dequantize_model
from ..models.text_only import rename_text_only_keys
from ..storage.atomic import write_atomically
from ..storage.outputs import check_new_directory
from .chat_settings import copy_processor_files, save_chat_settings, save_reward_settings
from .discovery import find_checkpoint
from .export_dtype import ExportDtype, choose_dtype
from .feature_kappa import CHECKPOINT_KEY as FEATURE_KAPPA_KEY
from .feature_kappa import FeatureKappa
from .files import read_checkpoint
from .metadata import TrainingMetadata
from .model_card import QUANTIZED_BASE_NOTICE, read_summary, summarize_run, write_model_card
from .model_files import TensorReader, write_model_files
from .schema import RunRecord
from .table_export import write_table

log = logging.getLogger(__name__)
_STATE_DICT_PREFIX = "policy.model."
# The files of an adapter's directory that describe the adapter or its base model, and not the merged model.
_UNMERGED_FILE_PATTERNS = [
    *("adapter_*", "model.*", "model-*", "config.json", "README.md", QUANTIZATION_FILE),
    *("*.bin", "*.pt", "*.pth", ".*"),
]


def export_checkpoint(
    ckpt_path: str | Path,
    output: str | Path,
    merge: bool = False,
    policy: str | None = None,
    trust_remote_code: bool = False,
    dtype: ExportDtype = "auto",
) -> None:
    """Convert a checkpoint to a safetensors directory with its tokenizer and a model card.

    Args:
        ckpt_path: A checkpoint; a run's directory, for the checkpoint that `fit` exported; or `best`,
            `last`, `RUN/best` or `RUN/last`.
        output: Write the model to this directory, which must be new or empty.
        merge: Merge the adapter into the parameters, and write a full model.
        policy: Load the model that the run started from at this location, if it has moved.
        trust_remote_code: Run the model's custom code.
        dtype: Store a full model in this dtype. "auto" is the base model's dtype, or float32 if that dtype
            would round the update away.
    """
    require_choice("--dtype", dtype, get_args(ExportDtype))
    require(
        not (Path(ckpt_path).expanduser() / "adapter_config.json").exists(),
        f"--ckpt_path {ckpt_path} is an adapter, not a checkpoint; pass it as --adapter to merge it",
    )
    with _create_output_directory(output) as directory:
        checkpoint = read_checkpoint(find_checkpoint(ckpt_path))
        record, state_dict = RunRecord.read(checkpoint), checkpoint["state_dict"]
        if record.model.task == "table":
            write_table(directory, state_dict["logits"], record.training["beta"])
            return
        loader = ModelLoader(
            policy or str(record.policy_name),
            trust_remote_code,
            quantization=record.model.quantization,
        )
        spec = ModelSpec(loader, record.model.task, Lora(**record.model.lora) if record.model.lora else None)
        require(
            spec.trains_adapter or not merge, "--merge needs an adapter, but this run was full fine-tuning"
        )
        export_run(directory, spec, record, state_dict, checkpoint["global_step"], None, merge, dtype)
        if FEATURE_KAPPA_KEY in checkpoint:
            FeatureKappa(**checkpoint[FEATURE_KAPPA_KEY]).write(directory)


def export_merged_adapter(
    adapter: str | Path,
    output: str | Path,
    policy: str | None = None,
    trust_remote_code: bool = False,
    dtype: ExportDtype = "auto",
) -> None:
    """Merge an adapter, given by directory or hub name, into its base model, and keep its other files.

    `policy` is the location of the base model, if it has moved. The rest is as in `export_checkpoint`.
    """
    require_choice("--dtype", dtype, get_args(ExportDtype))
    with _create_output_directory(output) as directory, back_parameters_with_files(directory.parent):
        loader = ModelLoader(adapter, trust_remote_code, base_name=policy)
        base = loader.base
        require(base, f"--adapter {adapter} is a full model, so there is nothing to merge")
        assert base is not None
        model = merge_adapter(dequantize_model(loader.load_causal_lm()))
        _write_full_model(
            directory, model, model.get_parameter, lambda: _load_parameters(ModelSpec(base)), base, dtype
        )
        loader.load_tokenizer().save_pretrained(directory)
        copy_processor_files(loader, directory)
        source = Path(loader.name)
        if not source.is_dir():
            source = Path(snapshot_download(loader.name, ignore_patterns=_UNMERGED_FILE_PATTERNS))
        for path in source.iterdir():
            if path.is_file() and not any(map(path.match, _UNMERGED_FILE_PATTERNS)):
                shutil.copyfile(path, directory / path.name)
        if metadata := TrainingMetadata.find(loader):
            metadata.write(directory)
        write_model_card(directory, base.name, read_summary(loader.find_file("README.md")), model)


def export_run(
    directory: Path,
    spec: ModelSpec,
    record: RunRecord,
    state_dict: Mapping[str, Tensor],
    step_count: int,
    live_model: Model | None,
    merge: bool = False,
    dtype: ExportDtype = "auto",
) -> None:
    """Export the trainable parameters in a module's `state_dict`, whose values are read one at a time.

    Args:
        live_model: The run's model, unless it is sharded. It is not changed, and its trainable values are
            not read. It saves loading and hashing the initial model, except for a merge, since its frozen
            parameters may have been rounded.
    """
    assert record.metadata is not None
    merges = merge or spec.exports_merged_adapter
    keeps_adapter = spec.trains_adapter and not merges
    require(
        dtype == "auto" or not keeps_adapter,
        f"--dtype {dtype} needs --merge true, since an adapter is always exported in float32",
    )
    directory.mkdir(exist_ok=True)
    base, formatting = spec.loader.base or spec.loader, record.metadata.formatting
    with back_parameters_with_files(directory):
        model = _load_verified_model(spec, record) if live_model is None or merges else live_model
        state_dict = rename_text_only_keys(state_dict, model)
        if keeps_adapter:
            model = model if model is live_model else spec.attach_adapters(model)
            _write_adapter(directory, model, state_dict, is_new=spec.lora is not None)
            if spec.loader.quantization == "nf4":
                (directory / QUANTIZATION_FILE).write_text(json.dumps(NF4_CONFIG, indent=2) + "\n")
                log.info("%s The export's README.md shows how to load it.", QUANTIZED_BASE_NOTICE)
        else:
            model = dequantize_model(model)
            _write_trained_model(directory, spec, model, model is live_model, state_dict, dtype)
        if spec.task == "reward":
            save_reward_settings(spec.loader, formatting, directory)
        else:
            save_chat_settings(spec.loader, model, formatting, directory)
    copy_processor_files(spec.loader, directory)
    record.metadata.write(directory)
    write_model_card(directory, base.name, summarize_run(record, step_count), model)


@contextmanager
def _create_output_directory(output: str | Path) -> Iterator[Path]:
    output = Path(output).expanduser()
    check_new_directory(output)
    with write_atomically(output.resolve()) as directory:
        yield directory


def _load_verified_model(spec: ModelSpec, record: RunRecord) -> Model:
    model = spec.load_initial_model()
    require(
        hash_parameters(model) == record.model.initial_parameter_hash,
        f"{spec.loader.name} is not the model that the run started from; pass that model as --policy",
    )
    return model


def _get_parameters(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in model.named_parameters(remove_duplicate=False)}


def _load_parameters(spec: ModelSpec) -> dict[str, Tensor]:
    """Return the initial model's parameters, with any stored adapter merged."""
    return _get_parameters(merge_adapter(dequantize_model(spec.load_initial_model())))


def _list_trainable_names(model: Model) -> list[str]:
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def _write_adapter(directory: Path, model: Model, state_dict: Mapping[str, Tensor], is_new: bool) -> None:
    trained = {name: state_dict[_STATE_DICT_PREFIX + name] for name in _list_trainable_names(model)}
    # Only an adapter from elsewhere can have embeddings that differ from the base model's.
    save_embedding_layers = False if is_new else "auto"
    model.save_pretrained(
        str(directory), state_dict=model.state_dict() | trained, save_embedding_layers=save_embedding_layers
    )


def _write_trained_model(
    directory: Path,
    spec: ModelSpec,
    model: Model,
    is_live: bool,
    state_dict: Mapping[str, Tensor],
    dtype: ExportDtype,
) -> None:
    """Write a full model. `model` is the live model of full fine-tuning, or else the initial model."""
    initial = None if is_live or spec.loader.base else _get_parameters(model)
    unassigned_names = set()
    if spec.trains_adapter:
        model = spec.attach_adapters(model)
        for name in _list_trainable_names(model):
            model.get_parameter(name).data = state_dict[_STATE_DICT_PREFIX + name].cpu()
        model = merge_adapter(model)
    else:
        unassigned_names = set(_list_trainable_names(model))

    def read_tensor(name: str) -> Tensor:
        return (
            state_dict[_STATE_DICT_PREFIX + name] if name in unassigned_names else model.get_parameter(name)
        )

    _write_full_model(
        directory, model, read_tensor, lambda: initial or _load_parameters(spec), spec.loader, dtype
    )


def _write_full_model(
    directory: Path,
    model: PreTrainedModel,
    read_tensor: TensorReader,
    get_initial_parameters: Callable[[], dict[str, Tensor]],
    loader: ModelLoader,
    dtype: ExportDtype,
) -> None:
    def iterate_rounded_parameters(target_dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        initial = get_initial_parameters()
        for name, _ in model.named_parameters():
            if not stays_in_fp32(model, name, target_dtype):
                trained, original = read_tensor(name).detach().cpu(), initial[name]
                if trained.shape != original.shape:  # An adapter has resized the vocabulary.
                    trained, original = trained[: len(original)], original[: len(trained)]
                yield trained, original

    write_model_files(
        directory, model, read_tensor, choose_dtype(dtype, loader.read_dtype(), iterate_rounded_parameters)
    )

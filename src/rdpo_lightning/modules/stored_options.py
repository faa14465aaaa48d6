"""The constructor arguments that a checkpoint's record implies."""

from dataclasses import fields
from typing import Any

from torch.optim import Optimizer

from ..checkpoint.schema import RunRecord
from ..models.lora import Lora
from .components import deserialize_config, find_imported_subclass
from .optimization import OPTIMIZERS, Optimization

_HYPERPARAMETERS = ("learning_rate", "warmup_fraction", "weight_decay", "router_aux_loss_coef")
_COMPONENTS = ("objective", "uncertainty")


def restore_shared_options(record: RunRecord, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that every language module takes, with `overrides` instead of stored ones."""
    names = [*_HYPERPARAMETERS, *(field.name for field in fields(Optimization))]
    options = {name: record.training[name] for name in names if name in record.training}
    options |= {"policy": record.policy_name, "lora": record.model.lora and Lora(**record.model.lora)}
    options["quantization"] = record.model.quantization
    if "optimizer" not in overrides and options["optimizer"] not in OPTIMIZERS.values():
        options["optimizer"] = find_imported_subclass(Optimizer, options["optimizer"])
    return options | overrides


def restore_preference_options(record: RunRecord, overrides: dict[str, Any]) -> dict[str, Any]:
    training = record.training
    options = {
        name: training[name] and deserialize_config(training[name])
        for name in _COMPONENTS
        if name not in overrides
    }
    if record.metadata and record.metadata.reference_hash != record.model.initial_parameter_hash:
        options["reference"] = record.metadata.reference
    return restore_shared_options(record, options | {"beta": training["beta"]} | overrides)

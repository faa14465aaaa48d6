"""Objectives and uncertainty estimators: from short names and plain configurations, and back."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from ..checkpoint.schema import ComponentConfig
from ..errors import InputError, require
from ..objectives import OBJECTIVES, BradleyTerry, ChosenLikelihood, Objective
from ..uncertainty.base import Uncertainty
from ..uncertainty.registry import ESTIMATORS

_SHORT_NAMES: dict[type, str] = {
    **{component_class: name for name, component_class in (OBJECTIVES | ESTIMATORS).items()},
    ChosenLikelihood: "chosen_likelihood",
    BradleyTerry: "bradley_terry",
}


def resolve_component[T](value: T | str, base_class: type, registry: Mapping[str, type[T]], option: str) -> T:
    """Return `value` itself, or an instance of the class with that short name."""
    if isinstance(value, base_class):
        return value  # type: ignore[return-value]
    require(
        isinstance(value, str) and value in registry,
        f"{option} must be one of {', '.join(registry)}, or the class path of an importable "
        f"{base_class.__name__}, got {value!r}",
    )
    return registry[str(value)]()


def serialize_config(component: object) -> ComponentConfig:
    """Return a component's name, and the constructor arguments that it keeps as attributes."""
    component_class = type(component)
    name = _SHORT_NAMES.get(component_class, get_class_path(component_class))
    parameters = list(inspect.signature(component_class.__init__).parameters)[1:]
    options = {key: serialize_value(getattr(component, key)) for key in parameters if hasattr(component, key)}
    return ComponentConfig(name=name, options=options)


def serialize_value(value: object) -> Any:
    """Return plain values, which load with `weights_only=True`."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Path | torch.dtype):
        return str(value)
    if isinstance(value, list | tuple):
        return list(map(serialize_value, value))
    if is_dataclass(value) and not isinstance(value, type | Objective):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): serialize_value(item) for key, item in value.items()}
    return serialize_config(value)


def deserialize_config(config: ComponentConfig) -> Any:
    """Invert `serialize_config`."""
    classes = {name: component_class for component_class, name in _SHORT_NAMES.items()}
    component_class = classes.get(config["name"]) or find_imported_subclass(
        (Objective, Uncertainty), config["name"]
    )
    parameters = inspect.signature(component_class).parameters
    return component_class(
        **{
            name: _deserialize_value(value, parameters[name].annotation)
            for name, value in config["options"].items()
        }
    )


def _deserialize_value(value: Any, annotation: object = None) -> object:
    if isinstance(value, list):
        return list(map(_deserialize_value, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"name", "options"}:
        return deserialize_config(value)  # type: ignore[arg-type]
    for member in get_args(annotation) or [annotation]:
        if isinstance(member, type) and is_dataclass(member):
            return member(**value)
    return value


def get_class_path(value: type) -> str:
    return f"{value.__module__}.{value.__name__}"


def find_imported_subclass(base_classes: type | tuple[type, ...], class_path: str) -> type:
    """Return a class that a checkpoint names. Importing it would let the checkpoint choose code to run."""
    candidates = list(base_classes) if isinstance(base_classes, tuple) else [base_classes]
    while candidates:
        candidate = candidates.pop()
        # Formats 1 and 2 have a custom class's name without its module.
        if class_path in (get_class_path(candidate), candidate.__name__):
            return candidate
        candidates += candidate.__subclasses__()
    raise InputError(f"the checkpoint names the class {class_path}; import it before loading the checkpoint")

"""The options of a new low-rank adapter."""

import re
from dataclasses import dataclass, fields
from typing import Literal

lazy from peft import LoraConfig

from ..errors import InputError, require, require_choice, require_minimum, require_positive

ALL_LINEAR = "all-linear"
# The fields whose name in `LoraConfig` differs.
PEFT_NAMES = {"alpha": "lora_alpha", "dropout": "lora_dropout", "targets": "target_modules"}
# These follow from the model, or only describe a saved adapter.
_DERIVED_PEFT_FIELDS = {
    *("task_type", "peft_type", "peft_version", "fan_in_fan_out", "inference_mode"),
    *("base_model_name_or_path", "revision", "auto_mapping"),
}


@dataclass
class Lora:
    """Train a low-rank adapter instead of all parameters. The options are those of `peft.LoraConfig`.

    Args:
        r: Train a LoRA adapter of this rank.
        alpha: Scale the adapter by alpha / r. The default is twice the rank.
        dropout: Apply dropout with this probability to the adapter's input.
        targets: Adapt these layers: a list of names, "all-linear", or a regular expression. The default is
            the attention projections.
        use_dora: Also train the norm of each adapted row (DoRA).
        use_rslora: Scale the adapter by alpha / √r.
        modules_to_save: Train the modules with these names in full, and export them with the adapter.
        target_parameters: Adapt the parameters with these names, such as the experts' `gate_up_proj` and
            `down_proj`.
        exclude_modules: Leave these layers out of `targets`: a list of names, or a regular expression.
        layers_to_transform: Apply a list of `targets` only in the blocks with these indices.
        rank_pattern: Replace `r` with these ranks, by layer name.
        alpha_pattern: Replace `alpha` with these values, by layer name.
        init_lora_weights: Draw the matrix A from a Kaiming uniform distribution (true) or a "gaussian" one. B
            starts at 0.
    """

    r: int = 8
    alpha: float | None = None
    dropout: float = 0.0
    targets: list[str] | str | None = None
    use_dora: bool = False
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | Literal["gaussian"] = True

    def __post_init__(self) -> None:
        require_minimum("--model.lora.r", self.r, 1)
        require_positive("--model.lora.alpha", self.alpha)
        self.alpha = self.alpha or 2 * self.r
        require(
            0 <= self.dropout < 1, f"--model.lora.dropout must be at least 0 and below 1, got {self.dropout}"
        )
        # The others change the base model, or start from a policy that differs from the reference.
        require_choice("--model.lora.init_lora_weights", self.init_lora_weights, (True, "gaussian"))
        for name, pattern in (("targets", self.targets), ("exclude_modules", self.exclude_modules)):
            try:
                re.compile(pattern if isinstance(pattern, str) else "")
            except re.error as error:
                raise InputError(
                    f"--model.lora.{name} {pattern!r} is not a regular expression: {error}"
                ) from error


def resolve_lora(lora: Lora | LoraConfig | None) -> Lora | None:
    """Convert a `peft.LoraConfig`. A field that `Lora` lacks must have its default value."""
    if lora is None or isinstance(lora, Lora):
        return lora
    require(type(lora) is LoraConfig, f"lora must be a Lora or a peft.LoraConfig, got {type(lora).__name__}")
    names = {PEFT_NAMES.get(field.name, field.name): field.name for field in fields(Lora)}
    default = LoraConfig()
    options: dict = {}
    for peft_name in (field.name for field in fields(lora) if field.name not in _DERIVED_PEFT_FIELDS):
        value = getattr(lora, peft_name)
        if peft_name in names:
            is_collection = isinstance(value, set | tuple)  # A set's order differs between processes.
            options[names[peft_name]] = None if value == {} else sorted(value) if is_collection else value
        else:
            require(
                value == getattr(default, peft_name), f"LoraConfig({peft_name}={value!r}) is not supported"
            )
    if lora.target_modules is None and lora.target_parameters:
        options["targets"] = []
    return Lora(**options)

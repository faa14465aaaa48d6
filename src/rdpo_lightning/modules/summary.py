"""The summary that starts a run: rows of a title and a text."""

import logging
import math
from dataclasses import MISSING, fields

import torch
from lightning.pytorch import Trainer
from torch import nn

from ..data.sampler import TrainBatchSampler
from ..errors import escape_control_characters
from ..models.builder import ModelSpec
from ..objectives import RDPO, BradleyTerry, ChosenLikelihood, Mix, Objective
from ..trainer_state import is_sharded
from ..uncertainty.base import Uncertainty
from .components import serialize_config
from .optimization import Optimization, count_warmup_steps

log = logging.getLogger(__name__)
SummaryRows = list[tuple[str, str]]
_METHODS_WITHOUT_BETA: dict[type, str] = {
    ChosenLikelihood: "supervised fine-tuning",
    BradleyTerry: "reward model with the Bradley–Terry loss",
}
# What each estimator adds to the objective, by its short name.
_ESTIMATOR_EFFECTS = {
    "gradient_variance": "margin shifts from gradient variance (κ̂)",
    "graph": "margin shifts from the comparison graph (κ)",
    "features": "margin shifts from feature uncertainty (κ)",
    "label_noise": "soft labels",
    "style": "a correction for style biases",
    "ambiguity": "lower weights for ambiguous pairs",
    "constant": "a constant margin shift",
    "length": "margin shifts from completion length",
    "rarity": "margin shifts from token rarity",
    "column": "margin shifts from the data's columns",
    "shuffled": "a shuffled assignment to pairs",
}


def log_summary(trainer: Trainer, rows: SummaryRows) -> None:
    """Log the rows in two aligned columns, followed by the Trainer's device."""
    if not trainer.is_global_zero:
        return
    lines = [f"{title:<12}{text}" for title, text in [*rows, ("Device", _describe_device(trainer))]]
    log.info("%s\n", escape_control_characters("\n".join(lines)))


def describe_trainable_parameters(spec: ModelSpec, model: nn.Module) -> str:
    """Call this before `model` is sharded."""
    counts = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    trainable_count = sum(count for count, is_trainable in counts if is_trainable)
    if not spec.trains_adapter:
        return f"{trainable_count:,} parameters (full fine-tuning)"
    adapter = "the stored adapter"
    if spec.lora:
        adapter = f"{'DoRA' if spec.lora.use_dora else 'LoRA'} of rank {spec.lora.r}"
    if spec.is_quantized:  # A 4-bit layer's size is not its parameter count.
        return f"{trainable_count:,} parameters ({adapter}, on a 4-bit model)"
    return f"{trainable_count:,} of {sum(count for count, _ in counts):,} parameters ({adapter})"


def describe_method(objective: Objective, estimators: list[Uncertainty], beta: float) -> str:
    if type(objective) in _METHODS_WITHOUT_BETA:
        return _METHODS_WITHOUT_BETA[type(objective)]
    name = "Robust DPO" if type(objective) is RDPO else type(objective).__name__
    options = [f"β = {beta:g}"]
    if isinstance(objective, Mix):
        name = " + ".join(type(term).__name__ for term in objective.objectives)
    else:
        options += [
            f"{field.name} = {getattr(objective, field.name)}"
            for field in fields(objective)
            if field.default not in (MISSING, getattr(objective, field.name))
        ]
    effects = [
        _ESTIMATOR_EFFECTS.get(serialize_config(estimator)["name"], type(estimator).__name__)
        for estimator in reversed(estimators)
    ]
    description = f"{name} ({', '.join(options)})"
    return f"{description} with {' and '.join(effects)}" if effects else description


def describe_optimizer(
    optimization: Optimization, learning_rate: float, warmup_fraction: float, sampler: TrainBatchSampler
) -> str:
    schedule = f"{optimization.lr_scheduler} schedule"
    if warmup_steps := count_warmup_steps(warmup_fraction, sampler.step_count, sampler.steps_per_epoch):
        schedule += f" after {_format_count(warmup_steps, 'warm-up step')}"
    return f"{optimization.optimizer_class.__name__}, learning rate {learning_rate:g}, {schedule}"


def describe_steps(sampler: TrainBatchSampler) -> str:
    batch_size = f"batch size {sampler.batch_size}"
    if not math.isfinite(sampler.step_count):
        return f"no limit ({sampler.steps_per_epoch:,} per epoch), {batch_size}"
    epoch_count = round(sampler.step_count / math.ceil(len(sampler.examples) / sampler.batch_size), 2)
    return f"{int(sampler.step_count):,} ({_format_count(epoch_count, 'epoch')}), {batch_size}"


def _describe_device(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    if trainer.world_size > 1:
        name = f"{trainer.world_size} × {name} with {'FSDP' if is_sharded(trainer) else 'DDP'}"
    return f"{name}, precision {trainer.precision}"


def _format_count(count: float, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,g} {noun}s"

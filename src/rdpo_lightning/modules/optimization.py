"""The optimizer and the learning rate schedule that a run's options describe."""

import inspect
import math
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
lazy from transformers import get_scheduler

from ..errors import InputError, require, require_choice
from ..models.quantization import import_bitsandbytes
from .components import get_class_path
from .optimizer_state import count_state_bytes

# The names are those of transformers' `optim`.
OPTIMIZERS = {
    "adamw_torch": "torch.optim.adamw.AdamW",
    "adamw_torch_fused": "torch.optim.adamw.AdamW",
    "adamw_torch_8bit": "torchao.optim.adam.AdamW8bit",
    "adamw_torch_4bit": "torchao.optim.adam.AdamW4bit",
    "adamw_8bit": "bitsandbytes.optim.adamw.AdamW8bit",
    "adamw_bnb_8bit": "bitsandbytes.optim.adamw.AdamW8bit",
    "paged_adamw_8bit": "bitsandbytes.optim.adamw.PagedAdamW8bit",
    "paged_adamw_32bit": "bitsandbytes.optim.adamw.PagedAdamW32bit",
    "adagrad": "torch.optim.adagrad.Adagrad",
    "rmsprop": "torch.optim.rmsprop.RMSprop",
    "sgd": "torch.optim.sgd.SGD",
}
_EXTRAS = {"torchao": "low-memory", "bitsandbytes": "quantization"}
_UNBOUNDED_SCHEDULERS = ("constant", "constant_with_warmup", "inverse_sqrt")
# These are transformers' schedules that depend on the step alone, rather than on a metric.
SCHEDULERS = (
    *_UNBOUNDED_SCHEDULERS,
    *("linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "cosine_warmup_with_min_lr"),
    *("polynomial", "warmup_stable_decay"),
)
_STOCHASTIC_ROUNDING = "bf16_stochastic_round"
# Large enough for the 8-bit optimizers to quantize its state.
_PROBE_SHAPE = (256, 256)


@dataclass(frozen=True)
class Optimization:
    """The options of `LanguageModule` with the same names."""

    optimizer: str | type[Optimizer] | None = None
    optimizer_kwargs: dict[str, Any] = field(default_factory=dict)
    lr_scheduler: str = "constant"
    lr_scheduler_kwargs: dict[str, Any] = field(default_factory=dict)
    low_memory: bool = False

    def __post_init__(self) -> None:
        require_choice("--model.lr_scheduler", self.lr_scheduler, SCHEDULERS)
        require(
            not (self.lr_scheduler.startswith("constant") and self.lr_scheduler_kwargs),
            f"--model.lr_scheduler {self.lr_scheduler} takes no --model.lr_scheduler_kwargs, "
            f"got {self.lr_scheduler_kwargs}",
        )
        for name, option in (("lr", "learning_rate"), ("weight_decay", "weight_decay")):
            require(
                name not in self.optimizer_kwargs,
                f"--model.optimizer_kwargs.{name} must be passed as --model.{option}",
            )
        require(
            self._accepts(_STOCHASTIC_ROUNDING) or not self.low_memory,
            "--model.low_memory needs an optimizer with stochastic rounding, such as adamw_torch_8bit, "
            f"got --model.optimizer {self.class_path}",
        )

    @property
    def default_optimizer(self) -> str:
        return "adamw_torch_8bit" if self.low_memory else "adamw_torch"

    @cached_property
    def optimizer_class(self) -> type[Optimizer]:
        value: object = self.optimizer or self.default_optimizer
        if isinstance(value, str):
            value = _import_optimizer(value)
        if not (isinstance(value, type) and issubclass(value, Optimizer)):
            raise InputError(
                f"--model.optimizer must be one of {', '.join(OPTIMIZERS)}, or the class path of an "
                f"importable torch optimizer, got {self.optimizer!r}"
            )
        return value

    @property
    def class_path(self) -> str:
        return get_class_path(self.optimizer_class)

    @property
    def is_torch_adam(self) -> bool:
        return self.optimizer_class in (torch.optim.Adam, torch.optim.AdamW)

    def is_fused(self, allows_fused: bool) -> bool:
        """Return the `fused` argument of torch's Adam or AdamW."""
        return self.optimizer_kwargs.get("fused", allows_fused and not self.optimizer_kwargs.get("foreach"))

    def _accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self.optimizer_class).parameters

    def build_optimizer(
        self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float, allows_fused: bool
    ) -> Optimizer:
        options: dict[str, Any] = {"lr": learning_rate}
        if weight_decay or self._accepts("weight_decay"):
            options["weight_decay"] = weight_decay
        if self.low_memory:
            options[_STOCHASTIC_ROUNDING] = True
        if self.is_torch_adam:
            options["fused"] = self.is_fused(allows_fused)
        options |= self.optimizer_kwargs
        require(
            allows_fused or not options.get("fused"),
            "--model.optimizer_kwargs.fused cannot be used with --trainer.precision 16-mixed",
        )
        try:
            return self.optimizer_class(parameters, **options)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot build --model.optimizer {self.class_path}: {error}") from error

    def build_scheduler(
        self, optimizer: Optimizer, warmup_fraction: float, step_count: float, steps_per_epoch: int
    ) -> LRScheduler:
        """`step_count` is infinite for a run with no set length."""
        require(
            math.isfinite(step_count) or self.lr_scheduler in _UNBOUNDED_SCHEDULERS,
            f"--model.lr_scheduler {self.lr_scheduler} needs the run's length; "
            "set --trainer.max_epochs or --trainer.max_steps",
        )
        total_steps = int(step_count) if math.isfinite(step_count) else steps_per_epoch
        warmup_steps = count_warmup_steps(warmup_fraction, step_count, steps_per_epoch)
        if self.lr_scheduler == "constant":
            return LambdaLR(optimizer, lambda step: min((step + 1) / max(warmup_steps, 1), 1.0))
        try:
            return get_scheduler(
                self.lr_scheduler, optimizer, warmup_steps, total_steps, self.lr_scheduler_kwargs
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"cannot build --model.lr_scheduler {self.lr_scheduler} with --model.lr_scheduler_kwargs "
                f"{self.lr_scheduler_kwargs}: {error}"
            ) from error

    def measure_state_bytes(self, device: torch.device) -> float:
        """Return the optimizer's state in bytes per parameter, from one step on a small matrix."""
        parameter = nn.Parameter(torch.zeros(_PROBE_SHAPE, dtype=torch.float32, device=device))
        parameter.grad = torch.ones_like(parameter)
        optimizer = self.build_optimizer([parameter], 1e-3, 0.0, allows_fused=True)
        try:
            with torch.compiler.set_stance("force_eager"):  # torchao compiles its step for each shape.
                optimizer.step()
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"--model.optimizer {self.class_path} cannot step on a dense gradient on {device}: {error}"
            ) from error
        return round(count_state_bytes(optimizer) / parameter.numel(), 2)


def count_warmup_steps(warmup_fraction: float, step_count: float, steps_per_epoch: int) -> int:
    """The warm-up of a run with no set length is a fraction of one epoch."""
    return math.ceil(warmup_fraction * (step_count if math.isfinite(step_count) else steps_per_epoch))


def _import_optimizer(name: str) -> object:
    """Return what a short name or a class path refers to, or None."""
    class_path = OPTIMIZERS.get(name, name)
    package = class_path.partition(".")[0]
    if package in _EXTRAS:
        require(
            find_spec(package),
            f"--model.optimizer {name} needs {package}: pip install 'rdpo-lightning[{_EXTRAS[package]}]'",
        )
    if package == "bitsandbytes":
        import_bitsandbytes()
    # torch.optim deletes its submodules' attributes, so the module is imported by its whole name.
    module_name, _, class_name = class_path.rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module_name}:{class_name}")
    except ImportError, AttributeError, ValueError:
        return None

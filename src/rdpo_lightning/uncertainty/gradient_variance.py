"""The gradient-variance proxy κ̂, as a Callback."""

from collections.abc import Mapping
from typing import Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from ..checkpoint.migrations import migrate_variance_state
from ..checkpoint.schema import Checkpoint
from ..checkpoint.shards import read_local_shard
from ..data.loaders import MicroBatch
from ..distributed.collectives import raise_on_all_ranks
from ..distributed.device import copy_to_device
from ..distributed.parameters import wrap_local_shard
from ..errors import require, require_choice, require_minimum, require_positive
from ..trainer_state import is_fitting
from .base import Sign, Uncertainty, apply_sign, validate_sign
from .context import TrainingContext
from .probe_passes import ProbePasses
from .variance_estimators import ExactEstimator, FastEstimator, Measurement, VarianceEstimator, divide_or_zero

_AVERAGE_DECAY = 0.5
_CHECKPOINT_KEY = "gradient_variance"


class GradientVariance(Uncertainty):
    """Subtracts from each margin the paper's κ̂, the variance of the pair's gradient over recent steps.

    Args:
        alpha: This is the mean of κ̂, or its multiplier if `normalize` is false.
        estimator: "fast" keeps two copies of the trainable parameters and makes two passes. "exact" keeps
            the whole buffer and makes a pass for each pair at each checkpoint.
        buffer_size: Take the variance over this many checkpoints, one for each optimizer step, including the
            current one.
        normalize: Divide by a short moving average. Otherwise κ̂ scales with the squared learning rate.
        sign: "subtract" trains on ℓ(z − κ̂), as in the paper's Algorithm 1; "add" on ℓ(z + κ̂).
    """

    is_stepwise = True

    def __init__(
        self,
        alpha: float = 0.2,
        estimator: Literal["fast", "exact"] = "fast",
        buffer_size: int = 10,
        normalize: bool = True,
        sign: Sign = "subtract",
    ) -> None:
        require_positive("--model.uncertainty.alpha", alpha)
        require_choice("--model.uncertainty.estimator", estimator, ("fast", "exact"))
        require_minimum("--model.uncertainty.buffer_size", buffer_size, 2)
        self.alpha = alpha
        self.estimator = estimator
        self.buffer_size = buffer_size
        self.normalize = normalize
        self.sign = validate_sign(sign)
        self._reset()

    def _reset(self) -> None:
        estimator_class = FastEstimator if self.estimator == "fast" else ExactEstimator
        self.variance_estimator: VarianceEstimator = estimator_class(self.buffer_size, [])
        self.parameter_copy_count = self.variance_estimator.parameter_copy_count
        self._kappa: dict[int, float] = {}
        # The current step's pairs. Their κ̂ and their mean variance are on the device.
        self._step_indices: list[int] = []
        self._step_kappa = self._step_mean_variance = torch.empty(0)
        self._has_unread_values = False
        self._average_sum: Tensor | float = 0.0
        self._average_weight = 0.0
        # A checkpoint may be saved in the middle of a step, and resuming must not count that step twice.
        self._recorded_step = self._measured_step = -1
        self._metrics: dict[str, float] = {}
        self._stored_history: list[Mapping[str, Tensor]] = []

    @property
    def kappa(self) -> dict[int, float]:
        """The latest κ̂ of each training pair, by its index in `data.frame()`."""
        if self._has_unread_values:  # This is the middle of a step.
            self._store_values(self.get_device_values())
        return self._kappa

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self._reset()

    def initialize(self, context: TrainingContext) -> None:
        self._context = context

    def get_margin_shifts(self, pair_indices: Tensor) -> Tensor:
        positions = torch.tensor(list(map(self._step_indices.index, pair_indices.tolist())), dtype=torch.long)
        return apply_sign(self._step_kappa[copy_to_device(positions, self._step_kappa.device)], self.sign)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_history()
        if self._context.language_model.policy.options.is_compiled:
            self.variance_estimator.check_compiled_passes(ProbePasses(self._context))

    def _restore_history(self) -> None:
        """Read this rank's shards of the checkpoint's history, once the model is on its device."""
        if not self._stored_history:
            return
        parameters = self._context.get_model().get_parameters()
        with raise_on_all_ranks():
            self.variance_estimator.history = [
                [read_local_shard(stored, name, parameter) for name, parameter in parameters.items()]
                for stored in self._stored_history
            ]
        self._stored_history = []

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: MicroBatch, batch_idx: int
    ) -> None:
        if batch.global_batch is None or batch.index_in_step:
            return
        self._step_indices = batch.global_batch.indices.tolist()
        if self._measured_step != trainer.global_step:
            self._measure_step(trainer.global_step)
            self._measured_step, self._has_unread_values = trainer.global_step, True
        else:  # The checkpoint is from the middle of this step.
            kappa = [self._kappa[index] for index in self._step_indices]
            self._step_kappa = torch.tensor(kappa, device=pl_module.device)
            self._step_mean_variance = self._step_kappa.new_tensor([self._metrics["train/kappa/raw"]])

    def _measure_step(self, step: int) -> None:
        passes = ProbePasses(self._context)
        if self._recorded_step != step:
            self.variance_estimator.record_parameters(passes, step)
            self._recorded_step = step
        measurement = self.variance_estimator.measure(passes, self._step_indices, step)
        variances = (
            measurement.variances
            if measurement
            else torch.zeros(len(self._step_indices), device=passes.device)
        )
        scale = self.alpha * (self._update_normalizer(measurement) if measurement and self.normalize else 1.0)
        self._step_kappa, self._step_mean_variance = scale * variances, variances.mean(0, keepdim=True)

    def _update_normalizer(self, measurement: Measurement) -> Tensor:
        # Averaging per unit of parameter variance keeps the mean at α while the learning rate rises.
        mean = divide_or_zero(measurement.variances.mean(), measurement.parameter_variance)
        self._average_sum = _AVERAGE_DECAY * self._average_sum + mean
        self._average_weight = _AVERAGE_DECAY * self._average_weight + 1
        return divide_or_zero(self._average_weight, self._average_sum * measurement.parameter_variance)

    def get_device_values(self) -> list[Tensor]:
        return [self._step_kappa, self._step_mean_variance]

    def _store_values(self, values: list[Tensor]) -> None:
        kappa, mean_variance = values
        self._kappa.update(zip(self._step_indices, kappa.tolist(), strict=True))
        self._metrics = {"train/kappa/mean": kappa.mean().item(), "train/kappa/raw": mean_variance.item()}
        self._has_unread_values = False

    def on_device_values_read(self, module: LightningModule, values: list[Tensor]) -> None:
        self._store_values(values)
        # Lightning would copy a number to the device, and then wait to read it back.
        module.log_dict({name: torch.tensor(value) for name, value in self._metrics.items()}, batch_size=1)
        trainer, kappa = module.trainer, values[0]
        is_logging_step = (trainer.global_step + 1) % max(trainer.log_every_n_steps, 1) == 0  # type: ignore[attr-defined]
        for logger in trainer.loggers:
            if is_logging_step and isinstance(logger, TensorBoardLogger) and kappa.isfinite().all():
                logger.experiment.add_histogram("train/kappa", kappa, trainer.global_step)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        self._restore_history()  # A resumed run may have had no step left.
        kappa = self.kappa  # This also updates `_metrics`.
        history = []
        for shards in self.variance_estimator.history:
            pairs = zip(self._context.get_model().get_parameters().items(), shards, strict=True)
            history.append({name: wrap_local_shard(shard, parameter) for (name, parameter), shard in pairs})
        checkpoint[_CHECKPOINT_KEY] = {
            "estimator": self.estimator,
            "buffer_size": self.buffer_size,
            "history": history,
            "probe_distance": float(self.variance_estimator.probe_distance),
            "moving_average": (float(self._average_sum), self._average_weight),
            "kappa": kappa,
            "recorded_step": self._recorded_step,
            "measured_step": self._measured_step,
            "metrics": self._metrics,
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if _CHECKPOINT_KEY not in checkpoint or not is_fitting(trainer):
            return
        state = migrate_variance_state(checkpoint[_CHECKPOINT_KEY])
        for name in ("estimator", "buffer_size"):
            require(
                state[name] == getattr(self, name),
                f"cannot resume: uncertainty.{name} is {state[name]} in the checkpoint "
                f"and {getattr(self, name)} in this run",
            )
        self._stored_history = state["history"]
        self.variance_estimator.probe_distance = state["probe_distance"]
        self._average_sum, self._average_weight = state["moving_average"]
        self._kappa = state["kappa"]
        self._recorded_step, self._measured_step = state["recorded_step"], state["measured_step"]
        self._metrics = state["metrics"]

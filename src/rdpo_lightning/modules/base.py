"""The training step that every policy shares."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer

from ..callbacks.defaults import build_run_callbacks
from ..callbacks.export import Export
from ..callbacks.report import Report
from ..checkpoint.migrations import migrate_optimizer_state
from ..checkpoint.schema import (
    Checkpoint,
    DataConfig,
    ModelConfig,
    RunRecord,
    TrainingConfig,
    list_differences,
)
from ..data.examples import ExampleLabels
from ..data.loaders import MicroBatch
from ..datamodules.base import PairDataModule
from ..distributed.device import copy_to_device
from ..errors import DivergedError, InputError, require, require_minimum, require_positive
from ..internals.lightning import has_trainer, rebuild_loop_progress
from ..metrics import Metrics, check_finite, compute_pair_metrics, compute_source_metrics
from ..objectives import OBJECTIVES, RDPO, Objective, PairScores
from ..strategies.selection import clip_gradient_norm, get_trainable_model, prepare_strategy
from ..trainer_state import get_device_context, is_fitting, is_sharded
from ..uncertainty.base import Uncertainty
from ..uncertainty.context import LanguageModelContext, TrainingContext
from ..uncertainty.registry import ESTIMATORS
from .components import resolve_component, serialize_config, serialize_value
from .optimization import Optimization
from .optimizer_state import flatten_state, unflatten_state
from .step_state import StepLogps, WeightNormalizer
from .summary import SummaryRows, describe_method, describe_optimizer, describe_steps, log_summary

log = logging.getLogger(__name__)
DEFAULT_CLIP_NORM = 1.0


class PairModule(LightningModule, ABC):
    """Trains on pairs. The policy scores them, an estimator shifts or weights them, and an objective
    turns both into a loss.

    Attributes:
        data_class: The DataModule that this policy works with.
        default_estimator_class: The estimator of the "rdpo" objective if `uncertainty` is unset.
        estimator_class: The base class of the estimators that this policy supports.
        report: Holds the last validation's or test's metrics.
    """

    data_class: type[PairDataModule]
    default_estimator_class: type[Uncertainty]
    estimator_class: type[Uncertainty] = Uncertainty
    learning_rate: float

    def __init__(
        self,
        objective: Objective | str,
        uncertainty: Uncertainty | str | None,
        beta: float | None,
        learning_rate: float | None,
        warmup_fraction: float,
        weight_decay: float,
        optimization: Optimization | None = None,
    ) -> None:
        super().__init__()
        require_positive("--model.beta", beta)
        require_positive("--model.learning_rate", learning_rate)
        require(
            0 <= warmup_fraction <= 1,
            f"--model.warmup_fraction must be between 0 and 1, got {warmup_fraction}",
        )
        require_minimum("--model.weight_decay", weight_decay, 0)
        self.objective: Objective = resolve_component(objective, Objective, OBJECTIVES, "--model.objective")
        self.uncertainty: Uncertainty | None = None
        if uncertainty:
            self.uncertainty = resolve_component(uncertainty, Uncertainty, ESTIMATORS, "--model.uncertainty")
            require(
                isinstance(self.uncertainty, self.estimator_class),
                f"{type(self).__name__} takes κ from {self.estimator_class.__name__}, "
                f"got {type(self.uncertainty).__name__}",
            )
        elif isinstance(self.objective, RDPO):
            self.uncertainty = self.default_estimator_class()
        self.warmup_fraction = warmup_fraction
        self.weight_decay = weight_decay
        self.optimization = optimization or Optimization()
        self.report = Report()
        self._configured_beta = beta
        self._export = Export(self.write_export)

    @property
    @abstractmethod
    def beta(self) -> float:
        """The β in effect."""

    @abstractmethod
    def compute_logps(self, batch: MicroBatch) -> Tensor:
        """Return [examples, completions] log-probabilities, the chosen completion's first."""

    @abstractmethod
    def prepare_training(self) -> tuple[Tensor, LanguageModelContext | None]:
        """Return the [examples, completions] reference log-probabilities of the training examples."""

    @abstractmethod
    def get_model_config(self) -> ModelConfig: ...

    @abstractmethod
    def write_export(self, state_dict: Mapping[str, Tensor], step_count: int, directory: Path) -> None:
        """Create `directory` from the parameters after `step_count` optimizer steps."""

    @property
    def export_dir(self) -> Path | None:
        """After `fit`, the directory that holds the trained model."""
        return self._export.directory

    @property
    def data(self) -> PairDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def list_estimators(self) -> list[Uncertainty]:
        return self.uncertainty.list_estimators() if self.uncertainty else []

    def configure_callbacks(self) -> list[Callback]:
        # This is the first hook to run, so the two classes are checked before either calls the other.
        require(
            isinstance(self.data, self.data_class),
            f"{type(self).__name__} needs a {self.data_class.__name__} as `datamodule`, "
            f"got {type(self.data).__name__}",
        )
        prepare_strategy(self.trainer)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            is_foreign = isinstance(callback, Uncertainty) and callback not in self.list_estimators()
            require(
                not (is_foreign and is_fitting(self.trainer)),
                f"pass {type(callback).__name__} as the module's `uncertainty`, not as a callback",
            )
        return [*self.list_estimators(), *build_run_callbacks(self.trainer, self.report, self._export)]

    def setup(self, stage: str) -> None:
        if algorithm := self.trainer.gradient_clip_algorithm:
            require(
                algorithm == "norm", f"--trainer.gradient_clip_algorithm must be norm, got {algorithm.value}"
            )
        if stage != "fit":
            return
        # Missing votes and invalid optimizer options are reported before the model is loaded.
        self._get_training_labels()
        self._build_optimizer([torch.zeros(1, 1, requires_grad=True)])
        require(
            self.optimization.is_torch_adam or not is_sharded(self.trainer),
            f"FSDP needs torch's AdamW or Adam, got --model.optimizer {self.optimization.class_path}",
        )

    def _get_training_labels(self) -> ExampleLabels:
        labels = self.data.sampler.examples.labels
        if not self.objective.needs_votes:
            return labels
        votes = self.data.get_votes("train")
        if votes is None:
            raise InputError(
                f"{type(self.objective).__name__} needs votes: SHP's scores, or --data.columns.votes"
            )
        return replace(labels, votes=votes)

    def describe_inputs(self) -> SummaryRows:
        """Return the summary's rows for the policy and the data."""
        return [("Model", type(self).__name__), ("Training", f"{len(self.data.sampler.examples)} pairs")]

    def _log_training_summary(self) -> None:
        sampler = self.data.sampler
        optimizer = describe_optimizer(self.optimization, self.learning_rate, self.warmup_fraction, sampler)
        rows = [
            ("Method", describe_method(self.objective, self.list_estimators(), self.beta)),
            ("Optimizer", optimizer),
            ("Steps", describe_steps(sampler)),
        ]
        log_summary(self.trainer, self.describe_inputs() + rows)

    def on_fit_start(self) -> None:
        self._log_training_summary()
        reference_logps, language_model_context = self.prepare_training()
        self.training_context = TrainingContext(
            self._get_training_labels(),
            reference_logps[:, :2],  # Estimators do not see the objective's extra columns.
            self.beta,
            self.data.sampler,
            get_device_context(self.trainer),
            partial(get_trainable_model, self.trainer),
            language_model_context,
        )
        # The reference pass may have run for an estimator alone, which must not change the objective.
        self._objective_reference_logps = (
            reference_logps if self.objective.needs_reference else torch.zeros_like(reference_logps)
        )
        if self.uncertainty:
            self.uncertainty.initialize(self.training_context)

    def training_step(self, batch: MicroBatch, batch_idx: int) -> Tensor:
        step = batch.global_batch
        assert step is not None
        if batch.index_in_step == 0:
            self._step_logps = StepLogps(step.indices)
            self._weight_normalizer = WeightNormalizer(self.trainer.strategy.all_gather)
        if batch.inputs is None:
            return torch.zeros((), device=self.device, requires_grad=True) + self.compute_penalty()
        # Under FSDP the gradients' shards are accessible only before the forward pass.
        gradients = (
            get_trainable_model(self.trainer).get_local_gradients() if self.objective.reweights else []
        )
        logps = self.compute_logps(batch)
        self._step_logps.add(batch.indices, logps)
        if not len(batch.indices):
            if self.objective.reweights:
                self._weight_normalizer.add(logps.new_empty(0), gradients)
            return logps.sum() * 0 + self.compute_penalty()
        losses = self._compute_losses(batch.indices, self._build_shifted_scores(batch.indices, logps))
        example_weights = self.get_example_weights(batch.indices)
        loss_weights = copy_to_device(
            example_weights / self.get_example_weights(step.indices).sum(), logps.device
        )
        if self.objective.reweights:
            log_weights = loss_weights.log() + self.objective.compute_log_loss_weights(losses.detach())
            loss_weights = self._weight_normalizer.add(log_weights, gradients)
        if self.uncertainty:
            loss_weights = loss_weights * copy_to_device(
                self.uncertainty.get_loss_weights(batch.indices), logps.device
            )
        # Lightning averages over micro-batches and ranks, but the weights already sum to 1 over the step.
        loss_weights = loss_weights * step.micro_batch_count * self.trainer.world_size
        return (losses * loss_weights).sum() + self.compute_penalty()

    def get_example_weights(self, indices: Tensor) -> Tensor:
        """Return [examples] weights in the step's mean loss."""
        return self.training_context.labels.loss_weights[indices]

    def compute_penalty(self) -> Tensor | float:
        """Return a regularizer to add to the mean loss."""
        return 0.0

    def compute_metrics(self, scores: PairScores) -> Metrics:
        return compute_pair_metrics(replace(scores, per_token=self.objective.has_per_token_rewards))

    def _build_shifted_scores(self, indices: Tensor, logps: Tensor) -> PairScores:
        context, estimator = self.training_context, self.uncertainty
        shifts = estimator.get_margin_shifts(indices) if estimator else torch.zeros(len(indices))
        if not (estimator and estimator.includes_column_offsets):
            shifts = shifts + copy_to_device(context.labels.margin_offsets[indices], shifts.device)
        return context.labels.build_scores(indices, logps, self._objective_reference_logps, self.beta, shifts)

    def _compute_losses(self, indices: Tensor, scores: PairScores) -> Tensor:
        losses = self.objective(scores)
        if not self.uncertainty:
            return losses
        flip_probabilities = self.uncertainty.get_flip_probabilities(indices)
        if not flip_probabilities.any():
            return losses
        flipped_losses = self.objective(scores.swap_completions())
        return losses.lerp(flipped_losses, copy_to_device(flip_probabilities, losses.device).to(losses.dtype))

    @property
    def _scales_gradients(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def configure_optimizers(self) -> OptimizerLRScheduler:
        parameters = list(get_trainable_model(self.trainer).get_parameters().values())
        require(parameters, "the policy has no trainable parameter")
        return self._build_optimizer(parameters)

    def _build_optimizer(self, parameters: Sequence[Tensor]) -> OptimizerLRScheduler:
        # Under fp16 a fused optimizer gets gradients that are still scaled, and skips on some ranks only.
        optimizer = self.optimization.build_optimizer(
            parameters, self.learning_rate, self.weight_decay, allows_fused=not self._scales_gradients
        )
        sampler = self.data.sampler
        scheduler = self.optimization.build_scheduler(
            optimizer, self.warmup_fraction, sampler.step_count, sampler.steps_per_epoch
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        max_norm = (DEFAULT_CLIP_NORM if gradient_clip_val is None else gradient_clip_val) or math.inf
        self._finish_step(clip_gradient_norm(self.trainer, max_norm), float(optimizer.param_groups[0]["lr"]))
        if self.optimization.low_memory:
            # Replicas stay equal only if all ranks round alike, and a resumed run must round as this one.
            torch.manual_seed(hash((self.data.sampler.seed, self.global_step)) % 2**32)

    def _finish_step(self, gradient_norm: Tensor, learning_rate: float) -> None:
        """Check and log the step before the optimizer applies it. This is its one wait for the device."""
        indices = self._step_logps.indices
        scores = self._build_shifted_scores(indices, self._step_logps.gather(self.trainer.strategy))
        losses = self._compute_losses(indices, scores)
        metrics = self.compute_metrics(replace(scores, shift=None))
        labels = self.training_context.labels
        row_indices = labels.row_indices[indices]
        indices_by_source = labels.sources.group_by_source(row_indices)
        metrics |= compute_source_metrics(metrics, losses, self.objective, indices_by_source)
        metrics |= {"loss": self.objective.reduce_losses(losses), "grad_norm": gradient_norm}
        chunks = [torch.stack([values.mean() for values in metrics.values()]), losses]
        chunks += self.uncertainty.get_device_values() if self.uncertainty else []
        device_values = torch.cat(chunks)
        self.trainer.train_dataloader.prefetch(self.device)  # type: ignore[union-attr]
        means, losses, *estimator_values = device_values.cpu().split([len(chunk) for chunk in chunks])
        metrics = dict(zip(metrics, means, strict=True))

        check_finite(losses, row_indices, "loss is")
        # fp16's scaler skips such a step instead.
        if not self._scales_gradients and not metrics["grad_norm"].isfinite():
            raise DivergedError(f"the gradient is not finite on rows {row_indices.tolist()}")
        self.report.log_step(self, metrics, len(indices), learning_rate)
        if self.uncertainty:
            self.uncertainty.on_device_values_read(self, estimator_values)

    def get_training_config(self) -> TrainingConfig:
        return TrainingConfig(
            objective=serialize_config(self.objective),
            uncertainty=serialize_config(self.uncertainty) if self.uncertainty else None,
            beta=self.beta,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            warmup_fraction=self.warmup_fraction,
            optimizer=self.optimization.class_path,
            optimizer_kwargs=serialize_value(self.optimization.optimizer_kwargs),
            lr_scheduler=self.optimization.lr_scheduler,
            lr_scheduler_kwargs=serialize_value(self.optimization.lr_scheduler_kwargs),
            low_memory=self.optimization.low_memory,
        )

    def build_run_record(self) -> RunRecord:
        sampler, labels = self.data.sampler, self._get_training_labels()
        data_config = DataConfig(
            sampler.examples.content_hash,
            labels.columns_hash,
            labels.votes_hash,
            sampler.steps_per_epoch,
            sampler.batch_size,
            sampler.seed,
        )
        return RunRecord.build(self.get_model_config(), self.get_training_config(), data_config)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.build_run_record().write(checkpoint)
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = list(map(flatten_state, checkpoint["optimizer_states"]))

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raise if the checkpoint contradicts this run's settings, which it never overrides."""
        stored, model_config = RunRecord.read(checkpoint), self.get_model_config()
        is_resuming = has_trainer(self) and is_fitting(self.trainer)
        name = Path(self.trainer.ckpt_path or "").name if has_trainer(self) else "the checkpoint"
        differences = list(list_differences(asdict(stored.model), asdict(model_config)))
        if not differences:
            self.restore_run(stored, checkpoint)
        if not differences and is_resuming:
            differences = stored.list_training_differences(self.build_run_record())
        require(
            not differences,
            f"cannot {'resume from' if is_resuming else 'load'} {name}: {'; '.join(differences)}; "
            "pass that run's config.yaml as --config",
        )
        if is_resuming:
            self._prepare_resumption(stored, checkpoint)

    def restore_run(self, stored: RunRecord, checkpoint: Checkpoint) -> None:
        """Restore the values that the checkpoint's run derived, as opposed to the configured options."""

    def _prepare_resumption(self, stored: RunRecord, checkpoint: Checkpoint) -> None:
        require("optimizer_states" in checkpoint, "the checkpoint holds only parameters, so it cannot resume")
        if stored.has_retokenized_data(self.build_run_record()) and self.trainer.is_global_zero:
            log.warning(
                "The checkpoint is from version 0.4.0 or earlier, and its data file now gives other tokens: "
                "truncation and chat rendering have been corrected since, or a --data option differs. "
                "Training continues on the new tokens."
            )
        names = list(get_trainable_model(self.trainer).get_parameters())
        state = migrate_optimizer_state(checkpoint["optimizer_states"][0], names)
        if self.optimization.is_torch_adam:  # The precision may have changed.
            state["param_groups"][0]["fused"] = self.optimization.is_fused(not self._scales_gradients)
        if not is_sharded(self.trainer):
            # The state is copied, so that the run does not keep reading a file that a later save may replace.
            state = deepcopy(state)
            unflatten_state(state)
        checkpoint["optimizer_states"] = [state]
        rebuild_loop_progress(
            checkpoint, self.data.sampler.steps_per_epoch, self.data.sampler.micro_batch_count
        )

"""What the modules that tune a language model share: building the policy, evaluating it and exporting it."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim import Optimizer

from ..checkpoint.discovery import find_checkpoint
from ..checkpoint.export import export_run
from ..checkpoint.files import read_checkpoint
from ..checkpoint.metadata import DEFAULT_BETA, TrainingMetadata, find_trained_prompts, get_trained_prompts
from ..checkpoint.multimodal import migrate_multimodal_checkpoint
from ..checkpoint.schema import Checkpoint, ModelConfig, RunRecord, TrainingConfig
from ..data.encoder import RowEncoder
from ..data.loaders import MicroBatch
from ..data.packing import PackedBatch
from ..data.split import Split
from ..data.trained_prompts import TrainedPrompts
from ..datamodules.context import DataContext
from ..datamodules.preference import PreferenceDataModule
from ..datamodules.summary import describe_data
from ..errors import require, require_choice
from ..generation.prompt_set import SamplingContext
from ..internals.lightning import disable_eval_mode_warning, has_trainer
from ..metrics import IndexedValues
from ..models.builder import ModelSpec, Task, build_scorer
from ..models.loader import ModelLoader
from ..models.lora import Lora, resolve_lora
from ..models.precision import PrecisionPolicy
from ..models.probe import PackingLimit
from ..models.quantization import Quantization
from ..models.reference import ReferenceScores
from ..models.routers import resolve_router_loss_coefficient, score_with_router_loss
from ..models.scorer import ExecutionOptions, Scorer, ScorerOutput
from ..objectives import Objective
from ..storage.cache import Cache
from ..strategies.selection import get_trainable_model
from ..trainer_state import get_device_context, is_fitting, is_sharded
from ..uncertainty.base import Uncertainty
from ..uncertainty.context import LanguageModelContext
from .base import PairModule
from .compilation import Compilation, CompileOption, count_training_tokens
from .evaluation import build_controlled_features, build_prediction_records, report_held_out_pairs
from .loaded_policy import locate_policy
from .low_memory import check_low_memory, store_matrices_in_bf16
from .memory import check_peak_memory, plan_device_memory
from .optimization import Optimization
from .stored_options import restore_shared_options
from .summary import SummaryRows, describe_method, describe_trainable_parameters, log_summary

log = logging.getLogger(__name__)
ADAPTER_LEARNING_RATE = 1e-4


class LanguageModule(PairModule):
    """A transformers model that scores packed completions.

    Args:
        policy: Load this causal language model, or an adapter on one, from a hub name or a directory. In
            Python it may be a loaded model, which is copied rather than changed.
        lora: Train a new LoRA adapter, rather than all parameters or the adapter that `policy` is. In Python
            it may be a `peft.LoraConfig`.
        learning_rate: Use this peak learning rate. The default is 1e-4 for an adapter and 1e-5 otherwise.
        warmup_fraction: Raise the learning rate linearly over this fraction of the steps.
        weight_decay: Apply this weight decay to every trainable parameter.
        packing: Compute each prompt once for all of its completions, without padding, if a check at start-up
            shows that to be correct for the model.
        cache_dir: Cache tokens and reference scores in this directory. The default is
            `$XDG_CACHE_HOME/rdpo_lightning`.
        compile: Compile the model, once for all lengths. By default it is compiled on CUDA if the run is long
            enough to gain from it. "cuda_graphs" also replays an adapter's training passes as CUDA graphs, on
            one GPU.
        activation_checkpointing: Recompute each block in the backward pass, which saves memory and costs up
            to 50% more time. By default it is on where a GPU's memory requires it, and on a CPU under FSDP.
        trust_remote_code: Run code that comes with the policy, the reference or the reward model.
        quantization: Pass "nf4" to store the frozen projections in 4 bits (QLoRA). By default an export is
            quantized as it was in training, which "none" overrides.
        lr_scheduler: Follow this schedule after the warm-up: constant, linear, cosine, or another schedule of
            transformers.
        lr_scheduler_kwargs: Pass these arguments to the schedule, such as {min_lr_rate: 0.1} for
            cosine_with_min_lr.
        optimizer: Use the torch optimizer with this class path, or with a name such as adamw_8bit. The
            default is AdamW.
        optimizer_kwargs: Pass these arguments to the optimizer, such as {betas: [0.9, 0.95]}.
        low_memory: Fine-tune all parameters in bf16, with stochastic rounding and 8-bit optimizer moments.
        router_aux_loss_coef: Give this weight to the load-balancing loss of a mixture of experts. The default
            is the value in the model's config, or 0 for a reward model.
        tokenizer: In Python, use this tokenizer with a loaded `policy`, rather than the one stored with it.
        style_patterns: Hold these regular expressions equal in the test metric `equal_style/accuracies`, in
            addition to length, lists, headers, bold, emoji and the patterns of a `style` estimator.

    Attributes:
        metadata: How the parameters were trained, if by this package.
    """

    data_class = PreferenceDataModule
    policy: Scorer
    task: Task = "causal_lm"
    is_chosen_only = False
    full_learning_rate = 1e-5
    restore_options = staticmethod(restore_shared_options)

    def __init__(
        self,
        policy: str | Path | nn.Module,
        lora: Lora | None = None,
        learning_rate: float | None = None,
        warmup_fraction: float = 0.02,
        weight_decay: float = 0.0,
        packing: bool = True,
        cache_dir: str | Path | None = None,
        compile: CompileOption = None,
        activation_checkpointing: bool | None = None,
        trust_remote_code: bool = False,
        quantization: Quantization | None = None,
        lr_scheduler: str = "constant",
        lr_scheduler_kwargs: dict[str, Any] | None = None,
        optimizer: str | type[Optimizer] | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        low_memory: bool = False,
        router_aux_loss_coef: float | None = None,
        tokenizer: Any = None,
        style_patterns: list[str] | None = None,
        *,
        objective: Objective | str,
        uncertainty: Uncertainty | str | None,
        beta: float | None,
    ) -> None:
        optimization = Optimization(
            optimizer, optimizer_kwargs or {}, lr_scheduler, lr_scheduler_kwargs or {}, low_memory
        )
        super().__init__(
            objective, uncertainty, beta, learning_rate, warmup_fraction, weight_decay, optimization
        )
        require_choice("--model.compile", compile, (None, True, False, "cuda_graphs"))
        require(packing or not compile, "--model.compile needs --model.packing true, got false")
        require(
            not (style_patterns and self.is_chosen_only),
            f"--model.style_patterns needs a module that ranks pairs, got {type(self).__name__}",
        )
        patterns = list(style_patterns or [])
        for estimator in self.list_estimators():
            if features := getattr(estimator, "style_features", None):
                patterns += [pattern.pattern for pattern in features.patterns]
        self.controlled_features = build_controlled_features(patterns)
        self.cache = Cache.open(cache_dir)
        self._location = locate_policy(policy, tokenizer, self.cache, trust_remote_code)
        self.loader = ModelLoader(self._location.name, trust_remote_code, quantization=quantization)
        self.spec = ModelSpec(self.loader, self.task, resolve_lora(lora))
        self.tokenizer = self.loader.load_tokenizer()
        default_learning_rate = ADAPTER_LEARNING_RATE if self.spec.trains_adapter else self.full_learning_rate
        self.learning_rate = learning_rate or default_learning_rate
        if router_aux_loss_coef is None and self.task == "reward":  # As in TRL.
            router_aux_loss_coef = 0.0
        self.router_aux_loss_coef = resolve_router_loss_coefficient(router_aux_loss_coef, self.loader.config)
        require(
            compile != "cuda_graphs" or not self.router_aux_loss_coef,
            "--model.compile cuda_graphs needs --model.router_aux_loss_coef 0, "
            f"got {self.router_aux_loss_coef}",
        )
        self._router_penalty: Tensor | float = 0.0
        self.packing = packing
        self.compile_option = compile
        self.activation_checkpointing = activation_checkpointing
        self.metadata = TrainingMetadata.find(self.loader)
        self.reference_scores: dict[str, ReferenceScores] = {}
        self.strict_loading = False  # Checkpoints leave out frozen parameters.
        self._evaluation_values = IndexedValues()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: torch.device | str | None = None,
        weights_only: bool = True,
        **overrides: Any,
    ) -> Self:
        """Rebuild the module that wrote a checkpoint, on the CPU or on the device `map_location`.

        Args:
            checkpoint_path: Anything that `--ckpt_path` takes.
            overrides: Constructor arguments that replace the stored ones, such as a `policy` that has moved.
        """
        checkpoint = read_checkpoint(find_checkpoint(checkpoint_path), weights_only)
        record = RunRecord.read(checkpoint)
        is_sft = record.training["objective"]["name"] == "chosen_likelihood"
        require(
            (record.model.task, is_sft) == (cls.task, cls.is_chosen_only),
            f"{cls.__name__} cannot load {checkpoint_path}, whose task is {record.model.task} "
            f"and whose objective is {record.training['objective']['name']}",
        )
        module = cls(**cls.restore_options(record, overrides))
        module.configure_model()
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(dict(checkpoint["state_dict"]), strict=False)
        return module.to(map_location) if map_location else module

    @property
    def beta(self) -> float:
        return self._configured_beta or (self.metadata.beta if self.metadata else DEFAULT_BETA)

    @property
    def data(self) -> PreferenceDataModule:
        return cast(PreferenceDataModule, super().data)

    def build_data_context(self, starts_new_run: bool = False) -> DataContext:
        return DataContext(
            self.tokenizer,
            self.loader,
            self.cache,
            self.metadata,
            starts_new_run,
            self.is_chosen_only,
            self.collect_trained_prompts(),
            extra_columns=self.objective.extra_columns,
        )

    def collect_trained_prompts(self) -> dict[str, TrainedPrompts]:
        """Return what each model that evaluation involves was trained on, by the model's description."""
        return {"the policy": get_trained_prompts(self.metadata, self.loader)}

    def configure_callbacks(self) -> list[Callback]:
        require(
            self.spec.trains_adapter or not (self.spec.is_quantized and is_fitting(self.trainer)),
            f"{self.loader.name} is quantized to 4 bits and cannot be trained in full; pass --model.lora.r",
        )
        callbacks = super().configure_callbacks()
        disable_eval_mode_warning(self.trainer)  # Evaluation mode is how the scorer disables dropout.
        self.data.connect(self.build_data_context(starts_new_run=is_fitting(self.trainer)))
        return callbacks

    def configure_model(self) -> None:
        self._is_freshly_loaded = not hasattr(self, "policy")
        precision = PrecisionPolicy()
        is_low_memory = self.optimization.low_memory and has_trainer(self) and is_fitting(self.trainer)
        if is_low_memory:
            check_low_memory(self.spec, self.list_estimators(), get_device_context(self.trainer))
        if has_trainer(self):  # `load_from_checkpoint` has none.
            precision = PrecisionPolicy(
                get_device_context(self.trainer).dtype, is_deferred=is_sharded(self.trainer) or is_low_memory
            )
        if self._is_freshly_loaded:
            self.policy = build_scorer(self.spec, precision, max_length=None)
            self._trainable_description = describe_trainable_parameters(self.spec, self.policy)
        elif has_trainer(self):
            self.policy.apply_precision(precision)
        if not has_trainer(self):
            return
        if is_low_memory:
            store_matrices_in_bf16(self.policy)
        uses_checkpointing = self.activation_checkpointing
        self.policy.options = ExecutionOptions(
            is_packed=self.can_pack(self.loader, self.policy.packing_limit),
            uses_checkpointing=is_sharded(self.trainer) if uses_checkpointing is None else uses_checkpointing,
        )
        if is_fitting(self.trainer):
            self._plan_memory()
            self._check_cuda_graphs()
            self.metadata = None  # A new run does not inherit the β or the reference of an earlier one.
            reference, reference_hash = self.resolve_reference()
            self.metadata = self._build_metadata(reference, reference_hash, self.beta)

    def _measure_state_bytes(self) -> float:
        """Return the bytes that the optimizer and the estimators hold for each trainable parameter."""
        copy_count = sum(estimator.parameter_copy_count for estimator in self.list_estimators())
        return self.optimization.measure_state_bytes(self.trainer.strategy.root_device) + 4 * copy_count

    def _plan_memory(self) -> None:
        if self.data.token_budget:
            return
        plan = plan_device_memory(
            self.policy,
            get_device_context(self.trainer),
            self._measure_state_bytes(),
            self.optimization.low_memory,
            2 * self.data.limits.max_length,
            self.activation_checkpointing,
        )
        if plan:
            self.policy.configure(uses_checkpointing=plan.uses_checkpointing)
            # An unpacked pass repeats each prompt, and has padding.
            self.data.plan_steps(plan.token_budget // (1 if self.policy.options.is_packed else 2))

    def _check_cuda_graphs(self) -> None:
        # Each graph holds a set of gradients, which for all parameters would not fit.
        is_supported = (
            self.spec.lora and not self.spec.lora.dropout and self.trainer.strategy.root_device.type == "cuda"
        )
        require(
            self.compile_option != "cuda_graphs" or (is_supported and self.trainer.world_size == 1),
            "--model.compile cuda_graphs needs --model.lora without dropout, and one CUDA device; "
            "use --model.compile true",
        )

    def _build_metadata(self, reference: str | None, reference_hash: str, beta: float) -> TrainingMetadata:
        data = self.data
        formatting, trained_prompts = data.get_formatting("train"), data.collect_trained_prompts()
        return TrainingMetadata(
            reference,
            reference_hash,
            beta,
            data.holdout,
            formatting,
            trained_prompts,
            self.loader.quantization,
        )

    def can_pack(self, loader: ModelLoader, limit: PackingLimit) -> bool:
        is_correct = min(self.data.max_length, loader.max_positions) <= limit.length
        if self.packing and not is_correct and self.trainer.is_global_zero:
            log.warning("Scoring %s as unpacked sequences in padded batches: %s.", loader.name, limit.reason)
        return self.packing and is_correct

    def resolve_reference(self) -> tuple[str, str]:
        """Return the name and the parameter hash of the model that this run's result is compared with."""
        return self.loader.name, self.policy.parameter_hash

    def compute_reference_scores(self, splits: dict[str, Split]) -> dict[str, ReferenceScores]:
        """Without a reference, every log-probability is 0."""
        return {
            name: ReferenceScores(torch.zeros(split.labels.completion_lengths.shape))
            for name, split in splits.items()
        }

    def prepare_training(self) -> tuple[Tensor, LanguageModelContext]:
        model, splits = get_trainable_model(self.trainer), self.data.splits
        sampler = self.data.sampler
        token_count = count_training_tokens(sampler, self.spec.trains_adapter)
        self.compilation = Compilation(self.compile_option, self.policy, token_count, model.device_context)
        self.compilation.enable_for_training(self.policy, model, sampler)
        check_peak_memory(model, sampler, self._measure_state_bytes())
        if self.trainer.enable_validation and "val" in splits:
            self._compile_for_scoring(splits["val"])
        self.reference_scores = self.compute_reference_scores(
            splits if self.trainer.enable_validation else {"train": splits["train"]}
        )
        scores = self.reference_scores["train"]
        return scores.logps, LanguageModelContext(
            self.policy,
            self.spec.trains_adapter,
            self.tokenizer,
            self.cache,
            splits["train"].remove_extra_columns(),
            scores.features,
            self.data.get_formatting("train"),
            lambda: self.data.read_split_rows("train"),
            self.loader.trust_remote_code,
        )

    def _compile_for_scoring(self, split: Split) -> None:
        self.compilation.enable_for_scoring(self.policy, split, self.data.get_token_budget(self.device))

    def describe_inputs(self) -> SummaryRows:
        trainable = [("Trainable", self._trainable_description)] if is_fitting(self.trainer) else []
        return [("Model", self.loader.name), *trainable, *describe_data(self.data)]

    def _prepare_evaluation(self) -> None:
        loss = [] if self.trainer.predicting else [("Loss", describe_method(self.objective, [], self.beta))]
        log_summary(self.trainer, self.describe_inputs() + loss)
        (split,) = self.data.splits.values()
        device_context = get_device_context(self.trainer)
        self.compilation = Compilation(
            self.compile_option, self.policy, sum(split.token_counts), device_context
        )
        self._compile_for_scoring(split)

    def forward(self, batch: PackedBatch, **options: bool) -> ScorerOutput:
        return self.policy(batch, **options)

    def compute_logps(self, batch: MicroBatch) -> Tensor:
        step = batch.global_batch
        if step is None or not self.router_aux_loss_coef:
            return self(batch.inputs).values
        assert isinstance(batch.inputs, PackedBatch)
        output, router_loss = score_with_router_loss(self, batch.inputs, self.loader.config)
        # Lightning averages over micro-batches and ranks, but each counts by its share of the examples.
        weight = len(batch.indices) / len(step.indices) * step.micro_batch_count * self.trainer.world_size
        self._router_penalty = self.router_aux_loss_coef * weight * router_loss
        return output.values

    def compute_penalty(self) -> Tensor | float:
        penalty, self._router_penalty = self._router_penalty, 0.0  # An idle micro-batch has none.
        return penalty

    def on_train_batch_start(self, batch: MicroBatch, batch_idx: int) -> None:
        if self.spec.lora and self.spec.lora.dropout:
            self.policy.set_lora_dropout(True)
            # Lightning does not restore the random number generator's state on resuming.
            key = (self.data.sampler.seed, self.global_step, self.global_rank, batch.index_in_step)
            torch.manual_seed(hash(key) % 2**32)

    def on_train_batch_end(self, outputs: object, batch: MicroBatch, batch_idx: int) -> None:
        if self.spec.lora and self.spec.lora.dropout:
            self.policy.set_lora_dropout(False)

    def on_validation_model_eval(self) -> None:
        # This is the last hook before Lightning's progress bar, which must not enclose the reference pass's.
        self.eval()
        if not is_fitting(self.trainer):
            self._prepare_evaluation()
            self.reference_scores = self.compute_reference_scores(self.data.splits)

    def on_test_model_eval(self) -> None:
        self.on_validation_model_eval()

    def on_predict_model_eval(self) -> None:
        self.eval()
        self._prepare_evaluation()

    def validation_step(self, batch: MicroBatch, batch_idx: int) -> None:
        self._evaluation_values.update(batch.indices, self.compute_logps(batch))

    def test_step(self, batch: MicroBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        report_held_out_pairs(self, "val", self._evaluation_values, self.reference_scores["val"].logps)

    def on_test_epoch_end(self) -> None:
        differences = None
        if not self.is_chosen_only:
            differences = self.controlled_features.compute_differences(
                self.data.splits["test"], self.tokenizer
            )
        reference_logps = self.reference_scores["test"].logps
        report_held_out_pairs(self, "test", self._evaluation_values, reference_logps, differences)

    def predict_step(self, batch: MicroBatch, batch_idx: int) -> list[dict[str, Any]]:
        values = self.compute_logps(batch)[: len(batch.indices)].cpu()
        split = self.data.splits["predict"].select(batch.indices.numpy())
        return build_prediction_records(split, values, "reward" if self.task == "reward" else "logp")

    def check_can_sample(self, max_new_tokens: int, option: str) -> None:
        require(self.task == "causal_lm", f"{option} needs a language model, got a reward model")
        require(not is_sharded(self.trainer), f"{option} cannot sample under FSDP; use the export, unsharded")
        limit = self.loader.max_positions - self.data.limits.max_length // 4
        require(
            max_new_tokens <= limit,
            f"{option}: new_tokens must be at most {limit} for this model, got {max_new_tokens}",
        )

    def build_sampling_context(self) -> SamplingContext:
        """Use the stage's held-out split, or the training split if there is none."""
        data, split_name = self.data, list(self.data.splits)[-1]
        return SamplingContext(
            self.policy,
            data.splits[split_name],
            data.read_split_rows(split_name),
            RowEncoder(self.tokenizer, data.limits, data.get_formatting(split_name)),
            self.loader.max_positions,
            get_device_context(self.trainer),
        )

    def get_model_config(self) -> ModelConfig:
        lora = asdict(self.spec.lora) if self.spec.lora else None
        return ModelConfig(self.task, self.policy.parameter_hash, lora, self.loader.quantization)

    def get_training_config(self) -> TrainingConfig:
        return replace(super().get_training_config(), router_aux_loss_coef=self.router_aux_loss_coef)

    def build_run_record(self) -> RunRecord:
        return replace(super().build_run_record(), policy_name=self.loader.name, metadata=self.metadata)

    def write_export(self, state_dict: Mapping[str, Tensor], step_count: int, directory: Path) -> None:
        live_model = None if is_sharded(self.trainer) else self.policy.model
        merge = self._location.is_cached and self.spec.trains_adapter
        export_run(directory, self.spec, self.build_run_record(), state_dict, step_count, live_model, merge)
        if self.uncertainty:
            self.uncertainty.save(directory)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        if not is_sharded(self.trainer):  # A sharded state dict has only the trainable parameters.
            for name, parameter in self.named_parameters(remove_duplicate=False):
                if not parameter.requires_grad:
                    del checkpoint["state_dict"][name]

    def restore_run(self, stored: RunRecord, checkpoint: Checkpoint) -> None:
        migrate_multimodal_checkpoint(checkpoint, self.policy.model)
        current, self.metadata = self.metadata, stored.metadata
        if not has_trainer(self):
            return
        if is_fitting(self.trainer) and self.metadata and not self.metadata.trained_prompts:
            # The run has the same training prompts as the checkpoint, so only its ancestors' are needed.
            self.metadata = replace(self.metadata, trained_prompts=find_trained_prompts(self.loader))
        was_prepared_again = self.data.reconnect(self.build_data_context())
        if is_fitting(self.trainer) and current:
            # This run's settings are then compared with the checkpoint's.
            self.metadata = self._build_metadata(current.reference, current.reference_hash, current.beta)
            if was_prepared_again and self.trainer.strategy.restore_checkpoint_after_setup:
                self.on_fit_start()  # It has already run, on the earlier examples.

"""The LightningModule that tunes a language model on preference pairs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint.metadata import find_trained_prompts
from ..checkpoint.schema import Checkpoint, RunRecord, TrainingConfig
from ..data.split import Split
from ..data.trained_prompts import TrainedPrompts
from ..errors import require
from ..generation.evaluation import Judging, SampleEvaluation
from ..internals.lightning import has_trainer
from ..models.architecture import get_vocab_size
from ..models.builder import ModelSpec
from ..models.loader import ModelLoader, hash_parameters
from ..models.lora import Lora
from ..models.probe import probe_model
from ..models.reference import Reference, ReferenceScores
from ..models.scorer import Scorer
from ..objectives import Objective
from ..trainer_state import get_device_context, is_fitting, is_sharded
from ..uncertainty.base import Uncertainty
from ..uncertainty.gradient_variance import GradientVariance
from .default_method import UnnamedObjective, has_earlier_default_method, resolve_method
from .language import LanguageModule
from .stored_options import restore_preference_options


class PreferenceModule(LanguageModule):
    """A causal language model, tuned on preferences against a frozen reference.

    Args:
        policy: Load this causal language model, or an adapter on one, from a hub name or a directory. In
            Python it may be a loaded model, which is copied rather than changed.
        objective: Minimize this loss, such as dpo, ipo or simpo. "dpo" is plain DPO, and "rdpo" subtracts the
            Robust DPO paper's gradient-variance estimate from each margin. The default is DPO with the
            estimator that `uncertainty` selects.
        uncertainty: Adjust each pair's margin, weight or label with this estimator, such as label_noise or
            style. If no objective is named either, the default softens labels that are probably wrong and
            shifts margins by feature uncertainty.
        lora: Train a new LoRA adapter, rather than all parameters or the adapter that `policy` is. In Python
            it may be a `peft.LoraConfig`.
        beta: Set β, the strength of the KL penalty toward the reference model. The default is 0.1, or in
            evaluation the value that the export or checkpoint was trained with.
        learning_rate: Use this peak learning rate. The default is 1e-4 for an adapter and 1e-6 otherwise.
        warmup_fraction: Raise the learning rate linearly over this fraction of the steps.
        weight_decay: Apply this weight decay to every trainable parameter.
        reference: Load the reference model from this hub name or directory. The default is the policy as it
            starts. In evaluation, an export uses the reference that it was trained against, and any other
            adapter uses its base model.
        packing: Compute each prompt once for all of its completions, without padding, if a check at start-up
            shows that to be correct for the model.
        cache_dir: Cache tokens and reference scores in this directory. The default is
            `$XDG_CACHE_HOME/rdpo_lightning`.
        reward_model: In a test, score samples from the policy and the reference with this reward model or
            sequence classifier.
        judging: Set how the samples for `reward_model` are drawn and scored.

    Attributes:
        evaluation: With a reward model, holds the last test's samples and their metrics.
        uses_default_method: Whether neither an objective nor an estimator was named.
    """

    default_estimator_class = GradientVariance
    full_learning_rate = 1e-6
    restore_options = staticmethod(restore_preference_options)
    reference: Reference

    # A union's first class is the one that a bare `--model.uncertainty.alpha` configures.
    def __init__(
        self,
        policy: str | Path | nn.Module,
        objective: UnnamedObjective | Objective | str | None = None,
        lora: Lora | None = None,
        uncertainty: GradientVariance | Uncertainty | str | None = None,
        beta: float | None = None,
        learning_rate: float | None = None,
        warmup_fraction: float = 0.02,
        weight_decay: float = 0.0,
        reference: str | Path | None = None,
        packing: bool = True,
        cache_dir: str | Path | None = None,
        reward_model: str | Path | None = None,
        judging: Judging | None = None,
        **kwargs: Any,
    ) -> None:
        objective, estimator = resolve_method(objective, uncertainty)
        super().__init__(
            policy,
            lora,
            learning_rate,
            warmup_fraction,
            weight_decay,
            packing,
            cache_dir,
            objective=objective,
            uncertainty=estimator,
            beta=beta,
            **kwargs,
        )
        self.uses_default_method = bool(estimator and not uncertainty)
        trust_remote_code = self.loader.trust_remote_code
        self._configured_reference = None
        if reference:
            # It is quantized like the policy, so that the margins measure training and not quantization.
            self._configured_reference = ModelLoader(
                reference, trust_remote_code, quantization=self.loader.quantization
            )
        if self._configured_reference:
            has_same_vocabulary = (
                self._configured_reference.load_tokenizer().get_vocab() == self.tokenizer.get_vocab()
            )
            require(
                has_same_vocabulary, f"--model.reference {reference} has another vocabulary than the policy"
            )
        require(reward_model or not judging, "--model.judging needs --model.reward_model")
        self.evaluation = (
            SampleEvaluation(reward_model, judging or Judging(), trust_remote_code) if reward_model else None
        )
        # This outlasts `detach_evaluation`, after which the caller judges samples of the test prompts.
        self._reward_model_loader = self.evaluation.reward_scorer.loader if self.evaluation else None

    def collect_trained_prompts(self) -> dict[str, TrainedPrompts]:
        records = super().collect_trained_prompts()
        records["the reference"] = find_trained_prompts(self._configured_reference)
        if has_trainer(self) and self.trainer.state.fn == "test":
            records["the reward model"] = find_trained_prompts(self._reward_model_loader)
        return records

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "test" and self.evaluation:
            self.check_can_sample(self.evaluation.judging.new_tokens, "--model.reward_model")

    def detach_evaluation(self) -> SampleEvaluation:
        """Return `evaluation` for the caller to use. `test` then no longer runs it."""
        evaluation, self.evaluation = self.evaluation, None
        assert evaluation is not None
        return evaluation

    def get_untrained_loader(self) -> ModelLoader:
        """Return the configured or recorded reference, or else an adapter's base, or else the policy."""
        if self._configured_reference:
            return self._configured_reference
        if self.metadata:
            return self.metadata.build_reference_loader(self.loader)
        return self.loader.base or self.loader

    def resolve_reference(self) -> tuple[str, str]:
        loader, parameter_hash, is_packed = (
            self.loader,
            self.policy.parameter_hash,
            self.policy.options.is_packed,
        )
        if self.metadata:
            is_own_reference = self.metadata.reference_hash == parameter_hash
        else:  # An adapter from another trainer is evaluated against its base.
            is_own_reference = is_fitting(self.trainer) or not self.loader.base
        if self._configured_reference or not is_own_reference:
            loader = self.get_untrained_loader()
            # `Trainer.test` enables inference mode, and the probe needs gradients.
            with torch.inference_mode(False), self.trainer.strategy.model_sharded_context():
                model = loader.load_causal_lm()
                require(
                    get_vocab_size(model) >= min(get_vocab_size(self.policy.model), len(self.tokenizer)),
                    f"the reference {loader.name} lacks the policy's added tokens; pass --model.reference",
                )
                parameter_hash = hash_parameters(model)
                is_packed = self.can_pack(loader, probe_model(model).packing_limit)
            if self.metadata and not self._configured_reference:
                require(
                    parameter_hash == self.metadata.reference_hash,
                    f"the reference has changed: {loader.name}; pass the original as --model.reference",
                )
        # A stored adapter is merged only if the policy's is, so that the two round alike.
        spec = ModelSpec(
            loader, is_frozen=True, merges_stored_adapter=bool(self.spec.lora or not self.loader.base)
        )
        self.reference = Reference(spec, parameter_hash, is_packed, self.cache)
        return loader.name, parameter_hash

    def compute_reference_scores(self, splits: dict[str, Split]) -> dict[str, ReferenceScores]:
        estimators = self.list_estimators() if is_fitting(self.trainer) else []
        if not is_fitting(self.trainer):
            self.resolve_reference()
        needs_features = any(estimator.needs_features for estimator in estimators)
        zero_scores = super().compute_reference_scores(splits)
        if not self.objective.needs_reference:
            if not (needs_features or any(estimator.needs_reference for estimator in estimators)):
                return zero_scores
            splits = {"train": splits["train"]}  # Estimators do not read the held-out splits.
        device_context = get_device_context(self.trainer)
        budget = self.data.get_token_budget(device_context.device)
        feature_split_name = "train" if needs_features else None

        @contextmanager
        def provide_compiled_scorer() -> Iterator[Scorer]:
            with self._provide_initial_scorer() as scorer:
                self.compilation.enable_for_scoring(scorer, next(iter(splits.values())), budget)
                yield scorer

        reference = replace(self.reference, compiled_options=self.compilation.options)
        return zero_scores | reference.score_splits(
            splits, device_context, budget, provide_compiled_scorer, feature_split_name
        )

    @contextmanager
    def _provide_initial_scorer(self) -> Iterator[Scorer]:
        # Under FSDP a checkpoint is loaded only after the reference pass of `fit`.
        is_initial = (
            self.reference.spec.loader is self.loader and self._is_freshly_loaded and is_fitting(self.trainer)
        )
        if is_sharded(self.trainer) and is_initial:
            yield self.policy
        else:
            with self.provide_reference() as scorer:
                yield scorer

    @contextmanager
    def provide_reference(self) -> Iterator[Scorer]:
        """Yield the policy if it can act as the reference, which avoids loading a second copy."""
        can_reuse_policy = self.reference.spec.loader is self.loader and not is_sharded(self.trainer)
        if can_reuse_policy and self.spec.lora:
            with self.policy.model.disable_adapter():
                yield self.policy
        elif (
            can_reuse_policy
            and not self.spec.trains_adapter
            and hash_parameters(self.policy.model) == self.policy.parameter_hash
        ):
            yield self.policy
        else:
            yield self.reference.build_scorer(get_device_context(self.trainer))

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        if self.evaluation:
            for section in self.evaluation.evaluate(self.build_sampling_context(), self.provide_reference):
                self.report.add_section(self, section)

    def restore_run(self, stored: RunRecord, checkpoint: Checkpoint) -> None:
        is_resuming = has_trainer(self) and is_fitting(self.trainer)
        require(
            not (is_resuming and self.uses_default_method and has_earlier_default_method(stored)),
            "cannot resume a run that used κ̂ with the default method, which is no longer κ̂; "
            'pass --model.objective rdpo, or objective="rdpo" in Python',
        )
        super().restore_run(stored, checkpoint)

    def get_training_config(self) -> TrainingConfig:
        return replace(super().get_training_config(), reference_hash=self.reference.parameter_hash)

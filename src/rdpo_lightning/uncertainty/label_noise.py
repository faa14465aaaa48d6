"""Soft labels: each pair is also trained on reversed, in proportion to the probability of a wrong label."""

import logging
from contextlib import suppress
from pathlib import Path

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import require
from ..models.loader import CustomCodeError
from .base import OptionalWrapper, Uncertainty
from .context import TrainingContext
from .label_model.evidence import LabelEvidence
from .label_model.model import LabelModel
from .reward_evidence import load_reward_scorer, score_pairs
from .text_encoder import DEFAULT_ENCODER, TextEncoder

log = logging.getLogger(__name__)
_ENCODER_OPTION = "--model.uncertainty.encoder"
_REWARD_MODEL_OPTION = "--model.uncertainty.reward_model"


class LabelNoise(OptionalWrapper):
    """Predicts each label from the others, and trains on the probability that it is wrong.

    Args:
        encoder: Take a second set of features from this sentence encoder, or from none if it is null.
        source: Also apply this estimator's shifts and weights.
        reward_model: Use this reward model's scores as further evidence.
        assumes_rater_noise: Allow for errors on close pairs even where no votes measure them. Otherwise
            training uses the least rater noise that the labels allow.
        min_error_rate: The labels are used as they are unless the error rate's whole interval reaches this.

    Attributes:
        labels: The fitted `LabelModel`, in the order of `data.frame()`, once `fit` has begun.
    """

    needs_features = True

    def __init__(
        self,
        encoder: str | Path | None = DEFAULT_ENCODER,
        source: Uncertainty | None = None,
        reward_model: str | Path | None = None,
        assumes_rater_noise: bool = False,
        min_error_rate: float = 0.0,
    ) -> None:
        require(
            0 <= min_error_rate <= 1,
            f"--model.uncertainty.min_error_rate must be between 0 and 1, got {min_error_rate}",
        )
        super().__init__(source)
        self.encoder = str(encoder) if encoder else None
        self.reward_model = str(reward_model) if reward_model else None
        self.assumes_rater_noise = assumes_rater_noise
        self.min_error_rate = min_error_rate
        # A wrong name must fail before the reference pass. `trust_remote_code` is not known yet.
        if encoder:
            with suppress(CustomCodeError):
                TextEncoder(encoder, _ENCODER_OPTION)
        if reward_model:
            with suppress(CustomCodeError):
                load_reward_scorer(reward_model, _REWARD_MODEL_OPTION)
        self.labels: LabelModel

    def initialize(self, context: TrainingContext) -> None:
        self.fit_labels(context)

    def fit_labels(self, context: TrainingContext, style_differences: NDArray | None = None) -> LabelEvidence:
        """Initialize, with any [pairs, features] style differences as biases, and return what was fitted."""
        super().initialize(context)
        evidence = self._build_evidence(context)
        self.labels = evidence.fit_label_model(style_differences)
        if context.device_context.rank == 0:
            action = "uses soft labels" if self.uses_soft_labels else "takes the labels as they are"
            log.info("%s Training %s.", self.labels, action)
        return evidence

    def _build_evidence(self, context: TrainingContext) -> LabelEvidence:
        model, device_context = context.language_model, context.device_context
        feature_sets, reward_scores = [model.get_features()], None
        if self.encoder:
            text_encoder = TextEncoder(self.encoder, _ENCODER_OPTION, model.trust_remote_code)
            feature_sets.append(
                text_encoder.encode(model.split, model.tokenizer, model.cache, device_context)
            )
        if self.reward_model:
            scorer = load_reward_scorer(self.reward_model, _REWARD_MODEL_OPTION, model.trust_remote_code)
            reward_scores = score_pairs(
                scorer, model.split, model.read_rows, model.formatting, model.cache, device_context
            )
        return LabelEvidence(model.split, feature_sets, reward_scores)

    @property
    def uses_soft_labels(self) -> bool:
        return self.labels.informative and self.labels.error_interval[0] >= self.min_error_rate

    def get_flip_probabilities(self, pair_indices: Tensor) -> Tensor:
        if not self.uses_soft_labels:
            return torch.zeros(len(pair_indices))
        return (self.labels.p_wrong if self.assumes_rater_noise else self.labels.p_wrong_lower)[pair_indices]

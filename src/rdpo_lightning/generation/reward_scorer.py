"""A reward model or any other sequence classifier, as a function from completions to scores."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
lazy from transformers import PreTrainedTokenizerBase

from ..checkpoint.metadata import TrainingMetadata
from ..data.encoder import RowEncoder
from ..data.formatting import Formatting
from ..data.messages import format_content
from ..data.padding import iterate_padded_batches
from ..data.rows import Exchange
from ..data.truncation import Limits
from ..distributed.device import DeviceContext
from ..errors import DivergedError, require
from ..models.builder import ModelSpec, build_scorer
from ..models.fast_layers import install_forwards
from ..models.loader import ModelLoader
from ..models.precision import Fp32Overrides, PrecisionPolicy
from ..reports.progress import Progress
from .scoring import score_completions


class RewardScorer:
    """Scores a completion by a model's single output, or by the probability of one of its classes.

    Args:
        label: That class. It may be None if one is named "positive".
        label_option: The name of `label` in error messages.
    """

    def __init__(
        self, name: str | Path, label: str | None, label_option: str, trust_remote_code: bool = False
    ) -> None:
        self.loader = ModelLoader(name, trust_remote_code)
        require(self.loader.is_classifier, f"{name} is not a reward model or sequence classifier")
        labels = self.loader.config.id2label
        matches = [index for index, text in labels.items() if text.lower() == (label or "positive").lower()]
        require(
            matches or (len(labels) == 1 and not label),
            f"{label_option} must be one of the classifier's classes, {list(labels.values())}, got {label!r}",
        )
        self._output_index = matches[0] if matches else 0
        self._is_single_named_class = len(labels) == 1 and bool(matches)
        self.label = labels[self._output_index]

    def score(
        self,
        exchanges: Sequence[Exchange],
        device_context: DeviceContext,
        is_conversational: bool = False,
        uses_fp32: bool = True,
    ) -> Tensor:
        """Return [completions] scores, for each exchange in turn. The model is loaded for this call.

        Args:
            is_conversational: Whether text is a user's turn and the assistant's reply.
            uses_fp32: For a classifier. Half precision is enough for a mean, but it causes ties.
        """
        tokenizer = self.loader.load_tokenizer()
        limits = Limits(min(self.loader.max_positions, tokenizer.model_max_length))
        if metadata := TrainingMetadata.find(self.loader):
            scores = self._score_as_trained(
                exchanges, RowEncoder(tokenizer, limits, metadata.formatting), device_context
            )
        else:
            is_conversational = is_conversational or any(isinstance(item.prompt, list) for item in exchanges)
            sequences = _tokenize_for_classifier(exchanges, tokenizer, limits, is_conversational)
            with nullcontext() if uses_fp32 else device_context.autocast():
                scores = self._classify(sequences, device_context)
        if not scores.isfinite().all():
            raise DivergedError(f"the scores of {self.loader.name} are not finite")
        return scores

    def _score_as_trained(
        self, exchanges: Sequence[Exchange], encoder: RowEncoder, device_context: DeviceContext
    ) -> Tensor:
        rows = encoder.encode(exchanges)
        max_length = max((len(row.prompt) + len(ids) for row in rows for ids in row.completions), default=0)
        spec = ModelSpec(self.loader, "reward", is_frozen=True)
        scorer = build_scorer(spec, PrecisionPolicy(device_context.dtype), max_length, device_context.device)
        prompts = [np.array(row.prompt) for row in rows]
        return score_completions(
            scorer, device_context, prompts, [list(map(np.array, row.completions)) for row in rows]
        )

    @torch.no_grad()
    def _classify(self, sequences: list[list[int]], device_context: DeviceContext) -> Tensor:
        model = self.loader.load_classifier().to(device_context.device)
        install_forwards(model, Fp32Overrides())
        config, scores = model.config, torch.empty(len(sequences))
        batches = iterate_padded_batches(
            sequences, config.get_text_config().pad_token_id, device_context.device
        )
        with Progress(
            desc="Scoring", unit="completions", total=len(sequences), disable=device_context.is_quiet
        ) as progress:
            for batch in batches:
                outputs = (
                    model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits.float().cpu()
                )
                if config.problem_type == "multi_label_classification" or self._is_single_named_class:
                    outputs = outputs.sigmoid()
                elif config.num_labels > 1 and config.problem_type != "regression":
                    outputs = outputs.softmax(-1)
                scores[batch.indices] = outputs[:, self._output_index]
                progress.update(len(batch.indices))
        return scores


def _tokenize_for_classifier(
    exchanges: Sequence[Exchange], tokenizer: PreTrainedTokenizerBase, limits: Limits, is_conversational: bool
) -> list[list[int]]:
    if is_conversational and tokenizer.chat_template:
        # No token has the id -1, so the whole conversation is kept, as in `apply_chat_template`.
        rows = RowEncoder(tokenizer, limits, Formatting("chat", reward_pad_token_id=-1)).encode(exchanges)
        return [[*row.prompt, *ids[:-1]] for row in rows for ids in row.completions]
    texts = [
        format_content(item.prompt + completion) for item in exchanges for completion in item.completions
    ]
    if not texts:
        return []
    tokenizer.truncation_side = "left"  # The completion is what is scored.
    truncation = {"truncation": True, "max_length": limits.max_length} if limits.max_length < 2**31 else {}
    return tokenizer(texts, split_special_tokens=True, **truncation)["input_ids"]

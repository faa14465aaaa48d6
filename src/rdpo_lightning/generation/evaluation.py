"""Scoring the test pairs and sampled completions with a reward model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.messages import format_content
from ..data.rows import Exchange
from ..distributed.collectives import all_gather_concatenated, all_gather_list
from ..errors import require_minimum
from ..metrics import Metrics, score_wins
from ..models.scorer import Scorer
from .prompt_set import PromptSet, Samples, SamplingContext
from .reward_scorer import RewardScorer
from .scoring import score_completions


@dataclass
class Judging:
    """How `test` draws and scores samples.

    Args:
        prompts: Complete at most this many test prompts.
        samples: Draw this many completions of each prompt from the policy, and as many from the reference.
        new_tokens: Limit a completion to this many tokens.
        label: Use the probability of this class of a classifier as the reward. The default is "positive".
        lower_is_better: Negate the score, as for toxicity.
        sees_prompt: Score the prompt and the completion together, rather than the completion alone.
        seed: Select the prompts and the completions with this seed.
    """

    prompts: int = 256
    samples: int = 1
    new_tokens: int = 128
    label: str | None = None
    lower_is_better: bool = False
    sees_prompt: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in {"prompts": 1, "samples": 1, "new_tokens": 1, "seed": 0}.items():
            require_minimum(f"--model.judging.{name}", getattr(self, name), minimum)


class MetricSection(NamedTuple):
    """One section of a report: [items] metrics, the reference's if any, and each item's prompt.

    Attributes:
        source: The source of a mixture that the section is restricted to. It is part of each logged name.
    """

    title: str
    metrics: Metrics
    reference_metrics: Metrics
    prompt_ids: Tensor
    source: str | None = None


ReferenceProvider = Callable[[], AbstractContextManager[Scorer]]


class SampleEvaluation:
    """Computes a reward model's metrics for `test`.

    Attributes:
        samples: For each sample, its `row`, the policy's `response` and the `reference_response`.
        figures: The policy's metrics for each sample.
    """

    def __init__(self, reward_model: str | Path, judging: Judging, trust_remote_code: bool) -> None:
        self.reward_scorer = RewardScorer(
            reward_model, judging.label, "--model.judging.label", trust_remote_code
        )
        self.judging = judging
        self.samples: list[dict[str, Any]] = []
        self.figures: Metrics = {}

    def select_prompts(self, context: SamplingContext) -> PromptSet:
        return PromptSet(context, self.judging.prompts, self.judging.new_tokens, self.judging.seed)

    def score(self, exchanges: list[Exchange], context: SamplingContext, uses_fp32: bool = True) -> Tensor:
        """Return [completions] rewards."""
        if not self.judging.sees_prompt:
            exchanges = [
                Exchange(item.location, "", list(map(format_content, item.completions))) for item in exchanges
            ]
        is_conversational = self.judging.sees_prompt and context.encoder.formatting.template != "plain"
        scores = self.reward_scorer.score(exchanges, context.device_context, is_conversational, uses_fp32)
        return -scores if self.judging.lower_is_better else scores

    def evaluate(self, context: SamplingContext, provide_reference: ReferenceProvider) -> list[MetricSection]:
        device_context, prompts = context.device_context, self.select_prompts(context)
        samples = prompts.sample(context.policy, self.judging.samples, stream=0)
        logps = score_completions(context.policy, device_context, prompts.prompt_ids, samples.token_ids)
        with provide_reference() as reference:
            reference_samples = prompts.sample(reference, self.judging.samples, stream=1)
            reference_logps = score_completions(
                reference, device_context, prompts.prompt_ids, samples.token_ids
            )
        del reference  # The reward model needs its memory.

        local_pairs = context.split.select(slice(device_context.rank, None, device_context.world_size))
        exchanges = prompts.build_exchanges(samples) + prompts.build_exchanges(reference_samples)
        indices_in_row = local_pairs.get_completion_field("index_in_row").tolist()
        for row_index, indices in zip(local_pairs.examples["row"].tolist(), indices_in_row, strict=True):
            row = context.rows[row_index]
            exchanges.append(row.with_completions([row.completions[index] for index in indices]))
        scores = self.score(exchanges, context)
        rewards, reference_rewards, pair_rewards = scores.split(
            [len(logps), len(logps), 2 * len(local_pairs)]
        )

        margins = all_gather_concatenated(pair_rewards[::2] - pair_rewards[1::2])
        pair_section = MetricSection(
            "The reward model on the same pairs, whatever the policy",
            {"reward_model/margins": margins, "reward_model/accuracies": score_wins(margins)},
            {},
            all_gather_concatenated(torch.tensor(local_pairs.prompt_ids)),
        )
        self.figures = _gather_sample_metrics(samples, rewards, reference_rewards, logps - reference_logps)
        reference_metrics = _gather_sample_metrics(
            reference_samples, reference_rewards, reference_rewards, torch.zeros_like(logps)
        )
        self.samples = all_gather_list(
            [
                {"row": row.index, "response": text, "reference_response": reference_text}
                for row, texts, reference_texts in zip(
                    prompts.rows, samples.texts, reference_samples.texts, strict=True
                )
                for text, reference_text in zip(texts, reference_texts, strict=True)
            ]
        )
        row_indices = torch.tensor([sample["row"] for sample in self.samples])
        title = (
            f"{len(row_indices)} samples of up to {self.judging.new_tokens} tokens, "
            f"for {len(row_indices.unique())} prompts"
        )
        return [pair_section, MetricSection(title, self.figures, reference_metrics, row_indices)]


def _gather_sample_metrics(
    samples: Samples, rewards: Tensor, baseline_rewards: Tensor, log_ratios: Tensor
) -> Metrics:
    metrics = {
        "samples/reward": rewards,
        "samples/reward_gain": rewards - baseline_rewards,
        "samples/win_rate": score_wins(rewards - baseline_rewards),
        "samples/kl": log_ratios,
        "samples/length": torch.tensor([float(len(ids)) for group in samples.token_ids for ids in group]),
    }
    return {name: all_gather_concatenated(values) for name, values in metrics.items()}

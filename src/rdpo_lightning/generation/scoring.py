"""Scoring completions that are not part of a data set."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.loaders import batch_completions
from ..data.packing import Completion, TokenIds, pack_completions
from ..data.sampler import TokenBudget
from ..distributed.device import DeviceContext
from ..models.reference import ScoreFunction
from ..reports.progress import Progress


@torch.no_grad()
def score_completions(
    scorer: ScoreFunction,
    device_context: DeviceContext,
    prompts: Sequence[TokenIds],
    completion_ids: Sequence[Sequence[TokenIds]],
    returns_features: bool = False,
) -> Tensor:
    """Return [completions] values, or [completions, hidden size] features, for each prompt in turn."""
    prompt_indices = [index for index, group in enumerate(completion_ids) for _ in group]
    completions = [
        Completion.from_marked_ids(prompt_ids, marked_ids)
        for prompt_ids, group in zip(prompts, completion_ids, strict=True)
        for marked_ids in group
    ]
    prompt_lengths = [len(completion.prompt_ids) for completion in completions]
    budget = TokenBudget.resolve(None, max(prompt_lengths, default=0), device_context.device)
    batches = batch_completions(
        prompt_indices, prompt_lengths, [len(item.input_ids) for item in completions], budget
    )
    results = []
    with device_context.autocast():
        for indices in Progress(batches, desc="Scoring", unit="batches", disable=device_context.is_quiet):
            batch = pack_completions([[completions[index]] for index in indices]).to(device_context.device)
            output = scorer(batch, returns_values=not returns_features, returns_features=returns_features)
            results.append(output.get_features() if returns_features else output.get_values())
    return torch.cat(results)[:, 0].cpu() if results else torch.empty(0)

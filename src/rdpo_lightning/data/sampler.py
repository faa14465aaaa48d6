"""Which examples go in which optimizer step, on which rank and in which micro-batch."""

import heapq
import math
import random
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import torch

from .examples import Examples

# A run of unknown length is planned this far ahead to find its largest step.
_LOOKAHEAD_EPOCHS = 32


class TokenBudget(NamedTuple):
    """The maximum number of tokens in a forward pass, and in one that holds a single prompt's tree."""

    batch_tokens: int
    tree_tokens: int

    @classmethod
    def resolve(
        cls, configured: int | None, max_length: int, device: torch.device, default: int | None = None
    ) -> Self:
        if configured:
            return cls(configured, configured)
        batch_tokens = default or get_default_token_budget(device)
        return cls(batch_tokens, max(batch_tokens, 2 * max_length))  # A single pair may be that long.


def get_default_token_budget(device: torch.device) -> int:
    return 8192 if device.type == "cuda" else 1024


class PromptGroup(NamedTuple):
    """Indices that run together, and their token count with everything that they share counted once."""

    token_count: int
    indices: list[int]


def split_prompt_group(examples: Examples, indices: list[int], max_tokens: int) -> list[PromptGroup]:
    """Split one prompt's examples into consecutive groups of at most `max_tokens`, where possible."""
    if len(indices) == 1:
        return [PromptGroup(examples.token_counts[indices[0]], indices)]
    groups: list[PromptGroup] = []
    group_lengths: dict[Hashable, int] = {}
    for index in indices:
        lengths = examples.get_sequence_lengths(index)
        if groups and sum((group_lengths | lengths).values()) <= max_tokens:
            group_lengths, members = group_lengths | lengths, groups.pop().indices
        else:
            group_lengths, members = lengths, []
        groups.append(PromptGroup(sum(group_lengths.values()), [*members, index]))
    return groups


def fill_batches_in_order(groups: list[PromptGroup], max_tokens: int) -> list[list[int]]:
    """Concatenate consecutive groups into batches of at most `max_tokens`. A larger group runs alone."""
    batches: list[list[int]] = []
    free_tokens = 0
    for group in groups:
        if group.token_count > free_tokens:
            batches.append([])
            free_tokens = max_tokens
        batches[-1] += group.indices
        free_tokens -= group.token_count
    return batches


def assign_to_micro_batches(groups: list[PromptGroup], micro_batch_count: int) -> list[list[PromptGroup]]:
    """Balance token counts across micro-batches by longest-processing-time-first scheduling."""
    micro_batches: list[list[PromptGroup]] = [[] for _ in range(micro_batch_count)]
    loads = [(0, index) for index in range(micro_batch_count)]
    for group in sorted(groups, reverse=True):
        token_count, index = loads[0]
        micro_batches[index].append(group)
        heapq.heapreplace(loads, (token_count + group.token_count, index))
    return micro_batches


def count_micro_batches(steps: list[list[PromptGroup]], max_tokens: int, world_size: int) -> int:
    """Return the fewest micro-batches per rank with which every step fits. A larger group runs alone."""
    count = 1
    while not all(
        len(groups) == 1 or _count_tokens(groups) <= max_tokens
        for step in steps
        for groups in assign_to_micro_batches(step, count * world_size)
    ):
        count += 1
    return count


def _count_tokens(groups: list[PromptGroup]) -> int:
    return sum(group.token_count for group in groups)


def _list_indices(groups: list[PromptGroup]) -> list[int]:
    return [index for group in groups for index in group.indices]


@dataclass(frozen=True)
class TrainBatchSampler:
    """A seeded order of optimizer steps, each split into the same number of micro-batches on every rank.

    Attributes:
        batch_size: The number of examples in a step, over all ranks.
        step_count: The length of the run; infinite if unknown.
        allows_idle: Whether a small step leaves micro-batches idle, rather than spreading over all of them.
    """

    examples: Examples
    batch_size: int
    budget: TokenBudget
    seed: int
    steps_per_epoch: int
    step_count: float
    rank: int = 0
    world_size: int = 1
    allows_idle: bool = True

    @cached_property
    def micro_batch_count(self) -> int:
        """The fewest micro-batches per rank and step that keep the whole run within the token budget."""
        return count_micro_batches(self._lookahead_steps, self.budget.batch_tokens, self.world_size)

    def list_global_batches(self, epoch: int) -> list[list[int]]:
        """Return the example indices of each step of an epoch."""
        groups = self.examples.prompt_groups.copy()
        random.Random(f"{self.seed} {epoch}").shuffle(groups)
        order = [index for group in groups for index in group]
        size = self.batch_size
        return [order[step * size : (step + 1) * size] for step in range(self.steps_per_epoch)]

    def split_global_batch(self, indices: list[int]) -> list[list[int]]:
        """Return this rank's micro-batches that are not idle. An empty one is a padding batch."""
        micro_batches = self._assign(self._group_by_prompt(indices))
        return list(map(_list_indices, micro_batches[self.rank :: self.world_size]))

    def split_without_sharing(self, indices: list[int]) -> list[list[int]]:
        """Return this rank's micro-batches for passes in which examples share no token."""
        groups = [PromptGroup(self.examples.token_counts[index], [index]) for index in indices]
        count = count_micro_batches([groups], self.budget.batch_tokens, self.world_size)
        micro_batches = assign_to_micro_batches(groups, count * self.world_size)
        return list(map(_list_indices, micro_batches[self.rank :: self.world_size]))

    def find_largest_micro_batch(self) -> list[int]:
        micro_batches = (groups for step in self._lookahead_steps for groups in self._assign(step))
        return _list_indices(max(micro_batches, key=_count_tokens))

    def _assign(self, groups: list[PromptGroup]) -> list[list[PromptGroup]]:
        count = self.micro_batch_count
        if self.allows_idle:
            count = min(count, count_micro_batches([groups], self.budget.batch_tokens, self.world_size))
        return assign_to_micro_batches(groups, count * self.world_size)

    def _group_by_prompt(self, indices: list[int]) -> list[PromptGroup]:
        """A prompt's examples are split if they exceed the budget, or the step's tokens per rank."""
        max_tokens = self.budget.tree_tokens
        if self.world_size > 1:
            step_tokens = sum(self.examples.token_counts[index] for index in indices)
            max_tokens = min(max_tokens, math.ceil(step_tokens / self.world_size))
        runs = groupby(indices, key=self.examples.prompt_ids.__getitem__)
        return [
            group for _, run in runs for group in split_prompt_group(self.examples, list(run), max_tokens)
        ]

    @cached_property
    def _lookahead_steps(self) -> list[list[PromptGroup]]:
        """The run's steps, largest first, so that too few micro-batches are detected at once."""
        step_count = int(min(self.step_count, _LOOKAHEAD_EPOCHS * self.steps_per_epoch))
        epochs = range(math.ceil(step_count / self.steps_per_epoch))
        steps = [indices for epoch in epochs for indices in self.list_global_batches(epoch)][:step_count]
        return sorted(map(self._group_by_prompt, steps), key=_count_tokens, reverse=True)

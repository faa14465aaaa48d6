"""What the sampler and the training step need to know about a set of examples, whatever the policy."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ..distributed.device import copy_to_device
from ..objectives import ExtraColumn, PairScores
from ..storage.hashing import hash_bytes
from .packing import PackedBatch
from .source_ranges import SourceRanges


@dataclass(frozen=True)
class ExampleLabels:
    """The data set's values for each example. Column 0 is the chosen completion, and column 1 the rejected.

    Attributes:
        row_indices: [examples] the source row of each.
        completion_lengths: [examples, completions] the number of scored tokens.
        loss_weights: [examples].
        margin_offsets: [examples] what the `kappa` and `margin` columns add to the training margin.
        votes: [examples, completions].
        extra_lengths: For each column that is scored after the completions, [examples] its token count.
        sources: The source that each of `row_indices` belongs to.
    """

    row_indices: Tensor
    completion_lengths: Tensor
    loss_weights: Tensor
    margin_offsets: Tensor
    votes: Tensor
    extra_lengths: dict[ExtraColumn, Tensor] = field(default_factory=dict)
    sources: SourceRanges = field(default_factory=SourceRanges)

    @cached_property
    def columns_hash(self) -> str:
        return hash_bytes(torch.cat([self.loss_weights, self.margin_offsets]).numpy().tobytes())

    @cached_property
    def votes_hash(self) -> str:
        return hash_bytes(self.votes.numpy().tobytes())

    def build_scores(
        self,
        indices: Tensor,
        logps: Tensor,
        reference_logps: Tensor,
        beta: float,
        shifts: Tensor | None = None,
    ) -> PairScores:
        """Combine the policy's [indices, completions] `logps` with the other values, on their device.

        `reference_logps` covers all examples, and `shifts` those at `indices`. Columns after the second
        are those of `extra_lengths`; an estimator's passes omit them.
        """
        reference, lengths, votes = (
            copy_to_device(values[indices], logps.device)
            for values in (reference_logps, self.completion_lengths, self.votes)
        )
        shifts = None if shifts is None else copy_to_device(shifts, logps.device)
        if logps.shape[1] <= 2:
            return PairScores(logps, reference, beta, lengths, votes, shifts)
        scores = PairScores(logps[:, :2], reference[:, :2], beta, lengths, votes, shifts)
        for column, (name, all_lengths) in enumerate(self.extra_lengths.items(), start=2):
            extra_lengths = copy_to_device(all_lengths[indices], logps.device)
            if name == "prompt":
                prompt_logps = logps[:, column] * (extra_lengths > 0)
                scores = replace(scores, prompt_logps=prompt_logps, prompt_lengths=extra_lengths)
            else:
                ratios = logps - reference
                tail_ratios = (ratios[:, :2] - ratios[:, column, None]) * (lengths > extra_lengths[:, None])
                scores = replace(scores, tail_ratios=tail_ratios)
        return scores


class Examples(ABC):
    """Indexed examples. An example is a pair of completions, or for SFT a single one."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def labels(self) -> ExampleLabels: ...

    @property
    @abstractmethod
    def content_hash(self) -> str:
        """A hash of the model's inputs."""

    @property
    @abstractmethod
    def prompt_ids(self) -> list[int]:
        """For each example, an id that is equal for those that should be trained on together."""

    @property
    @abstractmethod
    def token_counts(self) -> list[int]:
        """The number of tokens in each example, with no sharing between examples."""

    @abstractmethod
    def get_sequence_lengths(self, index: int) -> dict[Hashable, int]:
        """Return the lengths of an example's prompt and completions, under keys that are equal if shared."""

    @abstractmethod
    def collate(self, indices: Sequence[int], shares_prompts: bool = True) -> PackedBatch | Tensor:
        """Return the policy's input. For no indices, return a minimal input for a padding batch."""

    @cached_property
    def prompt_groups(self) -> list[list[int]]:
        """The examples' indices, grouped by prompt."""
        groups: dict[int, list[int]] = {}
        for index, prompt_id in enumerate(self.prompt_ids):
            groups.setdefault(prompt_id, []).append(index)
        return list(groups.values())

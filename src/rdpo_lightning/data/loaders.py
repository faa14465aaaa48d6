"""The iterables that Lightning takes as data loaders. They yield collated tensors."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ..distributed.device import DeviceContext, copy_to_device
from .packing import PackedBatch, pack_completions
from .sampler import PromptGroup, TokenBudget, TrainBatchSampler, fill_batches_in_order, split_prompt_group
from .split import Split


@dataclass(frozen=True)
class GlobalBatch:
    """One optimizer step.

    Attributes:
        indices: [examples] on all ranks.
        micro_batch_count: On each rank, idle ones included.
    """

    indices: Tensor
    micro_batch_count: int


class MicroBatch:
    """One forward pass. It is not a dataclass, so that Lightning moves only `inputs` to the device.

    Attributes:
        indices: [items] the examples, or in evaluation the distinct completions. A padding batch has none:
            it keeps the ranks synchronized, and has zero loss weight.
        inputs: The policy's input, or None if the micro-batch is idle on every rank.
        index_in_step: In training, its index among the micro-batches of `global_batch`.
    """

    def __init__(
        self,
        indices: Sequence[int] | Tensor,
        inputs: PackedBatch | Tensor | None,
        global_batch: GlobalBatch | None = None,
        index_in_step: int = 0,
    ) -> None:
        self.indices = torch.as_tensor(indices, dtype=torch.int64)
        self.inputs = inputs
        self.global_batch = global_batch
        self.index_in_step = index_in_step

    @property
    def ends_step(self) -> bool:
        return self.global_batch is not None and self.index_in_step == self.global_batch.micro_batch_count - 1

    def to(self, device: torch.device, non_blocking: bool = True) -> MicroBatch:
        if isinstance(self.inputs, Tensor):
            return MicroBatch(
                self.indices, copy_to_device(self.inputs, device), self.global_batch, self.index_in_step
            )
        return MicroBatch(
            self.indices, self.inputs and self.inputs.to(device), self.global_batch, self.index_in_step
        )


class TrainLoader:
    """Yields the rest of the epoch in which `get_global_step()` lies, so a resumed run continues exactly."""

    def __init__(self, sampler: TrainBatchSampler, get_global_step: Callable[[], int]) -> None:
        self.sampler = sampler
        self._get_global_step = get_global_step
        self._remaining: Iterator[MicroBatch] = iter(())
        self._prefetched: deque[MicroBatch] = deque()

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch * self.sampler.micro_batch_count

    # Lightning warns on resuming a loader without these two. The Trainer's global step is the only state.
    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        pass

    def __iter__(self) -> Iterator[MicroBatch]:
        self._remaining, self._prefetched = self._collate_epoch(), deque()
        while batch := (self._prefetched.popleft() if self._prefetched else next(self._remaining, None)):
            yield batch

    def prefetch(self, device: torch.device) -> None:
        """Collate and copy the next micro-batch that is not idle. Call this while the device is busy."""
        for batch in self._remaining:
            self._prefetched.append(batch.to(device))
            if batch.inputs is not None:
                break

    def _collate_epoch(self) -> Iterator[MicroBatch]:
        sampler = self.sampler
        epoch, completed_steps = divmod(self._get_global_step(), sampler.steps_per_epoch)
        for step_indices in sampler.list_global_batches(epoch)[completed_steps:]:
            global_batch = GlobalBatch(torch.tensor(step_indices), sampler.micro_batch_count)
            micro_batches = sampler.split_global_batch(step_indices)
            idle_count = sampler.micro_batch_count - len(micro_batches)
            for index_in_step in range(idle_count):
                yield MicroBatch([], None, global_batch, index_in_step)
            for index_in_step, indices in enumerate(micro_batches, start=idle_count):
                yield MicroBatch(indices, sampler.examples.collate(indices), global_batch, index_in_step)


class EvaluationLoader:
    """Yields this rank's batches, with padding batches so that all ranks make the same number of passes."""

    def __init__(
        self,
        batches: list[list[int]],
        collate: Callable[[list[int]], PackedBatch],
        device_context: DeviceContext,
    ) -> None:
        padding: list[list[int]] = [[]] * (-len(batches) % device_context.world_size)
        self._batches = (batches + padding)[device_context.rank :: device_context.world_size]
        self._collate = collate

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (MicroBatch(indices, self._collate(indices)) for indices in self._batches)


def batch_examples(split: Split, budget: TokenBudget) -> list[list[int]]:
    """Return batches of example indices, in file order."""
    groups = [
        group
        for indices in split.prompt_groups
        for group in split_prompt_group(split, indices, budget.tree_tokens)
    ]
    return fill_batches_in_order(groups, budget.batch_tokens)


def batch_distinct_completions(split: Split, budget: TokenBudget) -> list[list[int]]:
    """Return batches of consecutive indices into `split.distinct_completions`.

    They depend on the completions and the budget alone, so the policy and the reference round alike.
    """
    records = split.completions[split.distinct_completions.table_indices]
    return batch_completions(
        records["prompt_hash"].tolist(), records["prompt_length"].tolist(), records["length"].tolist(), budget
    )


def batch_completions(
    prompt_keys: list[int], prompt_lengths: list[int], lengths: list[int], budget: TokenBudget
) -> list[list[int]]:
    """Return batches of consecutive completion indices. Neighbours with equal keys share their prompt."""
    groups = []
    for _, run in groupby(range(len(lengths)), key=prompt_keys.__getitem__):
        completions = [PromptGroup(lengths[index], [index]) for index in run]
        prompt_length = prompt_lengths[completions[0].indices[0]]
        for indices in fill_batches_in_order(completions, budget.tree_tokens - prompt_length):
            groups.append(PromptGroup(prompt_length + sum(lengths[index] for index in indices), indices))
    return fill_batches_in_order(groups, budget.batch_tokens)


def collate_distinct_completions(split: Split, indices: list[int]) -> PackedBatch:
    """Pack entries of `split.distinct_completions`, each as a separate example."""
    table_indices = split.distinct_completions.table_indices[indices or [0]]
    return pack_completions([[split.get_completion(table_index)] for table_index in table_indices])

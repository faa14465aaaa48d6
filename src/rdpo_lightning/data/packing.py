"""Packing completions into one row of prompt trees, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..distributed.device import copy_to_device

TokenIds = NDArray[np.int32]
# For each tree, the length of its prompt and then of each of its completions.
TreeLengths = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Completion:
    """The unit that a model scores.

    Attributes:
        prompt_ids: [prompt tokens].
        input_ids: [tokens] that follow the prompt.
        completion_mask: [tokens] True for those whose log-probability counts.
    """

    prompt_ids: TokenIds
    input_ids: TokenIds
    completion_mask: NDArray[np.bool_]

    @classmethod
    def from_marked_ids(cls, prompt_ids: TokenIds, marked_ids: TokenIds) -> Self:
        """Build one from ids in which an unscored token is stored as its bitwise complement."""
        return cls(prompt_ids, np.where(marked_ids < 0, ~marked_ids, marked_ids), marked_ids >= 0)

    @property
    def scored_ids(self) -> TokenIds:
        return self.input_ids[self.completion_mask]


@dataclass(frozen=True, eq=False)
class TreeAttentionMetadata:
    """Which tokens of a packed row attend to which: a completion sees its prompt and itself.

    Variable-length kernels take each prompt or completion as one sequence of queries.

    Attributes:
        cu_seqlens_q, cu_seqlens_k: [sequences + 1] cumulative lengths, from 0.
        key_indices: [cu_seqlens_k[-1]] each sequence's keys in the row: the prompt's, then the sequence's.
        sequence_bounds: [sequences, 4] the start and end of each sequence's prompt keys, and then of the
            sequence itself. A prompt's first range is empty. This tensor stays on the CPU.
    """

    tree_lengths: TreeLengths
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_indices: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    sequence_bounds: Tensor

    @classmethod
    def build(cls, tree_lengths: Sequence[Sequence[int]]) -> Self:
        bounds = [
            (boundaries[0], min(start, boundaries[1]), start, end)
            for boundaries in list_tree_boundaries(tree_lengths)
            for start, end in pairwise(boundaries)
            if end > start
        ]
        query_lengths = [end - start for *_, start, end in bounds]
        key_indices = [np.r_[first:prompt_end, start:end] for first, prompt_end, start, end in bounds]
        key_lengths = list(map(len, key_indices))
        return cls(
            tuple(map(tuple, tree_lengths)),
            torch.from_numpy(np.cumsum([0, *query_lengths], dtype=np.int32)),
            torch.from_numpy(np.cumsum([0, *key_lengths], dtype=np.int32)),
            _concatenate(key_indices),
            max(query_lengths),
            max(key_lengths),
            torch.from_numpy(np.array(bounds, np.int64)),
        )

    def to(self, device: torch.device) -> Self:
        return _copy_fields(self, ("cu_seqlens_q", "cu_seqlens_k", "key_indices"), device)


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """A row that holds each prompt once, followed by its distinct completions.

    Attributes:
        input_ids: [row]. A completion's last token predicts nothing, so it is left out.
        position_ids: [row] each token's position in its sequence of prompt and completion.
        predictor_indices: [scored tokens] the index in the row that predicts each scored token.
        output_indices: The distinct values of `predictor_indices`. Nothing reads the other final states.
        target_ids: [scored tokens].
        target_completions: [scored tokens] the distinct completion that each belongs to.
        example_completions: [examples, completions] each example's distinct completions.
    """

    input_ids: Tensor
    position_ids: Tensor
    predictor_indices: Tensor
    output_indices: Tensor
    target_ids: Tensor
    target_completions: Tensor
    example_completions: Tensor
    attention: TreeAttentionMetadata

    @property
    def completion_count(self) -> int:
        return sum(len(lengths) - 1 for lengths in self.attention.tree_lengths)

    def to(self, device: torch.device) -> Self:
        names = [field.name for field in fields(self) if field.name != "attention"]
        return replace(_copy_fields(self, names, device), attention=self.attention.to(device))

    def sum_by_completion(self, values: Tensor) -> Tensor:
        """Reduce [scored tokens, ...] to [examples, completions, ...] in fp32."""
        # Double precision makes the sum independent of the order in which a GPU adds.
        dtype = torch.float64 if values.is_cuda else torch.float32
        sums = values.new_zeros(self.completion_count, *values.shape[1:], dtype=dtype)
        return sums.index_add(0, self.target_completions, values.to(dtype)).float()[self.example_completions]

    def average_by_completion(self, hidden_states: Tensor) -> Tensor:
        """Reduce [scored tokens, hidden size] to [examples, completions, hidden size]."""
        return self.sum_by_completion(hidden_states) / self.sum_by_completion(
            torch.ones_like(hidden_states[:, :1])
        )

    def select_last_by_completion(self, values: Tensor) -> Tensor:
        """Reduce [scored tokens] to [examples, completions], by taking each completion's last value."""
        return values[torch.searchsorted(self.target_completions, self.example_completions, right=True) - 1]


def list_tree_boundaries(tree_lengths: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return for each tree the row indices at which its prompt and its completions start, and its end."""
    boundaries: list[list[int]] = []
    for lengths in tree_lengths:
        boundaries.append(list(accumulate(lengths, initial=boundaries[-1][-1] if boundaries else 0)))
    return boundaries


def pack_completions(examples: Sequence[Sequence[Completion]], shares_prompts: bool = True) -> PackedBatch:
    """Pack examples, each of which is one prompt's completions, into a row of CPU tensors.

    Without `shares_prompts`, each example gets a separate tree, in order.
    """
    trees: dict[bytes | int, dict[bytes, Completion]] = {}
    example_keys = []
    for index, completions in enumerate(examples):
        tree_key = completions[0].prompt_ids.tobytes() if shares_prompts else index
        contents = {_get_content(item): item for item in completions}
        trees.setdefault(tree_key, {}).update(contents)
        example_keys.append([(tree_key, _get_content(item)) for item in completions])

    input_ids, position_ids, tree_lengths = [], [], []
    predictor_indices, target_ids, target_completions = [], [], []
    completion_indices: dict[tuple[bytes | int, bytes], int] = {}
    row_length = 0
    for tree_key, contents in trees.items():
        prompt_ids = next(iter(contents.values())).prompt_ids
        input_ids.append(prompt_ids)
        position_ids.append(np.arange(len(prompt_ids)))
        tree_lengths.append([len(prompt_ids)])
        row_length += len(prompt_ids)
        last_prompt_index = row_length - 1
        # The order is canonical, so that swapping a pair's completions does not even change the rounding.
        for content in sorted(contents, key=lambda content: (-len(content), content)):
            completion = contents[content]
            length = len(completion.input_ids) - 1
            input_ids.append(completion.input_ids[:-1])
            position_ids.append(len(prompt_ids) + np.arange(length))
            tree_lengths[-1].append(length)
            predictors = np.append(last_prompt_index, row_length + np.arange(length))
            predictor_indices.append(predictors[completion.completion_mask])
            target_ids.append(completion.scored_ids)
            target_completions.append(np.full(len(target_ids[-1]), len(completion_indices)))
            completion_indices[tree_key, content] = len(completion_indices)
            row_length += length

    return PackedBatch(
        input_ids=_concatenate(input_ids),
        position_ids=_concatenate(position_ids),
        predictor_indices=_concatenate(predictor_indices),
        output_indices=torch.from_numpy(np.unique(np.concatenate(predictor_indices, dtype=np.int64))),
        target_ids=_concatenate(target_ids),
        target_completions=_concatenate(target_completions),
        example_completions=torch.tensor(
            [[completion_indices[key] for key in keys] for keys in example_keys], device="cpu"
        ),
        attention=TreeAttentionMetadata.build(tree_lengths),
    )


def append_final_tokens(batch: PackedBatch) -> PackedBatch:
    """Return the batch with each completion's last scored token as a further input. Its scores are equal."""
    device, tree_lengths = batch.input_ids.device, batch.attention.tree_lengths
    row_length, completion_indices = len(batch.input_ids), np.arange(batch.completion_count)
    ends = [end for boundaries in list_tree_boundaries(tree_lengths) for end in boundaries[2:]]
    final_positions = [
        prompt_length + length for prompt_length, *lengths in tree_lengths for length in lengths
    ]
    order = np.insert(np.arange(row_length), ends, row_length + completion_indices)
    source_indices, new_indices, final_position_ids = (
        copy_to_device(torch.from_numpy(np.asarray(values, np.int64)), device)
        for values in (order, np.argsort(order), final_positions)
    )
    last_targets = torch.searchsorted(
        batch.target_completions, torch.arange(batch.completion_count, device=device), right=True
    )
    new_lengths = [
        [prompt_length, *(length + 1 for length in lengths)] for prompt_length, *lengths in tree_lengths
    ]
    return replace(
        batch,
        input_ids=torch.cat([batch.input_ids, batch.target_ids[last_targets - 1]])[source_indices],
        position_ids=torch.cat([batch.position_ids, final_position_ids])[source_indices],
        predictor_indices=new_indices[batch.predictor_indices],
        output_indices=new_indices[batch.output_indices],
        attention=TreeAttentionMetadata.build(new_lengths).to(device),
    )


def _get_content(completion: Completion) -> bytes:
    return completion.input_ids.tobytes() + completion.completion_mask.tobytes()


def _concatenate(arrays: Sequence[NDArray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64))


def _copy_fields[R: TreeAttentionMetadata | PackedBatch](
    record: R, names: Sequence[str], device: torch.device
) -> R:
    copies: dict = {name: copy_to_device(getattr(record, name), device) for name in names}
    return replace(record, **copies)

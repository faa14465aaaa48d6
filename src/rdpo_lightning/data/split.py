"""Tokenized examples: a table of completions, a table of examples that index it, and one array of tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from ..errors import require
from ..objectives import ExtraColumn
from ..storage.hashing import hash_bytes
from .examples import ExampleLabels, Examples
from .packing import Completion, PackedBatch, TokenIds, pack_completions
from .source_ranges import SourceRanges

COMPLETION_DTYPE = np.dtype(
    [
        ("prompt_start", "i8"),
        ("prompt_length", "i4"),
        ("prompt_hash", "u8"),
        ("start", "i8"),
        ("length", "i4"),
        ("hash", "u8"),
        ("untruncated_hash", "u8"),
        ("scored_length", "i4"),
        ("index_in_row", "i2"),
        ("kappa", "f4"),
        ("judge_score", "f4"),
    ]
)


def build_example_dtype(completion_count: int) -> np.dtype:
    """Return the dtype of examples with this many completions, the chosen one first."""
    return np.dtype(
        [
            ("row", "i8"),
            ("prompt_id", "i8"),
            ("completions", "i8", (completion_count,)),
            ("scores", "f4", (completion_count,)),
            ("votes", "f4", (completion_count,)),
            ("truncated", "?"),
            ("group", "i4"),
            ("weight", "f4"),
            ("margin", "f4"),
            ("flipped", "?"),
            ("rater", "i4"),  # An index into `Split.rater_names`, or -1 if unknown.
            ("reviewed", "?"),
            ("is_ranked", "?"),  # The row has more than two completions.
            ("position", "i1"),  # +1 if the chosen completion was shown first, -1 if second, 0 if unknown.
        ]
    )


@dataclass(frozen=True)
class DistinctCompletions:
    """Each distinct completion of a split once, sorted by prompt, in an order that labels do not affect.

    Attributes:
        table_indices: [distinct] rows of `Split.completions`.
        example_indices: [examples, completions] indices into `table_indices`.
    """

    table_indices: NDArray
    example_indices: Tensor
    content_hash: str


@dataclass(frozen=True, eq=False)
class Split(Examples):
    """A subset of a tokenized data set.

    Attributes:
        examples: [examples] records of `build_example_dtype`, in file order.
        completions: Records of `COMPLETION_DTYPE`, which `examples["completions"]` indexes.
        token_ids: What the completions' starts index. An unscored token is stored as its bitwise complement.
        is_chosen_only: Whether only each example's first completion is scored, as in SFT.
        sources: The source that each example's row belongs to.
        extra_indices: For each column that is scored after the completions, [examples] indices into
            `completions`.
        ties: [ties] records like `examples` of the tied comparisons, with a `group` of -1. They are never
            trained on, and `select` keeps all of them.
        rater_names: What the `rater` of `examples` and `ties` indexes.
    """

    examples: NDArray
    completions: NDArray
    token_ids: TokenIds
    is_chosen_only: bool = False
    sources: SourceRanges = field(default_factory=SourceRanges)
    extra_indices: dict[ExtraColumn, NDArray] = field(default_factory=dict)
    ties: NDArray = field(default_factory=lambda: np.empty(0, build_example_dtype(2)))
    rater_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.examples)

    def __str__(self) -> str:
        indices_by_source = self.sources.group_by_source(self.examples["row"])
        counts = ", ".join(f"{name} {len(indices)}" for name, indices in indices_by_source.items())
        suffix = f" ({counts})" if counts else ""
        return f"{len(self)} {self.unit_name}{suffix}, {self.examples['truncated'].sum()} truncated"

    @property
    def unit_name(self) -> str:
        return "pairs" if self.examples["completions"].shape[1] == 2 else "examples"

    def select(self, selection: NDArray | slice) -> Split:
        extra_indices = {name: indices[selection] for name, indices in self.extra_indices.items()}
        return replace(self, examples=self.examples[selection], extra_indices=extra_indices)

    def remove_extra_columns(self) -> Split:
        return replace(self, extra_indices={}) if self.extra_indices else self

    def flip_labels(self, indices: NDArray) -> Split:
        examples = self.examples.copy()
        # Scores and votes are not swapped: they are the label, and would reveal the flip.
        examples["completions"][indices] = examples["completions"][indices, ::-1]
        examples["flipped"][indices] ^= True
        examples["position"][indices] *= -1
        return replace(self, examples=examples)

    def get_completion_field(self, name: str) -> NDArray:
        """Return [examples, completions] values of a field of `COMPLETION_DTYPE`."""
        return self.completions[name][self.examples["completions"]]

    def get_completion(self, table_index: int) -> Completion:
        record = self.completions[table_index]
        prompt_start, start = record["prompt_start"], record["start"]
        return Completion.from_marked_ids(
            self.token_ids[prompt_start : prompt_start + record["prompt_length"]],
            self.token_ids[start : start + record["length"]],
        )

    def get_example(self, index: int) -> list[Completion]:
        """Return the completions that are scored."""
        return list(map(self.get_completion, self._scored_indices[index]))

    @cached_property
    def _scored_indices(self) -> NDArray:
        indices = self.examples["completions"][:, :1] if self.is_chosen_only else self.examples["completions"]
        return np.column_stack([indices, *self.extra_indices.values()])

    @cached_property
    def labels(self) -> ExampleLabels:
        kappa = self.get_completion_field("kappa")
        return ExampleLabels(
            row_indices=torch.from_numpy(self.examples["row"].copy()),
            completion_lengths=torch.from_numpy(self.get_completion_field("scored_length").astype(np.int64)),
            loss_weights=torch.from_numpy(self.examples["weight"].copy()),
            margin_offsets=torch.from_numpy(kappa[:, 0] - kappa[:, -1] - self.examples["margin"]),
            votes=torch.from_numpy(self.examples["votes"].copy()),
            extra_lengths={
                name: torch.from_numpy(self.completions["scored_length"][indices].astype(np.int64))
                for name, indices in self.extra_indices.items()
            },
            sources=self.sources,
        )

    @cached_property
    def content_hash(self) -> str:
        hashes = [self.get_completion_field("prompt_hash")[:, :1], self.get_completion_field("hash")]
        return hash_bytes(np.hstack(hashes).tobytes())

    @cached_property
    def prompt_ids(self) -> list[int]:
        return self.examples["prompt_id"].tolist()

    @cached_property
    def token_counts(self) -> list[int]:
        prompt_lengths = self.get_completion_field("prompt_length")[:, 0]
        return (prompt_lengths + self.completions["length"][self._scored_indices].sum(1)).tolist()

    def get_sequence_lengths(self, index: int) -> dict[Hashable, int]:
        lengths: dict[Hashable, int] = {}
        records = self.completions[self._scored_indices[index]][
            ["prompt_length", "prompt_hash", "length", "hash"]
        ]
        for prompt_length, prompt_hash, length, completion_hash in records.tolist():
            lengths |= {prompt_hash: prompt_length, (prompt_hash, completion_hash): length}
        return lengths

    def collate(self, indices: Sequence[int], shares_prompts: bool = True) -> PackedBatch:
        examples = list(map(self.get_example, indices))
        if not examples:
            first_token = self.get_example(0)[0].prompt_ids[:1]
            examples = [[Completion.from_marked_ids(first_token, first_token)] * len(self._scored_indices[0])]
        if "prompt" not in self.extra_indices:
            return pack_completions(examples, shares_prompts)
        # The "prompt" column continues the first token, so it is not in the tree of its example.
        batch = pack_completions([[item] for example in examples for item in example], shares_prompts)
        return replace(batch, example_completions=batch.example_completions.view(len(examples), -1))

    @cached_property
    def distinct_completions(self) -> DistinctCompletions:
        table_indices = self._scored_indices.flatten()
        keys = np.column_stack([self.completions[name][table_indices] for name in ("prompt_hash", "hash")])
        distinct_keys, first_indices, inverse = np.unique(
            keys, axis=0, return_index=True, return_inverse=True
        )
        example_indices = torch.from_numpy(inverse.reshape(self._scored_indices.shape))
        return DistinctCompletions(
            table_indices[first_indices], example_indices, hash_bytes(distinct_keys.tobytes())
        )

    @cached_property
    def rarities(self) -> Tensor:
        """[examples, completions] the mean negative log unigram frequency over this split's completions."""
        table_indices = self.examples["completions"]
        token_ids = np.concatenate([self.get_completion(index).scored_ids for index in table_indices.flat])
        lengths = self.get_completion_field("scored_length").flatten()
        surprisals = -np.log(np.bincount(token_ids)[token_ids] / len(token_ids))
        means = np.add.reduceat(surprisals, lengths.cumsum() - lengths) / lengths
        return torch.from_numpy(means).view(table_indices.shape)


def select_held_out_ids(prompt_ids: NDArray, fraction: float, seed: int) -> list[int]:
    """Return a fraction of these distinct ids, chosen by hash, so that row order has no effect."""
    if fraction == 0:
        return []
    require(len(prompt_ids) > 1, "cannot hold out a fraction of a single prompt; set --data.val_fraction 0")
    order = sorted(prompt_ids.tolist(), key=lambda id_: xxhash.xxh3_64_intdigest(f"{seed} {id_}".encode()))
    return order[: min(max(round(fraction * len(order)), 1), len(order) - 1)]

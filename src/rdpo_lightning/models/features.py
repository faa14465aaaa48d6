"""The features of a split's pairs, which are read in chunks because they can exceed memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

PAIRS_PER_CHUNK = 4096


@dataclass(frozen=True)
class PairFeatures:
    """[pairs, 2, width] fp32 features of the chosen and the rejected completions, in example order.

    Attributes:
        read_pairs: Returns the features of the pairs from a start index up to a stop index.
    """

    pair_count: int
    width: int
    read_pairs: Callable[[int, int], Tensor]

    @classmethod
    def from_tensor(cls, features: Tensor) -> Self:
        return cls(len(features), features.shape[-1], lambda start, stop: features[start:stop].float())

    def __len__(self) -> int:
        return self.pair_count

    def iterate_chunks(self) -> Iterator[Tensor]:
        """Yield [at most `PAIRS_PER_CHUNK` pairs, 2, width] tensors, which must not be modified."""
        for start in range(0, self.pair_count, PAIRS_PER_CHUNK):
            yield self.read_pairs(start, min(start + PAIRS_PER_CHUNK, self.pair_count))

    def map_chunks(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the [pairs, ...] results of `function` on every chunk."""
        result = torch.empty(0)
        for index, values in enumerate(map(function, self.iterate_chunks())):
            if index == 0:  # Concatenating would hold the result twice, and fragment the heap.
                result = values.new_empty(self.pair_count, *values.shape[1:])
            result[index * PAIRS_PER_CHUNK :][: len(values)] = values
        return result

    def to_tensor(self) -> Tensor:
        return self.read_pairs(0, self.pair_count)

"""Hashes that identify a prompt in any file format, and the set of them that a model was trained on."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from .formatting import unwrap_text
from .messages import Messages, format_content
from .rows import Exchange
from .transcripts import convert_to_messages


@dataclass(frozen=True, eq=False)
class TrainedPrompts:
    """The prompts that a model and its ancestors were trained on.

    Attributes:
        hashes: [distinct] sorted int64 results of `hash_prompt` and `hash_text`.
        is_complete: False if an ancestor is an export that had no such record.
    """

    hashes: NDArray = field(default_factory=lambda: np.empty(0, np.int64))
    is_complete: bool = True

    def __or__(self, other: TrainedPrompts) -> TrainedPrompts:
        return TrainedPrompts(np.union1d(self.hashes, other.hashes), self.is_complete and other.is_complete)


def hash_text(text: str) -> int:
    """Return the hash of a text prompt or a single message. Checkpoints store it, so it cannot change."""
    return xxhash.xxh3_64_intdigest(text.strip().encode()) >> 1


def hash_prompt(exchange: Exchange) -> set[int]:
    """Return the hashes of the prompt, and of the context of each later assistant turn in a completion.

    Text, a single message and a one-turn transcript have the same hash, whatever whitespace surrounds them.
    """
    exchange = unwrap_text(exchange) or exchange
    if isinstance(exchange.prompt, str):
        prompt, completions = convert_to_messages(exchange.prompt, [])
    else:
        prompt, completions = exchange.prompt, exchange.completions
    prompt_text = "\0".join(format_content([message]).strip() for message in prompt)
    hashes = {hash_text(prompt_text)}
    for completion in completions:
        if len(completion) > 1:
            hashes.update(_hash_later_contexts(prompt_text, completion))
    return hashes


def _hash_later_contexts(prompt_text: str, completion: Messages) -> Iterator[int]:
    digest = xxhash.xxh3_64(prompt_text.encode())
    for message in completion:
        if message["role"] == "assistant":
            yield digest.intdigest() >> 1
        digest.update(b"\0" + format_content([message]).strip().encode())

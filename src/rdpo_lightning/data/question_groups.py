"""Grouping implicit prompts by question, so that one question's pairs are held out together.

An implicit prompt is what two completions share: the question, and any words with which both begin. Pairs for
one question therefore have different prompts, all of which start with the question.
"""

import re
from collections import Counter
from typing import NamedTuple

import xxhash

from .trained_prompts import hash_text

_SENTENCE_END = re.compile(r"[.?!:。？！：](?=\s|$)|[。？！：]|(?<=\S)(?=[ \t]*\n)")
# A prefix that more distinct prompts than this share is a preamble, not a question.
_MAX_PROMPTS_PER_QUESTION = 32
_MAX_PREFIXES = 32
_MAX_SHARED_WORDS = 16


class Prefix(NamedTuple):
    """A prefix of an implicit prompt. `id` selects the hold-out, and `text_hash` is its `hash_text`."""

    id: int
    text_hash: int
    ends_sentence: bool


def hash_prefixes(prompt: str) -> list[Prefix]:
    """Return each prefix at which the question could end, the shortest first."""
    prompt = prompt.rstrip()
    sentence_ends = [match.end() for match in _SENTENCE_END.finditer(prompt)][-_MAX_PREFIXES:]
    tail_start = max(len(prompt) - 16 * _MAX_SHARED_WORDS, 0)
    word_ends = [tail_start + match.end() for match in re.finditer(r"\S+", prompt[tail_start:])]
    ends = sorted({*sentence_ends, *word_ends[-_MAX_SHARED_WORDS:], len(prompt)})
    return [
        Prefix(
            xxhash.xxh3_64_intdigest(prompt[:end].encode()) >> 1,
            hash_text(prompt[:end]),
            end in sentence_ends,
        )
        for end in ends
    ]


def find_questions(prefixes_by_prompt: dict[int, list[Prefix]]) -> dict[int, list[Prefix]]:
    """Map each prompt id to its prefixes that are a sentence or a prompt, and not a preamble.

    The first is the unit that is held out. If there is none, it is the whole prompt.
    """
    counts = Counter(prefix.id for prefixes in prefixes_by_prompt.values() for prefix in prefixes)
    whole_prompts = {prefixes[-1].id for prefixes in prefixes_by_prompt.values()}
    prompt_count = len(prefixes_by_prompt)
    limit = min(_MAX_PROMPTS_PER_QUESTION, max(prompt_count // 4, 4), max(prompt_count - 1, 1))
    questions = {}
    for prompt_id, prefixes in prefixes_by_prompt.items():
        candidates = [
            prefix
            for prefix in prefixes
            if (prefix.ends_sentence or prefix.id in whole_prompts) and counts[prefix.id] <= limit
        ]
        questions[prompt_id] = candidates or prefixes[-1:]
    return questions

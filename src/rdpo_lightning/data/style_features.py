"""Surface features of a completion's text that labels may follow regardless of its content."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
lazy from transformers import PreTrainedTokenizerBase

from ..errors import InputError, require_choice
from .split import Split

TextMeasure = Callable[[str], float]

_COMPLETIONS_PER_BATCH = 4096
_UNITS = {
    "length": "twice the characters",
    "lists": "a list",
    "headers": "a header",
    "bold": "bold text",
    "emoji": "an emoji",
    "position": "being shown first",
}
STYLE_NAMES = tuple(_UNITS)
# No quantifier backtracks, so each search is linear in the length of the text.
_LIST_ITEM = re.compile(r"^[ \t]*+(?:[-*+•]|\d{1,3}[.)])[ \t]++\S", re.MULTILINE)
_HEADER = re.compile(r"^ {0,3}#{1,6}[ \t]++\S", re.MULTILINE)
_BOLD = re.compile(r"\*\*[^\s*][^*\n]*+(?<=\S)\*\*")
# Pictographs and flags, symbols and dingbats, and the selector that displays any other symbol as an emoji.
_EMOJI = re.compile(r"[\U0001F1E6-\U0001FAFF\u231A\u231B\u23E9-\u23F3\u2600-\u27BF\u2B50\u2B55\uFE0F]")


def count_characters(text: str) -> int:
    """Return the length without surrounding whitespace, which templates add."""
    return len(text.strip())


def _contains_pattern(pattern: re.Pattern[str], text: str) -> bool:
    return pattern.search(text.strip()) is not None


def _contains_markup(pattern: re.Pattern[str], text: str) -> bool:
    """Fenced code is skipped, as `# comment` and `**` are not Markdown there."""
    return any(map(pattern.search, text.split("```")[::2]))


_MEASURES: dict[str, TextMeasure] = {
    "length": lambda text: math.log2(max(count_characters(text), 1)),
    "lists": partial(_contains_markup, _LIST_ITEM),
    "headers": partial(_contains_markup, _HEADER),
    "bold": partial(_contains_markup, _BOLD),
    "emoji": partial(_contains_pattern, _EMOJI),
}


class StyleFeatures:
    """Named features, followed by one for each regular expression. A repeated one is kept once.

    Args:
        names: Among `STYLE_NAMES`. "length" is log2 of the characters; the others are 1 or 0.
        patterns: Each is a feature that is 1 if it matches anywhere in the completion.
        option: The option that error messages name.

    Attributes:
        labels: Each feature's name or pattern.
        units: For each feature, a phrase for a difference of 1.
    """

    def __init__(self, names: Sequence[str], patterns: Sequence[str], option: str) -> None:
        for name in names:
            require_choice(f"each style feature of {option}", name, STYLE_NAMES)
        self.names = list(dict.fromkeys(names))
        self.patterns = [compile_pattern(pattern, option) for pattern in dict.fromkeys(patterns)]
        self.labels = self.names + [pattern.pattern for pattern in self.patterns]
        self.units = [_UNITS[name] for name in self.names]
        self.units += [f"a match of '{pattern.pattern}'" for pattern in self.patterns]

    def compute_differences(self, split: Split, tokenizer: PreTrainedTokenizerBase) -> NDArray[np.float64]:
        """Return [pairs, features] values of the chosen completion minus those of the rejected one."""
        measures = [_MEASURES[name] for name in self.names if name != "position"]
        measures += [partial(_contains_pattern, pattern) for pattern in self.patterns]
        values = measure_completions(split, tokenizer, measures)
        differences = values[:, 0] - values[:, 1]
        if "position" in self.names:
            return np.insert(differences, self.names.index("position"), split.examples["position"], axis=1)
        return differences


def compile_pattern(pattern: str, option: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"{option} {pattern!r} is not a regular expression: {error}") from error


def measure_completions(
    split: Split, tokenizer: PreTrainedTokenizerBase, measures: Sequence[TextMeasure]
) -> NDArray[np.float64]:
    """Return [examples, completions, measures] values of the scored text, without special tokens."""
    hashes = split.get_completion_field("hash")
    if not measures:
        return np.empty((*hashes.shape, 0))
    _, first_indices, inverse = np.unique(hashes.ravel(), return_index=True, return_inverse=True)
    table_indices = split.examples["completions"].ravel()[first_indices]
    values = np.empty((len(table_indices), len(measures)))
    for start in range(0, len(values), _COMPLETIONS_PER_BATCH):
        batch = slice(start, start + _COMPLETIONS_PER_BATCH)
        sequences = [split.get_completion(index).scored_ids.tolist() for index in table_indices[batch]]
        texts = tokenizer.batch_decode(
            sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        values[batch] = [[measure(text) for measure in measures] for text in texts]
    return values[inverse.reshape(hashes.shape)]

"""Seeded label flips and coverage thinning, for experiments."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
lazy from transformers import PreTrainedTokenizerBase

from ..errors import require, require_choice, require_minimum
from .split import Split
from .style_features import compile_pattern, count_characters, measure_completions

RARE_FRACTION = 0.2
# One line of `corruption.jsonl`: the columns that identify a row, `responses` and `change`.
Change = dict[str, object]


@dataclass
class Corruption:
    """What to do to the training pairs. Held-out pairs are never changed.

    Args:
        flip_rate: Flip the labels of this fraction of the pairs that the other options select.
        flip_groups: Flip only in these groups.
        flip_where: Flip only where the chosen completion is the "longer" or the "shorter" one in tokens, or
            has "fewer_characters", or where only the rejected one is "rare": in the fifth of all completions
            whose tokens are least frequent.
        thin: Thin to a long tail: in a random order, the k-th group or prompt keeps 1/k^thin of its pairs.
        thin_by: Thin by "group" or by "prompt". Each one keeps at least one pair.
        seed: Select the pairs with this seed.
        flip_toward: Flip only where this regular expression matches the rejected completion alone.
    """

    flip_rate: float = 0.0
    flip_groups: list[str] | None = None
    flip_where: Literal["longer", "shorter", "fewer_characters", "rare"] | None = None
    thin: float = 0.0
    thin_by: Literal["group", "prompt"] = "group"
    seed: int = 0
    flip_toward: str | None = None

    def __post_init__(self) -> None:
        prefix = "--data.corruption"
        require(0 <= self.flip_rate <= 1, f"{prefix}.flip_rate must be between 0 and 1, got {self.flip_rate}")
        require_minimum(f"{prefix}.thin", self.thin, 0)
        require_minimum(f"{prefix}.seed", self.seed, 0)
        require_choice(
            f"{prefix}.flip_where", self.flip_where, (None, "longer", "shorter", "fewer_characters", "rare")
        )
        require_choice(f"{prefix}.thin_by", self.thin_by, ("group", "prompt"))
        compile_pattern(self.flip_toward or "", f"{prefix}.flip_toward")
        is_targeted = self.flip_groups or self.flip_where or self.flip_toward
        require(self.flip_rate or not is_targeted, f"targeted flips need {prefix}.flip_rate above 0, got 0")

    def apply(
        self, split: Split, group_names: list[str], tokenizer: PreTrainedTokenizerBase
    ) -> tuple[Split, list[Change]]:
        """Return the corrupted split, and a record of each change."""
        thinning_generator, flip_generator = np.random.default_rng(self.seed).spawn(2)
        is_kept = self._select_kept_pairs(split.examples, thinning_generator)
        thinned = split.select(is_kept)
        eligible = flip_generator.permutation(
            np.flatnonzero(self._find_eligible_pairs(thinned, group_names, tokenizer))
        )
        flipped = np.sort(eligible[: round(self.flip_rate * len(eligible))])
        changes = _list_changes(split.select(~is_kept), "removed") + _list_changes(
            thinned.select(flipped), "flipped"
        )
        return thinned.flip_labels(flipped), changes

    def _find_eligible_pairs(
        self, split: Split, group_names: list[str], tokenizer: PreTrainedTokenizerBase
    ) -> NDArray:
        is_eligible = np.ones(len(split), bool)
        if self.flip_groups:
            known = sorted(filter(None, group_names))
            require(known, "flip_groups needs a group column; name it with --data.columns.group")
            require(
                set(self.flip_groups) <= set(known),
                f"flip_groups must be among {known[:50]}, got {self.flip_groups}",
            )
            is_eligible &= np.isin(
                split.examples["group"], [group_names.index(name) for name in self.flip_groups]
            )
        if self.flip_toward:
            pattern = compile_pattern(self.flip_toward, "--data.corruption.flip_toward")
            matches = measure_completions(split, tokenizer, [lambda text: bool(pattern.search(text))])
            is_eligible &= matches[:, 0, 0] < matches[:, 1, 0]
        if self.flip_where == "rare":
            rarities = split.rarities.numpy()
            chosen, rejected = (rarities > np.quantile(rarities, 1 - RARE_FRACTION)).T
            is_eligible &= rejected & ~chosen
        elif self.flip_where == "fewer_characters":
            character_counts = measure_completions(split, tokenizer, [count_characters])
            is_eligible &= character_counts[:, 0, 0] < character_counts[:, 1, 0]
        elif self.flip_where:
            chosen, rejected = split.get_completion_field("scored_length").T
            is_eligible &= chosen > rejected if self.flip_where == "longer" else chosen < rejected
        return is_eligible

    def _select_kept_pairs(self, examples: NDArray, generator: np.random.Generator) -> NDArray:
        is_kept = np.ones(len(examples), bool)
        if not self.thin:
            return is_kept
        column = examples["group" if self.thin_by == "group" else "prompt_id"]
        _, units, counts = np.unique(column, return_inverse=True, return_counts=True)
        quotas = np.ceil(counts * (1.0 + generator.permutation(len(counts))) ** -self.thin).clip(min=1)
        order = np.lexsort((generator.random(len(examples)), units))
        ranks_in_unit = np.arange(len(examples)) - (counts.cumsum() - counts)[units[order]]
        is_kept[order] = ranks_in_unit < quotas[units[order]]
        require(not is_kept.all(), f"thinning needs more than one {self.thin_by}, with several pairs in each")
        return is_kept


def _list_changes(split: Split, change: str) -> list[Change]:
    columns = split.sources.build_row_columns(split.examples["row"])
    columns["responses"] = split.get_completion_field("index_in_row").tolist()
    return [
        dict(zip(columns, values, strict=True)) | {"change": change}
        for values in zip(*columns.values(), strict=True)
    ]

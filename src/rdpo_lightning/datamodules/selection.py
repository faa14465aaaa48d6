"""Selecting a stage's training and held-out examples from the tokenized sources."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
lazy from transformers import PreTrainedTokenizerBase

from ..checkpoint.metadata import Holdout
from ..data.corruption import Change, Corruption
from ..data.dataset import TokenizedDataset
from ..data.extra_columns import add_extra_columns
from ..data.mixture import (
    CombinedSource,
    Source,
    sample_held_out_examples,
    sample_training_examples,
    select_first_examples,
)
from ..data.split import Split
from ..errors import require
from ..storage.hashing import hash_bytes
from .context import DataContext
from .exclusion import Exclusion
from .holdout import find_held_out_examples, find_overlapping_examples

DEFAULT_VAL_FRACTION = 0.05


@dataclass(frozen=True)
class SelectionOptions:
    """The options of `PreferenceDataModule` with these names."""

    val_fraction: float | None
    split_seed: int
    mixture: list[Source]
    max_pairs: int | None
    max_test_pairs: int | None
    corruption: Corruption | None
    keep_trained_prompts: bool

    def select_training_examples(
        self, split: Split, dataset: TokenizedDataset, tokenizer: PreTrainedTokenizerBase
    ) -> tuple[Split, list[Change]]:
        """Apply the mixture's fractions, `max_pairs` and `corruption` to a split of `dataset`."""
        if split.sources.names:
            split = sample_training_examples(split, self.mixture, self.split_seed)
        split = select_first_examples(split, self.max_pairs)
        if not self.corruption:
            return split, []
        require(
            dataset.profile.completion_count == 2,
            "--data.corruption needs pairs, got rows with one completion",
        )
        return self.corruption.apply(split, dataset.group_names, tokenizer)


class StageSelection:
    """The examples of one stage.

    Args:
        roles: The role of the source that each of the stage's splits comes from.
        log: Takes a message and its level.

    Attributes:
        splits: The examples, under "train", "val", "test" or "predict".
        changes: The pairs that `corruption` flipped or removed.
        holdout: Which prompts of the training source are held out, if the stage divides it.
        exclusion: Which of the validation or test examples were trained on.
    """

    holdout: Holdout
    exclusion: Exclusion

    def __init__(
        self,
        stage: str,
        roles: dict[str, str],
        sources: dict[str, CombinedSource],
        datasets: dict[str, TokenizedDataset],
        context: DataContext,
        options: SelectionOptions,
        log: Callable[[str, int], None],
    ) -> None:
        self._stage = stage
        self._roles = roles
        self._sources = sources
        self._datasets = datasets
        self._context = context
        self._options = options
        self._log = log
        self.changes: list[Change] = []
        self.splits = (
            {"predict": datasets[roles["predict"]].split} if stage == "predict" else self._select_splits()
        )

    def _select_splits(self) -> dict[str, Split]:
        is_held_out = self._find_held_out_examples() if "train" in self._roles.values() else slice(None)
        splits = {name: self._select_split(name, role, is_held_out) for name, role in self._roles.items()}
        name = "test" if self._stage == "test" else "val"
        splits[name] = self._select_evaluation_examples(name, splits)
        if self._stage == "fit" and not len(splits["val"]):
            del splits["val"]
        context = self._context
        return {
            name: add_extra_columns(
                replace(split, is_chosen_only=context.is_chosen_only), context.extra_columns
            )
            for name, split in splits.items()
        }

    def _select_split(self, name: str, role: str, is_held_out: NDArray | slice) -> Split:
        dataset, options = self._datasets[role], self._options
        if name == "train":
            assert not isinstance(is_held_out, slice)
            require(
                not is_held_out.all(),
                "no training pairs are left: every prompt is also in the validation set",
            )
            split, self.changes = options.select_training_examples(
                dataset.split.select(~is_held_out), dataset, self._context.tokenizer
            )
            return split
        if role != "train":
            return dataset.split
        split = dataset.split.select(is_held_out)
        require(
            len(split) or self._stage == "fit",
            f"no pairs of {self._sources[role].name} are held out from training; "
            f"pass other prompts as --data.{name}_path",
        )
        if options.mixture:
            return sample_held_out_examples(split, dataset.split, options.mixture, options.split_seed)
        return split

    def _select_evaluation_examples(self, name: str, splits: dict[str, Split]) -> Split:
        """Return the examples of `splits[name]` that were not trained on, and set `exclusion`."""
        role, is_fitting = self._roles[name], self._stage == "fit"
        run_prompts = self._datasets["train"].collect_prompts(splits["train"]) if is_fitting else None
        holdout = self.holdout if role == "train" else None
        self.exclusion = Exclusion.build(
            self._datasets[role], self._context, self._options.keep_trained_prompts, run_prompts, holdout
        )
        split = self.exclusion.apply(splits[name], name, self._log, allows_empty=is_fitting)
        if name == "test" and self._options.max_test_pairs:
            order = np.random.default_rng(self._options.split_seed).permutation(len(split))
            split = split.select(np.sort(order[: self._options.max_test_pairs]))
        return split

    def _find_held_out_examples(self) -> NDArray | slice:
        """Select examples of the training source, and set `holdout`, which the trained model records."""
        dataset, context = self._datasets["train"], self._context
        recorded = context.metadata.holdout if context.metadata and not context.starts_new_run else None
        has_validation_source = "val" in self._roles.values()
        fraction = DEFAULT_VAL_FRACTION if self._options.val_fraction is None else self._options.val_fraction
        self.holdout = Holdout(
            prompts_hash=hash_bytes(dataset.prompt_ids.tobytes()),
            source_hash=self._sources["train"].compute_hash(),
            fraction=0 if has_validation_source else fraction,
            seed=self._options.split_seed,
        )
        if recorded and self._stage == "fit":
            self.holdout = replace(self.holdout, groups_questions=recorded.groups_questions)
        elif recorded and recorded.prompts_hash == self.holdout.prompts_hash:
            self.holdout = recorded  # Any other split of this file would include training pairs.
        else:
            require(
                not recorded or recorded.source_hash != self.holdout.source_hash,
                "the model was trained on this data, but its prompts were read differently; pass that run's "
                "--data options, so that its training pairs can be left out",
            )
            # In an edited copy of the training source, the pairs that remain after exclusion are held out.
            prompts = context.metadata.trained_prompts if context.metadata and recorded else None
            is_edited_source = prompts and dataset.find_trained_examples(dataset.split, prompts).any()
            if (self._stage == "test" or is_edited_source) and not self._options.val_fraction:
                return slice(None)
        if not has_validation_source:
            return find_held_out_examples(dataset, self.holdout)
        overlaps = find_overlapping_examples(dataset, self._datasets["val"], self.holdout)
        if overlaps.any():
            self._log(
                f"{overlaps.sum()} training pairs are left out: the validation set has their prompts",
                logging.INFO,
            )
        return overlaps

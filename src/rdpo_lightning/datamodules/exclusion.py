"""Leaving trained prompts out of an evaluation, and describing the examples that remain."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.metadata import Holdout
from ..data.dataset import TokenizedDataset
from ..data.split import Split
from ..data.trained_prompts import TrainedPrompts
from ..errors import require
from .context import DataContext


@dataclass(frozen=True)
class Exclusion:
    """Decides which examples of a data set can be evaluated.

    Attributes:
        records: For each model that the evaluation involves, by description, what it was trained on.
        keeps_trained_prompts: Whether examples with those prompts are evaluated nevertheless.
        knows_last_stage: Whether the prompts of the policy's own training run are known.
    """

    dataset: TokenizedDataset
    records: dict[str, TrainedPrompts]
    keeps_trained_prompts: bool
    knows_last_stage: bool

    @classmethod
    def build(
        cls,
        dataset: TokenizedDataset,
        context: DataContext,
        keeps_trained_prompts: bool,
        run_prompts: TrainedPrompts | None,
        holdout: Holdout | None,
    ) -> Self:
        """Collect the records for one stage.

        Args:
            run_prompts: In `fit`, the prompts of the training split.
            holdout: How the examples were selected from `dataset`, if it is the training source.
        """
        if run_prompts:
            records = context.trained_prompts | {"this run's model": run_prompts}
            return cls(dataset, records, keeps_trained_prompts, knows_last_stage=True)
        metadata = context.metadata
        knows_last_stage = bool(metadata and (metadata.trained_prompts or metadata.holdout == holdout))
        return cls(dataset, context.trained_prompts, keeps_trained_prompts, knows_last_stage)

    def find_trained_examples(self, split: Split) -> NDArray:
        """Return [examples] flags for those that any of the models was trained on."""
        is_trained = np.zeros(len(split), bool)
        for record in self.records.values():
            is_trained |= self.dataset.find_trained_examples(split, record)
        return is_trained

    def select_examples(self, split: Split) -> Split:
        return split if self.keeps_trained_prompts else split.select(~self.find_trained_examples(split))

    def apply(self, split: Split, name: str, log: Callable[[str, int], None], allows_empty: bool) -> Split:
        """Return `select_examples` of the split `name`, and log how many are left out."""
        selected = self.select_examples(split)
        if len(selected) == len(split):
            return selected
        overlap = self._describe_overlap(split)
        if len(selected):
            log(f"{name}: {overlap}, and are left out", logging.INFO)
            return selected
        advice = f"pass other prompts as --data.{name}_path, or --data.keep_trained_prompts true"
        require(allows_empty, f"nothing is left to evaluate: {overlap}; {advice}")
        log(f"This run has no validation: {overlap}; {advice}", logging.WARNING)
        return selected

    def _describe_overlap(self, split: Split) -> str:
        """Return how many examples have a trained prompt, and which models were trained on them."""
        names = [
            name
            for name, record in self.records.items()
            if self.dataset.find_trained_examples(split, record).any()
        ]
        return (
            f"{self.find_trained_examples(split).sum()} of {len(split)} {split.unit_name} have prompts "
            f"that were used to train {' and '.join(names)}"
        )

    def describe_examples(self, split: Split) -> str:
        """Return a report's title, which calls the examples held out only as far as that is known."""
        count, unit = len(split), split.unit_name
        if trained_count := self.find_trained_examples(split).sum():
            return f"{count} {unit} ({trained_count} with prompts that were trained on)"
        if not self.knows_last_stage:
            return f"{count} {unit} (the model has no record of its training prompts)"
        if unknown := [name for name, record in self.records.items() if not record.is_complete]:
            return f"{count} held-out {unit} ({unknown[0]} has an incomplete record of its training prompts)"
        return f"{count} held-out {unit}"

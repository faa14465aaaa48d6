"""Deciding which examples of a training source are held out."""

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.metadata import Holdout
from ..data.dataset import TokenizedDataset
from ..data.split import select_held_out_ids


def find_held_out_examples(dataset: TokenizedDataset, holdout: Holdout) -> NDArray:
    """Return [examples] flags."""
    if holdout.groups_questions:
        all_ids, example_ids = np.unique(dataset.question_ids), dataset.get_example_question_ids()
    else:
        all_ids, example_ids = dataset.prompt_ids, dataset.split.examples["prompt_id"]
    return np.isin(example_ids, select_held_out_ids(all_ids, holdout.fraction, holdout.seed))


def find_overlapping_examples(
    dataset: TokenizedDataset, validation: TokenizedDataset, holdout: Holdout
) -> NDArray:
    """Return [examples] flags for those whose prompt or question is also in `validation`."""
    overlaps = np.isin(dataset.split.examples["prompt_id"], validation.prompt_ids)
    if holdout.groups_questions:
        overlaps |= np.isin(dataset.get_example_question_ids(), validation.question_ids)
    if len(dataset.parts) > 1:  # The sources' layouts may give one prompt several ids.
        overlaps |= dataset.find_trained_examples(dataset.split, validation.collect_prompts(validation.split))
    return overlaps

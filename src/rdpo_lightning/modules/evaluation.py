"""From a language model's log-probabilities to held-out metrics and to the records of `predict`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.examples import ExampleLabels
from ..data.split import Split
from ..data.style_features import STYLE_NAMES, StyleFeatures
from ..datamodules.preference import PreferenceDataModule
from ..generation.evaluation import MetricSection
from ..metrics import IndexedValues, Metrics, check_finite
from ..reports.regression import estimate_controlled_rate
from ..trainer_state import is_fitting
from .base import PairModule


def build_controlled_features(patterns: Sequence[str]) -> StyleFeatures:
    """Return the features that `test` holds equal. A model cannot see which completion was shown first."""
    names = [name for name in STYLE_NAMES if name != "position"]
    return StyleFeatures(names, patterns, "--model.style_patterns")


def report_held_out_pairs(
    module: PairModule,
    split_name: str,
    completion_values: IndexedValues,
    reference_logps: Tensor,
    style_differences: NDArray | None = None,
) -> None:
    """Report on the examples whose completions were all scored; `limit_val_batches` may omit some.

    Args:
        completion_values: The policy's results for the split's distinct completions. It is drained.
        reference_logps: [examples, completions] for the whole split.
        style_differences: [examples, features] for the whole split, to report accuracy at equal style.
    """
    data = module.data
    assert isinstance(data, PreferenceDataModule)
    split = data.splits[split_name]
    scored_indices, values = completion_values.drain()
    example_completions = split.distinct_completions.example_indices
    indices = torch.isin(example_completions, scored_indices).all(1).nonzero()[:, 0]
    if not len(indices):
        return
    logps = values[torch.searchsorted(scored_indices, example_completions[indices]), 0]
    row_indices = split.labels.row_indices[indices]
    check_finite(logps, row_indices, "log-probabilities are")
    votes = data.get_votes(split_name) if module.objective.needs_votes else None
    labels = split.labels if votes is None else replace(split.labels, votes=votes)

    def add_section(indices: Tensor, logps: Tensor, source: str | None = None) -> None:
        metrics = _compute_metrics(module, labels, indices, logps, reference_logps)
        if source is None:
            module.report.start_evaluation(row_indices.tolist(), metrics)
        reference_metrics = {}
        if module.objective.needs_reference:
            reference_metrics = _compute_metrics(
                module, labels, indices, reference_logps[indices], reference_logps
            )
        title = data.exclusion.describe_examples(split.select(indices.numpy()))
        if source:
            title = f"{source}: {title}"
        if is_fitting(module.trainer):
            title += f" at step {module.global_step}"
        section = MetricSection(
            title, metrics, reference_metrics, torch.tensor(split.prompt_ids)[indices], source
        )
        estimates = {}
        if style_differences is not None:
            estimates["equal_style/accuracies"] = estimate_controlled_rate(
                metrics["rewards/accuracies"], style_differences[indices.numpy()], section.prompt_ids
            )
        module.report.add_section(module, section, estimates)

    add_section(indices, logps)
    for source, selection in split.sources.group_by_source(row_indices).items():
        if len(selection):
            add_section(indices[selection], logps[selection], source)


def _compute_metrics(
    module: PairModule, labels: ExampleLabels, indices: Tensor, logps: Tensor, reference_logps: Tensor
) -> Metrics:
    """Return [indices] metrics. An estimator has values only for training pairs, so the loss has no shift."""
    scores, objective = labels.build_scores(indices, logps, reference_logps, module.beta), module.objective
    return {"loss": objective.attribute_losses(objective(scores))} | module.compute_metrics(scores)


def build_prediction_records(split: Split, values: Tensor, value_name: str) -> list[dict[str, Any]]:
    """Return a record for each example of `split`, given [examples, completions] `values`."""
    check_finite(values, split.labels.row_indices, "log-probabilities are")
    columns = split.sources.build_row_columns(split.examples["row"])
    columns["responses"] = split.get_completion_field("index_in_row").tolist()
    for name, table in {value_name: values, "tokens": split.labels.completion_lengths}.items():
        columns |= dict(zip((f"{name}_chosen", f"{name}_rejected"), table.T.tolist(), strict=False))
    columns["truncated"] = split.examples["truncated"].tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

"""A whole source, tokenized, and memory-mapped from the directory that `DatasetWriter` wrote."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
lazy import pandas as pd

from .formatting import Formatting, SourceProfile
from .split import COMPLETION_DTYPE, Split, build_example_dtype
from .trained_prompts import TrainedPrompts
from .truncation import Limits

# A run that truncates a larger fraction of its pairs is told which limit would keep them.
_MAX_SILENT_TRUNCATION = 0.03
_MAX_SKIPPED_ROWS_SHOWN = 10


class TokenizedDataset:
    """A source's examples, and the counts of the rows that were dropped.

    Attributes:
        split: The examples that were kept.
        prompt_ids: The sorted ids of all prompts, those of dropped rows included.
        question_ids: For each of `prompt_ids`, the unit that is held out. Implicit prompts may share one.
        prompt_hashes: [hashes, 2] a prompt id and one of that prompt's hashes.
        dropped: The number of comparisons that were dropped, by reason.
        group_names: The names of the examples' `group` indices.
        unused_columns: The fields that were not read.
        empty_columns: The mapped metadata columns that no row has a value in.
        skipped_rows: The `row`, `location` and `error` of each bad row.
        required_lengths: For each example over the limits, the `max_length` that would keep it whole.
    """

    def __init__(self, directory: Path, profile: SourceProfile, formatting: Formatting) -> None:
        summary = json.loads((directory / "summary.json").read_bytes())
        self.profile = profile
        self.formatting = formatting
        example_dtype = build_example_dtype(profile.completion_count)
        self.split = Split(
            _map_array(directory / "examples", example_dtype),
            _map_array(directory / "completions", COMPLETION_DTYPE),
            _map_array(directory / "tokens", np.int32),
            ties=_map_array(directory / "ties", example_dtype),
            rater_names=tuple(summary["raters"]),
        )
        self.prompt_ids = _map_array(directory / "prompts", np.int64)
        self.question_ids = _map_array(directory / "questions", np.int64)
        self.required_lengths = _map_array(directory / "required_lengths", np.int32)
        self.prompt_hashes = _map_array(directory / "prompt_hashes", np.int64).reshape(-1, 2)
        self._id_lines = _map_array(directory / "ids", np.uint8)
        self.row_count: int = summary["row_count"]
        self.dropped: dict[str, int] = summary["dropped"]
        self.format_name: str = summary["format_name"]
        self.group_names: list[str] = summary["groups"]
        self.unused_columns: list[str] = summary["unused_columns"]
        self.empty_columns: list[str] = summary["empty_columns"]
        self.skipped_rows: list[dict[str, Any]] = summary["skipped_rows"]
        self.omitted_reasoning_count: int = summary["omitted_reasoning_count"]

    @property
    def parts(self) -> list[TokenizedDataset]:
        """The data set of each source, which has one layout and one formatting."""
        return [self]

    def read_ids(self) -> dict[int, list[object]]:
        """Return the post's and the responses' ids by row index, for layouts that have them."""
        return {row: ids for row, *ids in map(json.loads, self._id_lines.tobytes().splitlines())}

    def get_example_question_ids(self) -> NDArray:
        """Return [examples] the entry of `question_ids` for each example of `split`."""
        return self.question_ids[np.searchsorted(self.prompt_ids, self.split.examples["prompt_id"])]

    def collect_prompts(self, split: Split) -> TrainedPrompts:
        """Return the record of training on a split of this data set."""
        prompt_ids, hashes = self.prompt_hashes.T
        return TrainedPrompts(np.unique(hashes[np.isin(prompt_ids, split.examples["prompt_id"])]))

    def find_trained_examples(self, split: Split, trained_prompts: TrainedPrompts) -> NDArray:
        """Return [examples] flags for those of a split whose prompt or question is in `trained_prompts`."""
        prompt_ids, hashes = self.prompt_hashes.T
        return np.isin(split.examples["prompt_id"], prompt_ids[np.isin(hashes, trained_prompts.hashes)])

    def build_frame(self, split: Split) -> pd.DataFrame:
        """Return a DataFrame with a row for each example of a split of this data set."""
        examples = split.examples
        columns: dict[str, object] = {**split.sources.build_row_columns(examples["row"])}
        columns |= {
            name: examples[name] for name in ("prompt_id", "truncated", "flipped", "weight", "margin")
        }
        columns["group"] = np.array(self.group_names, dtype=object)[examples["group"]]
        indices_in_row = split.get_completion_field("index_in_row")
        values_by_completion = {
            "response": indices_in_row,
            "tokens": split.get_completion_field("scored_length"),
            "score": examples["scores"],
            "votes": examples["votes"],
            "kappa": split.get_completion_field("kappa"),
        }
        for name, values in values_by_completion.items():
            columns |= dict(zip((f"{name}_chosen", f"{name}_rejected"), values.T, strict=False))
        frame = pd.DataFrame(columns).rename_axis("position")
        if ids_by_row := self.read_ids():
            frame[["post_id", "id_chosen", "id_rejected"]] = [
                [ids_by_row[row][0], ids_by_row[row][1 + chosen], ids_by_row[row][1 + rejected]]
                if row in ids_by_row
                else [None] * 3
                for row, (chosen, rejected) in zip(
                    examples["row"].tolist(), indices_in_row.tolist(), strict=True
                )
            ]
        return frame

    def list_warnings(self, limits: Limits, max_positions: int) -> list[str]:
        """Return a message for each way in which the pairs differ from the source."""
        warnings = [f"Skipped {row['location']}: {row['error']}" for row in self.skipped_rows]
        if len(warnings) > _MAX_SKIPPED_ROWS_SHOWN:
            remainder = len(warnings) - _MAX_SKIPPED_ROWS_SHOWN
            warnings[_MAX_SKIPPED_ROWS_SHOWN:] = [
                f"Skipped {remainder} more; `rdpo inspect --json` lists all."
            ]
        warnings += [
            f"--data.columns names '{name}', but no row has a value in it." for name in self.empty_columns
        ]
        if self.omitted_reasoning_count:
            warnings.append(
                f"In {self.omitted_reasoning_count} rows the chat template omits the reasoning of the "
                "prompt's earlier turns, as it does at inference."
            )
        if advice := self._describe_truncation(limits, max_positions):
            warnings.append(advice)
        return warnings

    def _describe_truncation(self, limits: Limits, max_positions: int) -> str | None:
        lengths = np.sort(self.required_lengths)
        pair_count = len(lengths) + int((~self.split.examples["truncated"]).sum())
        allowed_count = int(_MAX_SILENT_TRUNCATION * pair_count)
        if len(lengths) <= allowed_count:
            return None
        message = f"{len(lengths)} of {pair_count} pairs ({len(lengths) / pair_count:.0%}) are too long."
        longest, typical = (max(lengths[index], limits.max_length) for index in (-1, -1 - allowed_count))
        unset = " without --data.max_prompt_length" if limits.max_prompt_length else ""
        message += f" --data.max_length {longest}{unset} would keep all of them whole"
        if typical < longest:
            message += f", and {typical} all but {allowed_count}"
        return message + (f"; the model's limit is {max_positions}." if longest > max_positions else ".")

    def describe_rows(self) -> str:
        dropped = "".join(f", {count} dropped ({reason})" for reason, count in self.dropped.items())
        unused = f"; unused columns: {', '.join(self.unused_columns)}" if self.unused_columns else ""
        return (
            f"{self.row_count} rows ({self.format_name or 'no valid row'}), "
            f"{len(self.split)} {self.split.unit_name}{dropped}{unused}"
        )

    def __str__(self) -> str:
        return f"{self.describe_rows()}; template: {self.profile.describe(self.formatting)}"


def _map_array(path: Path, dtype: DTypeLike) -> NDArray:
    return np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.empty(0, dtype)

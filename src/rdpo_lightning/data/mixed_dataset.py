"""Several tokenized sources as one data set. Each is cached separately, and so is their concatenation."""

import json
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from .dataset import TokenizedDataset
from .formatting import get_main_formatting
from .source_ranges import SourceRanges
from .split import build_example_dtype
from .truncation import Limits


class MixedDataset(TokenizedDataset):
    """The directory that `write_mixed_dataset` wrote.

    Attributes:
        parts_by_name: The sources, whose own row indices start at 0.
    """

    def __init__(self, directory: Path, parts_by_name: dict[str, TokenizedDataset]) -> None:
        self.parts_by_name = parts_by_name
        profile = replace(self.parts[0].profile, completion_count=_count_completions(self.parts))
        super().__init__(directory, profile, get_main_formatting([part.formatting for part in self.parts]))
        self.split = replace(
            self.split,
            sources=SourceRanges(tuple(parts_by_name), _list_first_rows(self.parts)),
            # Two sources may use one name for different people.
            rater_names=tuple(
                f"{name}: {rater}" for name, part in parts_by_name.items() for rater in part.split.rater_names
            ),
        )

    @property
    def parts(self) -> list[TokenizedDataset]:
        return list(self.parts_by_name.values())

    def list_warnings(self, limits: Limits, max_positions: int) -> list[str]:
        return [
            f"{name}: {warning}"
            for name, part in self.parts_by_name.items()
            for warning in part.list_warnings(limits, max_positions)
        ]

    def __str__(self) -> str:
        lines = [f"{self.row_count} rows, {len(self.split)} {self.split.unit_name}"]
        for (name, part), first_row in zip(
            self.parts_by_name.items(), self.split.sources.first_rows, strict=True
        ):
            lines.append(f"  {name}, from row {first_row}: {part}")
        return "\n".join(lines)


def _count_completions(parts: list[TokenizedDataset]) -> int:
    """SFT may mix single completions with pairs, whose rejected completions are then omitted."""
    return min(part.profile.completion_count for part in parts)


def _list_first_rows(parts: list[TokenizedDataset]) -> tuple[int, ...]:
    return tuple(accumulate((part.row_count for part in parts[:-1]), initial=0))


def write_mixed_dataset(parts: list[TokenizedDataset], directory: Path) -> None:
    """Write the files of a `TokenizedDataset` that has the rows of `parts`, one after another."""
    first_rows = _list_first_rows(parts)
    group_names = list(dict.fromkeys(name for part in parts for name in part.group_names))
    _write_examples(parts, first_rows, group_names, directory)
    prompt_hashes = np.concatenate([part.prompt_hashes for part in parts])
    prompt_hashes.tofile(directory / "prompt_hashes")
    prompt_ids, question_ids = _merge_questions(parts, prompt_hashes)
    prompt_ids.tofile(directory / "prompts")
    question_ids.tofile(directory / "questions")
    np.concatenate([part.required_lengths for part in parts]).tofile(directory / "required_lengths")
    skipped_rows = []
    with (directory / "ids").open("w") as id_file:
        for part, first_row in zip(parts, first_rows, strict=True):
            id_file.writelines(
                json.dumps([first_row + row, *ids]) + "\n" for row, ids in part.read_ids().items()
            )
            skipped_rows += [skipped | {"row": first_row + skipped["row"]} for skipped in part.skipped_rows]
    summary = {
        "row_count": sum(part.row_count for part in parts),
        "dropped": sum((Counter(part.dropped) for part in parts), Counter[str]()),
        "format_name": ", ".join(dict.fromkeys(part.format_name for part in parts)),
        "groups": group_names,
        "raters": [name for part in parts for name in part.split.rater_names],
        "empty_columns": [name for part in parts for name in part.empty_columns],
        "unused_columns": list(dict.fromkeys(name for part in parts for name in part.unused_columns)),
        "skipped_rows": skipped_rows,
        "omitted_reasoning_count": sum(part.omitted_reasoning_count for part in parts),
    }
    (directory / "summary.json").write_text(json.dumps(summary))


def _write_examples(
    parts: list[TokenizedDataset], first_rows: tuple[int, ...], group_names: list[str], directory: Path
) -> None:
    completion_count = _count_completions(parts)
    group_indices = {name: index for index, name in enumerate(group_names)}
    first_token = first_completion = first_rater = 0
    with (
        (directory / "tokens").open("wb") as token_file,
        (directory / "completions").open("wb") as completion_file,
        (directory / "examples").open("wb") as example_file,
        (directory / "ties").open("wb") as tie_file,
    ):
        for part, first_row in zip(parts, first_rows, strict=True):
            split = part.split
            part_groups = [*(group_indices[name] for name in part.group_names), -1]
            ties = split.ties if completion_count == 2 else split.ties[:0]
            for file, records in [(example_file, split.examples), (tie_file, ties)]:
                examples = np.empty(len(records), build_example_dtype(completion_count))
                for name in examples.dtype.names or ():
                    values = records[name]
                    examples[name] = values[:, :completion_count] if values.ndim == 2 else values
                examples["row"] += first_row
                examples["completions"] += first_completion
                examples["group"] = np.take(part_groups, examples["group"])
                examples["rater"][examples["rater"] >= 0] += first_rater
                file.write(examples.tobytes())
            completions = split.completions.copy()
            completions["prompt_start"] += first_token
            completions["start"] += first_token
            token_file.write(split.token_ids.data)
            completion_file.write(completions.tobytes())
            first_token += len(split.token_ids)
            first_completion += len(completions)
            first_rater += len(split.rater_names)


def _merge_questions(parts: list[TokenizedDataset], prompt_hashes: NDArray) -> tuple[NDArray, NDArray]:
    """Return the sorted prompt ids, and for each the id of the unit that is held out.

    A prompt has different ids as text and as messages, but equal hashes. So a unit is a connected component
    of the graph that links each prompt to its question and its hashes, and its id is its lowest prompt id.
    """
    question_links = [np.column_stack([part.prompt_ids, part.question_ids]) for part in parts]
    links = np.concatenate([prompt_hashes, *question_links])
    node_ids, node_indices = np.unique(links, return_inverse=True)
    graph = coo_array((np.ones(len(links), bool), tuple(node_indices.reshape(-1, 2).T)), (len(node_ids),) * 2)
    _, components = connected_components(graph, directed=False)
    prompt_ids = np.unique(links[:, 0])
    prompt_components = components[np.searchsorted(node_ids, prompt_ids)]
    _, first_indices, inverse = np.unique(prompt_components, return_index=True, return_inverse=True)
    return prompt_ids, prompt_ids[first_indices][inverse]

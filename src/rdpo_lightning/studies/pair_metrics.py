"""Each run's metrics for each test pair, and the pairs on which a condition's methods are compared."""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import pandas as pd

from ..datamodules.preference import PreferenceDataModule
from ..errors import require
from ..storage.atomic import write_atomically
from ..storage.hashing import hash_json
from .design import RunRecord

PAIR_METRICS_FILE = "pair_metrics.parquet"


def describe_test_data(data: PreferenceDataModule) -> dict[str, object]:
    """Return what determines the test pairs and their labels, by option name. Nothing is tokenized."""
    role = next(role for role in ("test", "val", "train") if role in data.sources)
    description: dict[str, object] = {
        "data files": data.sources[role].compute_hash(),
        "data.columns": [part.columns for part in data.sources[role].parts],
        "data.pairing": data.pairing,
        "data.max_test_pairs": data.max_test_pairs,
        "data.keep_trained_prompts": data.keep_trained_prompts,
    }
    if role == "train":
        description |= {"data.val_fraction": data.val_fraction, "data.split_seed": data.split_seed}
    return description


def build_pair_index(data: PreferenceDataModule, row_indices: list[int]) -> pd.MultiIndex:
    """Identify the pairs that `test` scored by their text and label, which no tokenizer or template affects.

    Args:
        row_indices: Each scored pair's source row. `limit_test_batches` may omit some of the split's pairs.
    """
    split, rows = data.splits["test"], data.read_split_rows("test")
    identities_by_row: dict[int, deque[tuple[int, str]]] = defaultdict(deque)
    for example, indices in zip(split.examples, split.get_completion_field("index_in_row"), strict=True):
        row = rows[example["row"]]
        text_hash = hash_json([row.prompt, *(row.completions[index] for index in indices)])
        identities_by_row[row.index].append((int(example["prompt_id"]), text_hash))
    identities = [identities_by_row[row_index].popleft() for row_index in row_indices]
    pairs = pd.DataFrame(identities, columns=["prompt", "text"])
    pairs["copy"] = pairs.groupby("text").cumcount()
    return pd.MultiIndex.from_frame(pairs)


def hash_pair_index(index: pd.Index) -> str:
    return hash_json(sorted(index))


def write_pair_metrics(pair_metrics: pd.DataFrame, run_directory: Path) -> None:
    with write_atomically(run_directory / PAIR_METRICS_FILE) as temporary_path:
        pair_metrics.to_parquet(temporary_path)


def find_mismatched_groups(records: list[RunRecord]) -> list[list[RunRecord]]:
    """Return the records of each condition and seed whose methods were tested on different pairs."""
    groups = defaultdict(list)
    for record in records:
        if "test_hash" in record:
            groups[record["condition"], record["seed"]].append(record)
    mismatched = [group for group in groups.values() if len({record["test_hash"] for record in group}) > 1]
    for group in mismatched:
        # Each run samples from its own test prompts, so those rewards cannot be restricted afterwards.
        require(
            not any(record["curve"] for record in group),
            f"{_describe_group(group)} were tested on different prompts, so their sampled rewards are not "
            "comparable; set data.test_path in base to pairs that no method trains on or drops",
        )
    return mismatched


def restrict_to_common_pairs(
    records: list[RunRecord], run_directories: Mapping[str, Path]
) -> tuple[list[RunRecord], dict[str, pd.DataFrame]]:
    """Keep the pairs that every method of a condition and seed was tested on, and so none was trained on.

    Returns:
        The records with their metrics over those pairs, and the per-pair metrics by run key, where stored.
    """
    paths = {record["key"]: run_directories[record["key"]] / PAIR_METRICS_FILE for record in records}
    pair_metrics = {key: pd.read_parquet(path) for key, path in paths.items() if path.exists()}
    record_by_key = {record["key"]: record.copy() for record in records}
    for group in find_mismatched_groups(records):
        keys = [record["key"] for record in group]
        for key in keys:
            require(
                key in pair_metrics,
                f"{_describe_group(group)} were tested on different pairs, and {paths[key]} is missing; "
                "restore it, or delete that run's line from results.jsonl to test it again",
            )
        common_pairs = reduce(pd.Index.intersection, [pair_metrics[key].index for key in keys])
        require(
            len(common_pairs),
            f"{_describe_group(group)} have no test pair in common; "
            "set data.test_path in base to pairs that no method trains on",
        )
        for key in keys:
            pair_metrics[key] = pair_metrics[key].loc[common_pairs]
            record_by_key[key]["figures"] = pair_metrics[key].mean().to_dict()
            record_by_key[key]["test_hash"] = hash_pair_index(common_pairs)
    return list(record_by_key.values()), pair_metrics


def _describe_group(group: list[RunRecord]) -> str:
    methods = ", ".join(record["method"] for record in group)
    return f"{group[0]['condition']} / seed {group[0]['seed']}: the methods {methods}"

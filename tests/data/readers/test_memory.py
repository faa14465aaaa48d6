"""Rows from objects in memory."""

import datasets
import numpy as np
import pandas as pd
import pytest
from support.rows import make_rows
from support.training import tokenize_dataset

from rdpo_lightning import InputError, PreferenceDataModule

TEXT_ROWS = make_rows(4)
MESSAGE_ROWS = [
    {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "responses": [[{"role": "assistant", "content": row[name]}] for name in ("rejected", "chosen")],
        "scores": [0.1, 0.7],
    }
    for row in TEXT_ROWS
]


def convert_through_parquet(rows):
    pd.DataFrame(rows).to_parquet("rows.parquet")
    return pd.read_parquet("rows.parquet")


def convert_through_csv(rows):
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    return pd.read_csv("rows.csv")


CONVERTERS = {
    "list": list,
    "frame": pd.DataFrame,
    "frame_from_parquet": convert_through_parquet,
    "dataset": datasets.Dataset.from_list,
    "numpy_dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "dataset_dict": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
}


@pytest.mark.parametrize("rows", [TEXT_ROWS, MESSAGE_ROWS], ids=["text", "messages"])
def test_objects_give_tokens_of_file_and_share_cache_entry(policy, tmp_path, rows):
    expected = tokenize_dataset(policy, rows).split
    for name, convert in CONVERTERS.items():
        actual = tokenize_dataset(policy, path=convert(rows)).split
        assert (len(actual), actual.content_hash) == (4, expected.content_hash), name
    assert len(list(tmp_path.glob("cache/*/pairs-*"))) == 2


def test_frame_decodes_messages_and_reads_named_index(policy):
    rows = [
        {"prompt": row["prompt"], "chosen": row["responses"][1], "rejected": row["responses"][0]}
        for row in MESSAGE_ROWS
    ]
    frame = convert_through_csv(rows).set_index("prompt")
    assert (
        tokenize_dataset(policy, path=frame).split.content_hash
        == tokenize_dataset(policy, rows).split.content_hash
    )


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_missing_cell_is_blank(policy, missing):
    frame = pd.DataFrame(TEXT_ROWS, dtype=object)
    frame.loc[1, "chosen"] = missing
    assert tokenize_dataset(policy, path=frame).dropped == {"blank completion": 1}


def test_changed_content_misses_cache(policy):
    frame = pd.DataFrame(TEXT_ROWS)
    original_hash = tokenize_dataset(policy, path=frame).split.content_hash
    frame.loc[3, "chosen"] = " yes"
    assert tokenize_dataset(policy, path=frame).split.content_hash != original_hash

    swapped = datasets.Dataset.from_list(TEXT_ROWS).with_transform(
        lambda batch: batch | {"chosen": batch["rejected"], "rejected": batch["chosen"]}
    )
    expected = tokenize_dataset(policy, TEXT_ROWS).split.flip_labels(np.arange(4))
    assert tokenize_dataset(policy, path=swapped).split.content_hash == expected.content_hash


def test_dataset_dict_provides_validation_split(fit_module):
    rows = make_rows(7)
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows[:4]), validation=datasets.Dataset.from_list(rows[4:])
    )
    data = fit_module({"objective": "dpo"}, {"path": splits, "val_fraction": None}).data
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 4, "val": 3}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the list has no rows"),
        ([*TEXT_ROWS, "text"], "the list, row 4: expected an object, got str"),
        (
            pd.DataFrame([["a", "b", "c"]], columns=["prompt", "chosen", "chosen"]),
            "more than one column named",
        ),
        ({"prompt": ["a"]}, "a DatasetDict, got dict"),
    ],
)
def test_invalid_object_raises_input_error(policy, data, message):
    with pytest.raises(InputError, match=message):
        tokenize_dataset(policy, path=data)


def test_iterable_dataset_is_refused():
    with pytest.raises(InputError, match="got IterableDataset"):
        PreferenceDataModule(datasets.Dataset.from_list(TEXT_ROWS).to_iterable_dataset())

"""Public data sets, where a copy is available."""

from pathlib import Path

import pytest
from support.records import AUTO_J_COLUMNS
from support.training import tokenize_dataset

from rdpo_lightning import Columns
from rdpo_lightning.data.rows import read_rows
from rdpo_lightning.data.sources import read_records

PUBLIC_DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data"


@pytest.mark.skipif(not PUBLIC_DATA_DIRECTORY.exists(), reason="needs the public data sets")
@pytest.mark.parametrize(
    ("name", "row_count", "dropped"),
    [
        ("shp-test-1000.jsonl", 1000, {}),
        ("formats/trl_standard.jsonl", 51, {}),
        ("formats/trl_conversational.jsonl", 51, {}),
        ("formats/llamafactory_sharegpt.json", 300, {}),
        ("formats/alpaca_chosen_rejected.json", 1100, {"identical answers": 6}),
        ("formats/openai_dpo.jsonl", 284, {}),
        ("formats/orca_dpo_pairs.jsonl", 100, {}),
        ("formats/ultrafeedback_flat.jsonl", 200, {}),
        ("formats/autoj_pairwise_ties.jsonl", 279, {"tie": 70}),
    ],
)
def test_public_file_trains_with_every_row_counted(policy, fit_module, name, row_count, dropped):
    options = {
        "path": PUBLIC_DATA_DIRECTORY / name,
        "columns": Columns(**AUTO_J_COLUMNS) if "autoj" in name else None,
        "max_length": 512,
    }
    dataset = tokenize_dataset(policy, **options)
    assert dataset.row_count == row_count == len(dataset.split) + sum(dataset.dropped.values())
    assert dropped.items() <= dataset.dropped.items()
    assert fit_module(data=options | {"max_pairs": 8}).global_step == 2


@pytest.mark.skipif(not PUBLIC_DATA_DIRECTORY.exists(), reason="needs the HH test set")
def test_hh_prompt_split_is_lossless():
    for row in read_rows(read_records(PUBLIC_DATA_DIRECTORY / "hh-harmless-test.jsonl.gz"), Columns()):
        assert row.prompt.endswith("\n\nAssistant:")
        assert list(row.record.values()) == [row.prompt + text for text in row.completions]

"""A study's methods are compared on the same test pairs and labels."""

from pathlib import Path

import pandas as pd
import pytest
from support.rows import make_rows, write_rows

from rdpo_lightning import InputError
from rdpo_lightning.cli import main
from rdpo_lightning.studies.pair_metrics import restrict_to_common_pairs, write_pair_metrics


def write_two_file_study(write_study, raw_rows, cleaned_rows):
    methods = {
        "raw": {"model.objective": "dpo", "data.path": write_rows(Path("raw.jsonl"), raw_rows)},
        "cleaned": {"model.objective": "dpo", "data.path": write_rows(Path("cleaned.jsonl"), cleaned_rows)},
    }
    return write_study(methods=methods)[:-2]  # Without the --data.path that would override both.


def test_methods_with_different_test_labels_are_refused(write_study):
    rows = make_rows(12)
    flipped_rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    with pytest.raises(SystemExit, match="cleaned and raw .* differ in data files; set data.test_path"):
        main(write_two_file_study(write_study, rows, flipped_rows))
    assert not Path("out/runs").exists()


def test_no_method_is_scored_on_any_methods_training_prompts(write_study):
    rows = make_rows(20)
    args = write_two_file_study(write_study, rows[:8], rows[4:11])
    test_path = write_rows(Path("test.jsonl"), rows)
    main([*args, "--data.test_path", test_path, "--data.val_fraction", "0", "--workers", "2"])
    table = pd.read_csv("out/table.csv", index_col="method")
    assert table["test pairs"].tolist() == [9, 9]
    for method, own_pair_count in {"raw": 12, "cleaned": 13}.items():
        (path,) = Path("out/runs").glob(f"*/{method}/*/pair_metrics.parquet")
        margins = pd.read_parquet(path)["rewards/margins"]
        assert len(margins) == own_pair_count
        assert table.margin[method] == pytest.approx(margins.iloc[-9:].mean())


@pytest.mark.parametrize(
    ("prompts_by_method", "curve", "message"),
    [
        ({"a": [0], "b": [1]}, [], "no test pair in common; set data.test_path"),
        ({"a": [0], "b": []}, [], "pair_metrics.parquet is missing"),
        ({"a": [0], "b": [0, 1]}, [[0, 0]], "sampled rewards are not comparable"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(prompts_by_method, curve, message):
    records = []
    for method, prompts in prompts_by_method.items():
        identity = {"condition": "c", "method": method, "seed": 0, "key": method}
        records.append(identity | {"test_hash": str(prompts), "curve": curve})
        if prompts:
            write_pair_metrics(pd.DataFrame({"loss": 1.0}, prompts), Path(method))
    with pytest.raises(InputError, match=message):
        restrict_to_common_pairs(records, {"a": Path("a"), "b": Path("b")})

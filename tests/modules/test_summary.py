"""The summary that starts a run."""

import re

import pytest
from support.command_line import run_on_cpu
from support.rows import make_rows, write_rows

from rdpo_lightning import Shuffled, Style
from rdpo_lightning.modules.summary import describe_method
from rdpo_lightning.objectives import CDPO, DPO, ChosenLikelihood, Mix
from rdpo_lightning.uncertainty.shifts import LengthShift


def parse_summary(text):
    return dict(re.findall(r"(?m)^([A-Z][a-z]+)  +(.*)$", text))


def test_fit_and_test_start_with_summary(policy, tmp_path, capsys):
    rows = make_rows(11)
    rows[0]["rejected"] = rows[0]["chosen"]
    data_path = write_rows(tmp_path / "rows.jsonl", rows[:9])
    options = (
        f"--model.policy {policy} --data.path {data_path} --data.max_length 8 --trainer.precision 32-true "
        f"--data.val_path {write_rows(tmp_path / 'val.jsonl', rows[9:])}"
    )
    run_on_cpu(f"fit {options} --model.lr_scheduler cosine --data.batch_size 4 --trainer.max_steps 3")
    log = capsys.readouterr().err
    summary = parse_summary(log)
    assert re.search(r"rows.jsonl: 9 rows .* pairs, \d dropped", log)
    assert "Loading weights" not in log and "Writing model shards" not in log
    assert summary["Model"] == policy
    assert re.fullmatch(r"[\d,]+ parameters \(full fine-tuning\)", summary["Trainable"])
    assert re.fullmatch(r"\d pairs, [1-9] truncated at 8 tokens", summary["Training"])
    assert summary["Method"].startswith("DPO (β = 0.1) with soft labels and margin shifts from feature")
    assert summary["Optimizer"] == "AdamW, learning rate 1e-06, cosine schedule after 1 warm-up step"
    assert summary["Steps"] == "3 (1.5 epochs), batch size 4"
    assert summary["Device"] == "CPU, precision 32-true"

    run_on_cpu(f"test {options}")
    assert list(parse_summary(capsys.readouterr().err)) == [
        "Model",
        "Data",
        "Template",
        "Test",
        "Loss",
        "Device",
    ]


@pytest.mark.parametrize(
    ("objective", "estimator", "expected"),
    [
        (ChosenLikelihood(), None, "supervised fine-tuning"),
        (CDPO(epsilon=0.3), None, "CDPO (β = 0.1, epsilon = 0.3)"),
        (Mix(objectives=["dpo", "ipo"]), None, "DPO + IPO (β = 0.1)"),
        (DPO(), Style(["length"]), "DPO (β = 0.1) with a correction for style biases"),
        (
            DPO(),
            Shuffled(LengthShift()),
            "DPO (β = 0.1) with a shuffled assignment to pairs and margin shifts",
        ),
    ],
)
def test_method_description(objective, estimator, expected):
    assert describe_method(objective, estimator.list_estimators() if estimator else [], 0.1).startswith(
        expected
    )

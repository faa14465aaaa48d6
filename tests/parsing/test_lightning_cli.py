"""The Trainer subcommands of `rdpo`, and their defaults."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.command_line import parse_export_directory, run_on_cpu
from support.models import make_model, make_tokenizer
from support.rows import make_rows, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rdpo_lightning.distributed.device import select_precision

PAIR_METRICS = [
    "loss",
    "rewards/chosen",
    "rewards/rejected",
    "rewards/margins",
    "rewards/accuracies",
    "rewards/longer_wins",
    "logps/chosen",
    "logps/rejected",
    "logps/gap",
    "logps/accuracies",
    "nll",
]
STEP_METRICS = ["kappa/mean", "grad_norm", "learning_rate", "pairs_per_second"]


def test_fit_test_validate_and_resume(policy, data_path, capsys):
    run_on_cpu(
        f"fit --model.policy {policy} --model.lora.r 4 --data.path {data_path} --data.val_fraction 0.3 "
        "--model.objective rdpo --data.batch_size 4 --data.token_budget 60 --trainer.default_root_dir runs"
    )
    export_directory = parse_export_directory(capsys.readouterr().out)
    run_directory = export_directory.parent
    assert json.loads((export_directory / "adapter_config.json").read_text())["r"] == 4

    events = EventAccumulator(str(run_directory)).Reload()
    for name in PAIR_METRICS + STEP_METRICS:
        assert [event.step for event in events.Scalars(f"train/{name}")] == [0, 1, 2, 3]
    assert all(len(events.Scalars(f"eval/{name}")) == 1 for name in PAIR_METRICS)
    assert events.Tags()["histograms"] == ["train/kappa"]

    (checkpoint_path,) = run_directory.glob("checkpoints/*")
    run_options = f"--config {run_directory / 'config.yaml'} --ckpt_path {checkpoint_path}"
    validation_margin = events.Scalars("eval/rewards/margins")[0].value
    for options in (f"--model.policy {export_directory} --data.path {data_path}", run_options):
        run_on_cpu(f"test {options}")
        output = capsys.readouterr().out
        assert "7 held-out pairs" in output
        assert "95% interval" in output
        mean = float(re.search(r"margins +\S+ +(\S+)", output)[1])
        assert mean == pytest.approx(validation_margin, abs=2e-3)
    run_on_cpu(f"validate {run_options}")
    assert "7 held-out pairs" in capsys.readouterr().out
    assert list(Path().rglob("version_*")) == [run_directory]
    assert not Path("lightning_logs").exists()
    run_on_cpu(f"fit {run_options} --trainer.max_epochs 2")
    assert "ckpt_path: null" in (run_directory.parent / "version_1/config.yaml").read_text()
    assert len(list(Path("runs").glob("*/*/checkpoints/epoch=1-step=8.ckpt"))) == 1


def test_predict_matches_transformers_on_kept_rows(policy, tmp_path):
    rows = make_rows(5)
    rows[1]["rejected"] = rows[1]["chosen"]
    rows[2]["chosen"] = "</s>"
    rows[4]["prompt"] = rows[0]["prompt"]
    data_path = write_rows(tmp_path / "rows.jsonl", rows)
    run_on_cpu(
        f"predict --model.policy {policy} --data.path {data_path} --trainer.precision 32-true "
        "--output out/scores.jsonl"
    )
    records = [json.loads(line) for line in Path("out/scores.jsonl").read_text().splitlines()]
    assert [record["row"] for record in records] == [0, 2, 3, 4]

    model, tokenizer = make_model(), make_tokenizer()
    for record in records:
        row = rows[record["row"]]
        prompt_length = len(tokenizer(row["prompt"])["input_ids"])
        for column in ("chosen", "rejected"):
            text = row["prompt"] + row[column].removesuffix("</s>") + "</s>"
            input_ids = torch.tensor(tokenizer(text)["input_ids"])
            token_logps = model(input_ids[None]).logits[0, :-1].log_softmax(-1).gather(1, input_ids[1:, None])
            expected = token_logps[prompt_length - 1 :].sum().item()
            assert record[f"logp_{column}"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("has_native_bf16", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_default_precision_is_bf16_only_with_native_support(monkeypatch, has_native_bf16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_native_bf16)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_native_bf16)
    assert select_precision("cpu") == select_precision("auto") == expected

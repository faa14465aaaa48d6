"""From `fit` through a signal, a resumption, an export and a merge to the metrics that `test` prints."""

import re
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.command_line import parse_export_directory, run_on_cpu
from support.rows import make_rows, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

from rdpo_lightning import PreferenceModule
from rdpo_lightning.cli import main

BETA = 0.3


@torch.no_grad()
def compute_logps(directory, rows):
    """Return [pairs, 2] log-probabilities, computed with transformers alone."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
    )
    logps = []
    for row in rows:
        prompt_length = len(tokenizer(row["prompt"])["input_ids"])
        for column in ("chosen", "rejected"):
            input_ids = torch.tensor(tokenizer(row["prompt"] + row[column] + "</s>")["input_ids"])
            token_logps = model(input_ids[None]).logits[0, :-1].log_softmax(-1).gather(1, input_ids[1:, None])
            logps.append(token_logps[prompt_length - 1 :].sum())
    return torch.stack(logps).view(-1, 2)


def parse_policy_metrics(output):
    return {name: float(value) for name, value in re.findall(r"(?m)^([\w/]+) +\S+ +(-?\d+\.\d{4})", output)}


@pytest.mark.parametrize("uses_lora", [True, False])
def test_reported_metrics_are_those_of_export(policy, tmp_path, capsys, monkeypatch, uses_lora):
    rows = make_rows(26)
    training_path = write_rows(tmp_path / "train.jsonl", rows[:20])
    held_out_rows = rows[20:]
    held_out_path = write_rows(tmp_path / "held_out.jsonl", held_out_rows)

    def raise_signal(module, *_):
        if module.global_step == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(PreferenceModule, "on_after_backward", raise_signal)
        run_on_cpu(
            f"fit --model.policy {policy} --model.objective rdpo --model.beta {BETA} "
            "--model.learning_rate 1e-2 "
            f"--data.path {training_path} --data.val_path {held_out_path} --data.batch_size 4 "
            "--trainer.max_steps 4 --trainer.precision 32-true --trainer.default_root_dir runs"
            + (" --model.lora.r 4" if uses_lora else "")
        )
    run_options = "--config runs/lightning_logs/version_0/config.yaml --ckpt_path"
    run_on_cpu(f"fit {run_options} last")
    outputs = [capsys.readouterr().out]
    assert "Exported step 4" in outputs[0]
    export_directory = parse_export_directory(outputs[0])

    main(["export", "--ckpt_path", "runs", "--output", "exported"])
    file_name = "adapter_model.safetensors" if uses_lora else "model.safetensors"
    exported = load_file(Path("exported", file_name))
    torch.testing.assert_close(exported, load_file(export_directory / file_name), atol=0, rtol=0)
    model_directory = "merged" if uses_lora else "exported"
    if uses_lora:
        main(["export", "--adapter", "exported", "--output", model_directory])

    model_options = (
        f"--model.policy {model_directory} --data.path {training_path} --trainer.precision 32-true"
    )
    for options in (model_options, f"{run_options} best"):
        run_on_cpu(f"test {options} --data.test_path {held_out_path}")
        outputs.append(capsys.readouterr().out)

    logps = compute_logps(model_directory, held_out_rows)
    rewards = BETA * (logps - compute_logps(policy, held_out_rows))
    margins = rewards[:, 0] - rewards[:, 1]
    assert margins.abs().min() > 0.005
    per_pair_metrics = {
        "loss": -F.logsigmoid(margins),
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
        "rewards/chosen": rewards[:, 0],
        "rewards/margins": margins,
        "rewards/accuracies": (margins > 0).float(),
    }
    expected = {name: values.mean().item() for name, values in per_pair_metrics.items()}
    for output in outputs:
        actual = parse_policy_metrics(output)
        assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=2e-4)

"""How the `rdpo` command reports invalid input."""

import re
import subprocess
import sys

import pytest
from support.command_line import run_on_cpu

MAX_MESSAGE_LENGTH = 330


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit {model} --data.path missing.jsonl", "no such data file: missing.jsonl"),
        ("fit {model}", "--data.path is required"),
        ("fit {data}", "policy"),
        ("fit --model.policy ./missing {data}", "no such model directory"),
        ("fit --model.policy . {data}", "cannot load the model"),
        ("fit {model} {data} --model.bogus 1", "bogus"),
        ("fit {model} {data} --bogus 1", "bogus"),
        ("fit {model} {data} --model.objective ppo", "objective.*ppo"),
        ("fit {model} {data} --model.objective ipo --model.objective.epsilon 0.1", "epsilon"),
        (
            "fit {model} {data} --model.objective cdpo --model.objective.epsilon 0.6",
            "epsilon must be above 0",
        ),
        ("fit {model} {data} --model.uncertainty nope", "uncertainty.*nope"),
        ("fit {model} {data} --model.uncertainty features --model.uncertainty.alpha 1", "alpha"),
        ("fit --model sft {model} {data} --model.beta 1", "beta"),
        ("fit {model} {data} --model.lora.r 0", "lora.r must be at least 1"),
        ("fit {model} {data} --model.uncertainty.alpha 0", "alpha must be above 0"),
        ("fit {model} {data} --data.batch_size many", "batch_size"),
        ("fit {model} {data} --trainer.precision 12", "precision"),
        ("fit {model} {data} --trainer.strategy nope", "nope"),
        ("fit {model} {data} --ckpt_path missing.ckpt", "no such checkpoint"),
        ("fit {model} {data} --ckpt_path pairs.jsonl", "checkpoint"),
        ("fit {model} {data} --trainer.default_root_dir pairs.jsonl", "pairs.jsonl"),
        ("fit --config missing.yaml", "missing.yaml"),
        ("predict {model} {data}", "output"),
        ("predict {model} {data} --output pairs.jsonl", "would overwrite the data file"),
    ],
)
def test_invalid_input_exits_with_one_line(policy, data_path, command, message):
    with pytest.raises(SystemExit, match=f"^rdpo: error: .*{message}") as exception_info:
        run_on_cpu(command.format(model=f"--model.policy {policy}", data=f"--data.path {data_path}"))
    assert "\n" not in str(exception_info.value)
    assert len(str(exception_info.value)) < MAX_MESSAGE_LENGTH


def test_unknown_early_stopping_metric_lists_logged_metrics(policy, data_path):
    callback_options = "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val_loss"
    with pytest.raises(SystemExit, match="^rdpo: error: .*val_loss.*eval/loss"):
        run_on_cpu(f"fit --model.policy {policy} --data.path {data_path} {callback_options}")


def test_unknown_model_prints_one_line_with_exit_code_1(data_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    args = ["fit", "--model.policy", "no/model", "--data.path", data_path]
    result = subprocess.run([sys.executable, "-m", "rdpo_lightning", *args], capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch("rdpo: error: cannot load the model 'no/model'.*\n", result.stdout + result.stderr)

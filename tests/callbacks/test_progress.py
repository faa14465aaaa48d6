"""Progress counts optimizer steps, and does not flood a log."""

import re
import sys

import pytest
from lightning.pytorch.callbacks import RichProgressBar

from rdpo_lightning.reports.progress import Progress


def test_progress_counts_optimizer_steps_across_resumption(fit_module, capsys):
    data, trainer = {"token_budget": 40, "max_pairs": 8}, {"enable_progress_bar": True}
    module = fit_module(data=data, trainer=trainer)
    assert module.data.sampler.micro_batch_count > 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert re.fullmatch(r"Training: 2/2 steps, \S+ elapsed, [\d,]+ tokens/s, loss [\d.]+", last_line)
    module.trainer.save_checkpoint("run.ckpt")
    fit_module(data=data, trainer=trainer | {"max_epochs": 2}, ckpt_path="run.ckpt")
    assert "Training: 4/4 steps" in capsys.readouterr().err


def test_configured_progress_bar_stays(fit_module):
    progress_bar = RichProgressBar(leave=True)
    module = fit_module(trainer={"enable_progress_bar": True, "callbacks": [progress_bar], "max_steps": 1})
    assert module.trainer.progress_bar_callback is progress_bar


@pytest.fixture
def count_for_an_hour(monkeypatch, capsys):
    """Return a function that counts one step in each simulated second, and returns the output."""

    def count():
        monkeypatch.setattr("tqdm.std.time", lambda: seconds)
        seconds = 0
        with Progress(desc="Training", unit="steps", total=3600, leave=True) as progress:
            while seconds < 3600:
                seconds += 1
                progress.update()
        return capsys.readouterr().err

    return count


def test_log_file_gets_few_whole_lines(count_for_an_hour):
    output = count_for_an_hour()
    lines = output.splitlines()
    assert "\r" not in output and "\x1b" not in output and len(lines) < 15
    assert lines[0] == "Training: 10/3600 steps, 00:10 elapsed, 59:50 left"
    assert lines[-1] == "Training: 3600/3600 steps, 1:00:00 elapsed"


def test_terminal_gets_one_line_that_is_redrawn(count_for_an_hour, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    output = count_for_an_hour()
    assert output.count("\n") == 1
    assert "\rTraining: 1800/3600 steps, 30:00 elapsed, 30:00 left |" in output

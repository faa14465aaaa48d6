"""The commands and Python blocks of the README and the guides run in order, in an empty directory."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.estimator_inputs import save_encoder
from support.pages import REPOSITORY, read_code_blocks

from rdpo_lightning.cli import main
from rdpo_lightning.configs import locate
from rdpo_lightning.studies.study import Study

POLICY_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER_NAME = "intfloat/e5-small-v2"
INSTALL_PROGRAMS = ("python3.15", "source", "pip")
# These commands are slow or need hub data sets. tests/configs and tests/gridworld run them at a small size.
PARSED_ONLY = ("configs/paper/tasks/", "configs/recipes/", "study gridworld")
# Lightning starts further ranks by running `sys.argv` again, so a run in this process has one device.
CPU_ARGS = ["--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.strategy=auto"]
SHORT_RUN_ARGS = ["--trainer.precision=32-true", "--data.max_pairs=8", "--trainer.limit_val_batches=1"]
# The files that show that each page ran to its end.
EXPECTED_FILES = {
    "README.md": ["audit/report.html", "lightning_logs/version_1/export/adapter_model.safetensors"],
    "docs/guides/tune.md": ["tuned-model/model.safetensors"],
    "docs/guides/audit.md": ["cleaned-audit/report.html", "runs/soft/lightning_logs/version_0/export"],
    "docs/guides/trl.md": ["trl_output/adapter_config.json", "lightning_logs/version_0/export"],
    "docs/guides/scale.md": ["runs/fsdp/lightning_logs/version_1/export", "torchrun.sh"],
    "docs/guides/paper.md": ["runs/gridworld-dpo", "runs/rdpo/lightning_logs/version_0/export"],
    "docs/guides/extend.md": ["runs/estimator/lightning_logs/version_0/export", "tickets.csv"],
}


@pytest.fixture(autouse=True)
def replace_hub_models(isolate_environment, policy, monkeypatch):
    """A local directory takes precedence over the hub model with the same name."""
    Path(POLICY_NAME).parent.mkdir()
    Path(POLICY_NAME).symlink_to(policy)
    save_encoder(ENCODER_NAME)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache/datasets").resolve())


@pytest.fixture(autouse=True)
def skip_study_runs(monkeypatch):
    """Build a study's modules without starting its worker processes. A hub data set's study is only read."""

    def validate_study(study, runs, worker_count):
        assert runs
        if not any("class_path" in config.get("data", {}) for config in runs[0].configs):
            study._validate_runs(runs)
        return ""

    monkeypatch.setattr(Study, "run", validate_study)


def parse_command(args):
    with pytest.raises(SystemExit, match="^0$"):
        main([*args, "--print_config"])


def run_rdpo(args):
    command = " ".join(args)
    if any(name in command for name in PARSED_ONLY):
        parse_command(args)
    elif args[0] == "fit" and "configs/gridworld.yaml" in command:
        main([*args, "--trainer.max_epochs=2"])
    elif args[0] == "fit":
        main([*args, *CPU_ARGS, *SHORT_RUN_ARGS])
    else:
        main(args)


def run_launch_script(script, args, monkeypatch):
    """Run `script` with launchers that print their arguments, and parse the `rdpo fit` command among them."""
    for launcher in ("srun", "torchrun"):
        Path(launcher).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        Path(launcher).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "4")
    launched_args = subprocess.check_output(["bash", script, *args], text=True).splitlines()
    parse_command(launched_args[launched_args.index("fit") :])


def run_shell_command(words, monkeypatch):
    match words:
        case ["rdpo", *args]:
            run_rdpo(args)
        case ["make", target]:
            recipe = subprocess.check_output(["make", "--dry-run", target], cwd=REPOSITORY, text=True)
            for line in recipe.splitlines():
                if "bin/rdpo " in line:
                    run_rdpo(shlex.split(line.partition("bin/rdpo ")[2]))
        case ["tensorboard", "--logdir", directory]:
            assert list(Path(directory).rglob("events.out.tfevents.*"))
        case ["sbatch", "--nodes", _, script, *args] | ["bash", script, *args]:
            run_launch_script(script, args, monkeypatch)
        case ["export", assignment] if assignment.startswith("PYTHONPATH="):
            monkeypatch.syspath_prepend(Path(assignment.partition("=")[2]).resolve())
        case [assignment] if "=" in assignment:
            monkeypatch.setenv(*assignment.split("=", 1))
        case [program, *_]:
            assert program in INSTALL_PROGRAMS, f"this test cannot run {shlex.join(words)}"


def run_page(page, monkeypatch):
    for block in read_code_blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.source, encoding="utf-8")
            monkeypatch.delitem(sys.modules, Path(block.file_name).stem, raising=False)
        elif block.language == "python":
            exec(compile(block.source, page, "exec"), {"__name__": "__main__"})
        elif block.language == "sh":
            for line in block.source.replace("\\\n", " ").splitlines():
                print(f"$ {line}")  # A failure's captured output then shows the command.
                run_shell_command(shlex.split(os.path.expandvars(line), comments=True), monkeypatch)
        else:
            assert block.language in ("text", "json"), f"{page} has a block that no step uses: {block}"


def test_every_guide_is_run():
    guides = {path.relative_to(REPOSITORY).as_posix() for path in REPOSITORY.glob("docs/guides/*.md")}
    assert set(EXPECTED_FILES) == {"README.md", *guides}


@pytest.mark.parametrize("page", [page for page in EXPECTED_FILES if not page.endswith("audit.md")])
def test_page_runs(page, monkeypatch):
    run_page(page, monkeypatch)
    assert [name for name in EXPECTED_FILES[page] if not Path(name).exists()] == []


def test_audit_guide_restores_reviewed_labels(monkeypatch, capsys):
    page = "docs/guides/audit.md"
    run_page(page, monkeypatch)
    assert all(Path(name).exists() for name in EXPECTED_FILES[page])
    assert "Swapped 24 of 135 labels" in capsys.readouterr().out

    original_rows = list(map(json.loads, locate("configs/quickstart.jsonl").read_text().splitlines()))
    cleaned_rows = map(json.loads, Path("cleaned.jsonl").read_text().splitlines())
    reviewed_rows = [row for row in cleaned_rows if row.get("reviewed")]
    assert len(reviewed_rows) == 30
    assert {row["id"] for row in reviewed_rows} & set(json.loads(Path("swapped.json").read_text()))
    assert all(row["chosen"] == original_rows[row["id"]]["chosen"] for row in reviewed_rows)

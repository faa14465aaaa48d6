"""A command replaces only its own unchanged files."""

import os
from pathlib import Path

import pytest
from support.command_line import run_on_cpu

from rdpo_lightning.cli import main
from rdpo_lightning.errors import InputError
from rdpo_lightning.storage.atomic import find_unused_path
from rdpo_lightning.storage.outputs import MANIFEST_FILE, Outputs, check_new_directory

PATH = Path("scores.jsonl")


def write_output(content, command="predict", path=PATH, **options):
    Outputs(command, [path], **options).write({path.name: content})


def test_own_file_is_replaced_after_its_directory_moves():
    write_output(b"first", path=Path("old", PATH))
    Path("old").rename("new")
    write_output(b"second", path=Path("new", PATH))
    assert Path("new", PATH).read_bytes() == b"second"


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_edited_file_is_not_replaced(has_earlier_run):
    write_output(b"first")
    PATH.write_bytes(b"edited")
    with pytest.raises(InputError, match="would overwrite scores.jsonl.*changed since; move"):
        Outputs("predict", [PATH], has_earlier_run=has_earlier_run)


def test_other_commands_file_and_own_input_are_not_replaced():
    write_output(b"first")
    with pytest.raises(InputError, match="`rdpo generate` did not write"):
        Outputs("generate", [PATH])
    with pytest.raises(InputError, match="would overwrite the data file"):
        Outputs("predict", [PATH], [PATH.resolve()])


def test_file_created_during_the_work_is_not_replaced():
    outputs = Outputs("predict", [PATH])
    PATH.write_bytes(b"user data")
    with pytest.raises(InputError, match="would overwrite"):
        outputs.write({PATH.name: b"scores"})
    assert PATH.read_bytes() == b"user data"


def test_symbolic_link_is_kept_and_its_target_is_checked():
    target = Path("elsewhere/target.jsonl")
    PATH.symlink_to(target)
    assert find_unused_path(PATH).name == "scores-1.jsonl"
    write_output(b"first")
    write_output(b"second")
    assert PATH.is_symlink() and target.read_bytes() == b"second"
    target.write_bytes(b"user data")
    with pytest.raises(InputError, match="would overwrite"):
        Outputs("predict", [PATH])


def test_earlier_run_without_manifest_is_renamed_once():
    PATH.write_bytes(b"version 0.5.0")
    write_output(b"first", has_earlier_run=True)
    write_output(b"second", has_earlier_run=True)
    contents = {path.name: path.read_bytes() for path in Path().glob("*.jsonl")}
    assert contents == {"scores.jsonl": b"second", "scores-old.jsonl": b"version 0.5.0"}


def test_other_users_manifest_does_not_prevent_writing(monkeypatch):
    Path(MANIFEST_FILE).touch()
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK or path.name != MANIFEST_FILE)
    write_output(b"first")
    write_output(b"second")
    assert PATH.read_bytes() == b"second"
    assert not Path(MANIFEST_FILE).read_text()


def test_unwritable_paths_are_rejected():
    PATH.touch()
    with pytest.raises(InputError, match="scores.jsonl must be a directory"):
        Outputs("audit", [PATH / "report.html"])
    with pytest.raises(InputError, match="not a regular file"):
        Outputs("predict", [Path()])
    with pytest.raises(InputError, match="pass a new or empty directory"):
        check_new_directory(Path())


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("predict {model} {data} --output out/model.safetensors", "model.safetensors"),
        ("generate {model} --prompt the --output out/notes.txt", "notes.txt"),
        ("audit {model} {data} --output out", "pairs.jsonl"),
        ("study gridworld --output out", "regimes.png"),
        ("study compare configs/studies/own_data.yaml --output out {model} {data}", "report.html"),
        ("study compare configs/studies/own_data.yaml --output out {model} {data}", "results.jsonl"),
        ("study compare configs/studies/own_data.yaml --output out --data.path out/table.csv", "table.csv"),
    ],
)
def test_command_keeps_user_file_and_does_no_work(policy, data_path, command, file_name):
    path, content = Path("out", file_name), '{"key": "a", "format": 1}\n'
    path.parent.mkdir()
    path.write_text(content)
    with pytest.raises(SystemExit, match=f"^rdpo: error: .*{path}"):
        main(command.format(model=f"--model.policy {policy}", data=f"--data.path {data_path}").split())
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == content
    assert not Path("cache/rdpo_lightning").exists()


def test_predict_replaces_its_earlier_output(policy, data_path):
    command = f"predict --model.policy {policy} --data.path {data_path} --output {PATH}"
    write_output(b"earlier scores")
    run_on_cpu(command)
    assert len(PATH.read_text().splitlines()) == 23

"""`rdpo --help`, `rdpo --version`, each command's help, and the suggestions for mistyped names."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest

from rdpo_lightning.cli import main
from rdpo_lightning.cli.commands import COMMANDS
from rdpo_lightning.cli.dispatch import build_option_tree
from rdpo_lightning.objectives import OBJECTIVES
from rdpo_lightning.uncertainty.registry import ESTIMATORS

MAX_HELP_LINES = 80


@pytest.fixture
def read_help(capsys, monkeypatch):
    """Return a function that runs a command and returns what it prints."""
    monkeypatch.setenv("COLUMNS", "110")

    def read(command):
        main(command.split())
        return capsys.readouterr().out

    return read


def parse_rows(text):
    """Return each listed name's description, on one line."""
    rows = re.findall(r"^  (?!rdpo \w)(\S+(?: \S+)?)(  .*|$)((?:\n {4,}.*)*)", text, re.MULTILINE)
    return {name: " ".join((first_line + other_lines).split()) for name, first_line, other_lines in rows}


def test_overview_version_and_unknown_command_do_not_import_torch():
    program = (
        "import contextlib, sys; from rdpo_lightning.cli import main\n"
        "for args in [], ['--help'], ['--version'], ['study'], ['fti']:\n"
        "    with contextlib.suppress(SystemExit): main(args)\n"
        "print(sorted({'torch', 'lightning', 'jsonargparse'} & sys.modules.keys()))"
    )
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert f"\nrdpo {version('rdpo-lightning')}\n" in output
    assert output.endswith("\n[]\n")


@pytest.mark.parametrize("command", ["", "--help", "-h", "help"])
def test_overview_lists_every_command(read_help, command):
    assert parse_rows(read_help(command)) == {name: entry.summary for name, entry in COMMANDS.items()}


def test_study_lists_its_commands(read_help):
    assert list(parse_rows(read_help("study --help"))) == ["study compare", "study gridworld"]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_help_is_short_and_in_sentences(read_help, name):
    text = read_help(f"{name} --help")
    assert text.startswith(f"Usage: rdpo {name} ")
    assert len(text.splitlines()) <= MAX_HELP_LINES
    rows = parse_rows(text)
    assert {f"--{key}" for key in COMMANDS[name].common_options.split()} <= rows.keys()
    assert [flag for flag, description in rows.items() if not re.fullmatch(r"[A-Z].*\.", description)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_usage_and_examples_name_existing_options(name):
    trees = [build_option_tree(name, [])]
    if name == "study compare":  # It passes the model's and the data's options on.
        trees.append(build_option_tree("inspect", []))
    for example in (COMMANDS[name].usage, *COMMANDS[name].examples):
        for flag in (word.strip("()") for word in shlex.split(example) if "--" in word):
            assert any(tree.find_option(flag.removeprefix("--")) for tree in trees), flag


def test_fit_help_leads_with_model_and_data_options(read_help):
    text = read_help("fit --model.policy anything -h")
    assert re.findall(r"^(\w[\w ]*):$", text, re.MULTILINE)[:3] == [
        "Examples",
        "Model options",
        "Data options",
    ]
    rows = parse_rows(text)
    assert rows["--model.policy"].endswith("directory. This option is required.")
    assert rows["--data.batch_size"].endswith("The default is 16.")
    assert "default" not in rows["--model.lora.r"]  # Without it, there is no adapter.
    assert {"--trainer.help", "--model.objective.help", "--model.uncertainty.help"} <= rows.keys()


@pytest.mark.parametrize(
    ("arguments", "flag", "ending"),
    [
        ("audit --model.help", "--model.low_memory", "The default is false."),
        ("audit --model.help", "--model.lora", "that --model.policy is. See --model.lora.help."),
        ("audit --model sft --model.help", "--model.learning_rate", "1e-5 otherwise."),
        ("audit --model.lora.help", "--model.lora.r", "The default is 8."),
        ("audit --model.objective.help cdpo", "--model.objective.epsilon", "The default is 0.1."),
        (
            "audit --model.uncertainty=graph --model.uncertainty.radius.help",
            "--model.uncertainty.radius.delta",
            "0.05.",
        ),
        ("audit --data.help SHPDataModule", "--data.domains", "askculinary."),
        ("fit --trainer.help", "--trainer.num_sanity_val_steps", "The default is 0."),
        ("fit --trainer.callbacks.help SampleLogger", "--trainer.callbacks.new_tokens", "The default is 64."),
        ("generate --model.help", "--model.precision", "The choices are 32-true, bf16-mixed and 16-mixed."),
    ],
)
def test_nested_help_describes_selected_class(read_help, arguments, flag, ending):
    assert parse_rows(read_help(arguments))[flag].endswith(ending)


@pytest.mark.parametrize(("key", "registry"), [("objective", OBJECTIVES), ("uncertainty", ESTIMATORS)])
def test_component_help_lists_short_names(read_help, key, registry):
    rows = parse_rows(read_help(f"audit --model.{key}.help"))
    assert list(rows) == list(registry)
    assert all(rows.values())


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ("fti --help", "'fti' is not a command; did you mean `rdpo fit`?"),
        ("train", "did you mean `rdpo fit`?"),
        ("study compre", "did you mean `rdpo study compare`?"),
        ("--model.policy x fit", "clean, study compare, study gridworld"),
        ("fit", "--model.policy is required"),
        ("fit --model.lerning_rate 1", "did you mean --model.learning_rate?"),
        ("export --output x --marge=true", "did you mean --merge?"),
        ("inspect --batch_size 1", "did you mean --data.batch_size?"),
        ("inspect --model.objective ipo --model.objective.alpha 1", "'alpha' is not accepted"),
        ("inspect --model.objective.help ppo", "does not accept 'ppo'; see --model.objective.help"),
        ("export --model.help", "`rdpo export` has no option --model"),
    ],
)
def test_mistyped_name_error_suggests_nearest(arguments, ending):
    with pytest.raises(SystemExit, match=f"^rdpo: error: .*{re.escape(ending)}$"):
        main(arguments.split())

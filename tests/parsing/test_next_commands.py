"""The commands that `rdpo fit` suggests can be pasted into a shell."""

import re
import shlex
import shutil

import pytest

from rdpo_lightning.cli import main


@pytest.mark.parametrize(
    ("options", "expected_commands"),
    [
        ("", ["test", "generate"]),
        ("--model.objective dpo --trainer.logger false", ["test", "generate"]),
        ("--model reward --data.val_fraction 0", ["predict"]),
    ],
)
def test_suggested_commands_run(policy, data_path, capsys, options, expected_commands):
    shutil.move(data_path, "my pairs.jsonl")
    main(
        [
            *f"fit --data.val_fraction 0.2 {options} --model.policy {policy} --model.lora.r 2".split(),
            *["--model.learning_rate", "1e-2", "--data.max_pairs", "4", "--data.max_length", "24"],
            *["--data.path", "my pairs.jsonl", "--trainer.default_root_dir", "it's a run"],
            *["--trainer.accelerator", "cpu", "--trainer.precision", "32-true"],
        ]
    )
    output = capsys.readouterr().out
    commands = [shlex.split(line) for line in re.findall(r"(?m)^  rdpo (.*)", output)]
    assert [command[0] for command in commands] == expected_commands
    for command in commands:
        main([*command, "--new_tokens", "2"] if command[0] == "generate" else command)
    if "test" in expected_commands:
        assert (
            output.index("held-out pairs") < output.index("The tuned model is in") < output.index("rdpo test")
        )
        margins = re.findall(r"rewards/margins +\S+ +(\S+)", output + capsys.readouterr().out)
        assert float(margins[1]) == pytest.approx(float(margins[0]), abs=2e-4)
        assert float(margins[0]) != 0

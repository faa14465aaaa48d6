"""Objectives on the command line."""

import pytest

from rdpo_lightning.objectives import CDPO, LDDPO, ORPO, Mix, SimPO
from rdpo_lightning.parsing.arguments import build_component_parser, instantiate_components


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("simpo", {"simpo_gamma": "1"}, SimPO(simpo_gamma=1)),
        ("orpo", {}, ORPO()),
        ("ld_dpo", {"ld_alpha": "0"}, LDDPO(ld_alpha=0)),
        (
            "mix",
            {
                "objectives": "[simpo, {class_path: cdpo, init_args: {epsilon: 0.2}}]",
                "loss_weights": "[1, 2]",
            },
            Mix(objectives=["simpo", CDPO(epsilon=0.2)], loss_weights=[1, 2]),
        ),
    ],
)
def test_command_line_builds_objective(policy, data_path, name, options, expected):
    args = [f"--model.policy={policy}", f"--data.path={data_path}", f"--model.objective={name}"]
    args += [f"--model.objective.{option}={value}" for option, value in options.items()]
    assert instantiate_components(build_component_parser("test"), args).model.objective == expected

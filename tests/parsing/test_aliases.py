"""Selecting classes by short name, class name or class path, and passing nested options to them."""

from pathlib import Path

import pytest
import torch
import yaml
from support.command_line import run_on_cpu
from support.custom_objective import Exponential

from rdpo_lightning import FeatureUncertainty, GradientVariance, HHDataModule, LengthShift, Shuffled
from rdpo_lightning.checkpoint.schema import RunRecord
from rdpo_lightning.cli import main
from rdpo_lightning.modules.components import serialize_config
from rdpo_lightning.modules.default_method import build_default_estimator
from rdpo_lightning.objectives import CDPO, DPO, IPO
from rdpo_lightning.parsing.lightning_cli import RdpoCLI


def test_data_module_by_class_name(policy, data_path, capsys):
    command = f"test --model.policy {policy} --data HHDataModule --data.path {data_path}"
    cli = RdpoCLI([*command.split(), "--trainer.accelerator", "cpu"])
    # The default class reads the same 23 pairs, so the output alone does not identify the class.
    assert type(cli.trainer.datamodule) is HHDataModule
    assert "23 pairs (the model has no record of its training prompts)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_yaml", "options", "objective", "estimator"),
    [
        ("", "--model.objective.nll_weight 0.1", DPO(nll_weight=0.1), build_default_estimator()),
        (
            "",
            "--model.objective.nll_weight 0.1 --model.uncertainty length",
            DPO(nll_weight=0.1),
            LengthShift(),
        ),
        ("objective: cdpo", "--model.objective.epsilon 0.2", CDPO(epsilon=0.2), None),
        ("objective: {class_path: cdpo, init_args: {epsilon: 0.2}}", "--model.objective ipo", IPO(), None),
        ("uncertainty: {alpha: 0.5}", "", DPO(), GradientVariance(alpha=0.5)),
        (
            "uncertainty: shuffled",
            "--model.uncertainty.source features --model.uncertainty.source.multiplier 2",
            DPO(),
            Shuffled(FeatureUncertainty(multiplier=2.0)),
        ),
        (
            "",
            "--model.objective support.custom_objective.Exponential --model.objective.rate 2",
            Exponential(rate=2.0),
            None,
        ),
    ],
    ids=["defaults", "options", "option_after_config", "replaced_class", "default_class", "nested", "custom"],
)
def test_components_by_short_name_and_class_path(
    policy, data_path, model_yaml, options, objective, estimator
):
    Path("model.yaml").write_text(f"model:\n  policy: {policy}\n  {model_yaml}\n")
    run_on_cpu(f"fit --config model.yaml {options} --data.path {data_path}")
    (checkpoint_path,) = Path().glob("*/*/checkpoints/*")
    training_config = RunRecord.read(torch.load(checkpoint_path)).training
    assert training_config["objective"] == serialize_config(objective)
    assert training_config["uncertainty"] == (serialize_config(estimator) if estimator else None)
    run_on_cpu(
        f"fit --config lightning_logs/version_0/config.yaml --ckpt_path {checkpoint_path} "
        "--trainer.max_epochs 2"
    )


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("model.uncertainty.encoder", "null", None),
        ("model.uncertainty.source", "null", None),
        ("model.lora.alpha", "null", None),
        (
            "model.uncertainty.init_args",
            "{encoder: null, source: null}",
            dict.fromkeys(["encoder", "source", "reward_model"])
            | {"assumes_rater_noise": False, "min_error_rate": 0.0},
        ),
        ("model.lora.targets", "[a,b]", ["a", "b"]),
        ("data.corruption.flip_toward", "null", None),
        *(("data.corruption.flip_toward", text, text) for text in ("#", "# Title", "[0-9]", "no", "a: b")),
    ],
)
def test_nested_option_is_parsed_once(capsys, option, text, expected):
    command = ["fit", "-c", "configs/recommended.yaml", "--model.policy", "x", "--data.path", "y"]
    with pytest.raises(SystemExit, match="^0$"):
        main([*command, f"--{option}", text, "--print_config"])
    actual = yaml.safe_load(capsys.readouterr().out)
    for key in option.split("."):
        actual = (actual if key in actual else actual["init_args"])[key]
    assert actual == expected

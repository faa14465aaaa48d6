"""Training, resuming and exporting a tabular policy, from Python and from the command line."""

import json
from pathlib import Path

import pytest
import torch
from support.training import make_trainer

from rdpo_lightning import (
    GradientVariance,
    GraphUncertainty,
    Gridworld,
    GridworldDataModule,
    InputError,
    TabularModule,
    theory,
)
from rdpo_lightning.cli import main

CONFIG_ARGUMENTS = ["--config", "configs/gridworld.yaml"]
SMALL_GRIDWORLD = Gridworld(rows=1, columns=3, dense_counts=(150, 40), sparse_counts=(20,))


def fit_table(max_epochs=140, data=None, ckpt_path=None, max_steps=-1, **module_options):
    module = TabularModule(**module_options)
    trainer = make_trainer(".", max_epochs=max_epochs, max_steps=max_steps, limit_val_batches=0)
    trainer.fit(module, datamodule=data or GridworldDataModule(SMALL_GRIDWORLD), ckpt_path=ckpt_path)
    return module


def assert_policies_close(actual, expected):
    assert theory.total_variation(actual, expected).max() < 1e-3


def test_bundled_config_converges_to_eq_5_and_test_reports_metrics(capsys):
    intervals = ["--trainer.log_every_n_steps", "50", "--trainer.check_val_every_n_epoch", "125"]
    main(["fit", *CONFIG_ARGUMENTS, *intervals, "--trainer.enable_progress_bar", "false"])
    (export_directory,) = Path("runs/gridworld").glob("*/*/export")
    (checkpoint_path,) = Path("runs/gridworld").glob("*/*/checkpoints/*.ckpt")
    environment = Gridworld()
    robust_policy = theory.robust_policy(environment.sample_wins(0)).policy
    assert_policies_close(TabularModule(export_directory).probabilities, robust_policy)

    expected = {name: value.item() for name, value in environment.evaluate(robust_policy, 0.5, 0.1).items()}
    for arguments in ([], ["--model.policy", str(export_directory)], ["--ckpt_path", str(checkpoint_path)]):
        capsys.readouterr()
        main(["test", *CONFIG_ARGUMENTS, *arguments])
        rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
        assert {row[0]: float(row[2]) for row in rows} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "ridge", "kappa_sign"),
    [
        ({"uncertainty": GraphUncertainty(sign="subtract")}, 1, 1),
        ({"uncertainty": GraphUncertainty(theory.Radius("paper", ridge=0.3, rho=4)), "beta": 1.0}, 0.3, -1),
        ({"objective": "dpo", "ridge": 2}, 2, 0),
    ],
    ids=["printed_sign", "paper_radius", "ridge_dpo"],
)
def test_training_converges_to_closed_form(options, ridge, kappa_sign):
    module = fit_table(**options)
    wins = module.data.wins
    kappa = theory.action_kappa(wins, radius=module.uncertainty.radius) if kappa_sign else 0
    rewards = theory.fit_rewards(wins, ridge=ridge) + kappa_sign * kappa
    assert_policies_close(module.probabilities, theory.closed_form_policy(rewards, module.beta))


def test_proposition_1_holds_without_ridge():
    radius = theory.Radius("paper", ridge=0, rho=4)
    data = GridworldDataModule(Gridworld(rows=1, columns=1, dense_counts=(120,), sparse_counts=()))
    module = fit_table(data=data, uncertainty=GraphUncertainty(radius))
    assert_policies_close(module.probabilities, theory.robust_policy(data.wins, radius=radius).policy)


def test_resumed_run_equals_uninterrupted_run():
    def fit_steps(max_steps, **options):
        data = GridworldDataModule(SMALL_GRIDWORLD, batch_size=64)
        return fit_table(3, data, max_steps=max_steps, warmup_fraction=0, beta=0.7, **options)

    fit_steps(5).trainer.save_checkpoint("run.ckpt")
    assert torch.equal(fit_steps(11, ckpt_path="run.ckpt").logits, fit_steps(11).logits)
    assert TabularModule.load_from_checkpoint("run.ckpt").beta == 0.7
    with pytest.raises(InputError, match="ridge is 1.0 in the checkpoint and 3 in this run"):
        fit_steps(11, ckpt_path="run.ckpt", ridge=3)


def test_export_restores_beta_and_invalid_export_raises_input_error():
    module = fit_table(3, beta=0.2)
    loaded = TabularModule(module.export_dir)
    assert loaded.beta == 0.2
    torch.testing.assert_close(loaded.probabilities, module.probabilities)
    with pytest.raises(InputError, match=r"the policy has \[3, 5\]"):
        make_trainer(".").test(loaded, datamodule=GridworldDataModule())

    path = module.export_dir / "policy.json"
    fields = json.loads(path.read_text())
    for text, message in [("{", "damaged"), (json.dumps(fields | {"format": 2}), "newer")]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            TabularModule(module.export_dir)


def test_language_model_estimator_raises_input_error():
    with pytest.raises(InputError, match="takes κ from GraphUncertainty, got GradientVariance"):
        TabularModule(uncertainty=GradientVariance())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["test", *CONFIG_ARGUMENTS], "no trained policy"),
        (["predict", *CONFIG_ARGUMENTS, "--output", "scores.jsonl"], "use `rdpo test`"),
        (["fit", *CONFIG_ARGUMENTS, "--data.environment.rows", "3"], "8 counts for 12 states"),
        (["fit", *CONFIG_ARGUMENTS, "--data.environment.slip", "2"], "slip must be"),
        (["fit", *CONFIG_ARGUMENTS, "--model.uncertainty.radius.rho", "4"], "only the paper's"),
        (
            ["fit", "--model", "TabularModule", "--data.path", "configs/quickstart.jsonl"],
            "GridworldDataModule",
        ),
        (["study", "gridworld"], "output"),
        (["study", "maze"], "gridworld"),
        (["study", "gridworld", "--output", "out", "--seeds", "1"], "--seeds"),
    ],
)
def test_invalid_command_exits_with_one_line_message(arguments, message):
    with pytest.raises(SystemExit, match=message) as exception_info:
        main(arguments)
    assert "\n" not in exception_info.value.code

"""config.yaml has the values that a run resolved, and repeats that run."""

from pathlib import Path

import pytest
import torch
import yaml
from support.models import flatten_trainable_parameters
from support.rows import make_rows, write_rows

from rdpo_lightning.parsing.lightning_cli import RdpoCLI


def fit(options):
    """Return the module, and the path of the run's config."""
    module = RdpoCLI(["fit", *options.split(), "--trainer.accelerator", "cpu"]).model
    return module, module.export_dir.parent / "config.yaml"


def read_options(path):
    config = yaml.safe_load(path.read_text())
    return config["model"]["init_args"], config["data"]["init_args"], config["trainer"]


def test_resolved_config_repeats_and_resumes_run(policy):
    rows = [{name: text.strip() for name, text in row.items()} for row in make_rows(9)]
    data_path = write_rows(Path("questions.jsonl"), rows)
    first, config_path = fit(
        f"--model.policy {policy} --model.lora.r 2 --model.objective.nll_weight 0.5 --data.path {data_path} "
        "--data.batch_size 4 --trainer.callbacks+=ModelCheckpoint --trainer.callbacks.every_n_train_steps 1 "
        "--trainer.callbacks.save_top_k -1"
    )
    model, data, trainer = read_options(config_path)
    assert (model["learning_rate"], model["beta"], model["lora"]["alpha"]) == (1e-4, 0.1, 4)
    assert model["objective"]["class_path"].endswith(".DPO")
    assert model["objective"]["init_args"]["nll_weight"] == 0.5
    assert model["uncertainty"]["init_args"]["source"]["class_path"].endswith(".FeatureUncertainty")
    assert (model["optimizer"], data["template"], data["val_fraction"]) == ("adamw_torch", "chat", 0.05)
    assert (trainer["max_epochs"], trainer["gradient_clip_val"]) == (1, 1.0)
    assert trainer["precision"] == first.trainer.precision
    assert (data["token_budget"], model["compile"], model["activation_checkpointing"]) == (None, None, None)

    for option in ("", f"--ckpt_path {config_path.parent}/checkpoints/epoch=0-step=1.ckpt"):
        module, other_path = fit(f"--config {config_path} {option}")
        assert torch.equal(flatten_trainable_parameters(module), flatten_trainable_parameters(first))
        assert module.build_run_record() == first.build_run_record()
        assert other_path.read_text() == config_path.read_text()


@pytest.mark.parametrize(("objective", "estimator"), [("dpo", None), ("rdpo", "GradientVariance")])
def test_named_objective_keeps_its_estimator_and_message_template(policy, data_path, objective, estimator):
    module, config_path = fit(
        f"--model.policy {policy} --model.objective {objective} --data.path {data_path} --data.max_pairs 2"
    )
    model, data, _ = read_options(config_path)
    assert (model["uncertainty"] and model["uncertainty"]["class_path"].rpartition(".")[2]) == estimator
    # "plain" would also join messages with blank lines, where this run applies the chat template to them.
    assert (module.metadata.formatting.template, data["template"]) == ("plain", "auto")
    assert "# The training data's template was plain" in config_path.read_text()


def test_gridworld_config_repeats_run():
    first, config_path = fit("--config configs/gridworld.yaml --trainer.max_steps 3")
    model, _, _ = read_options(config_path)
    assert (model["beta"], model["ridge"]) == (0.5, first.uncertainty.radius.penalty)
    assert torch.equal(fit(f"--config {config_path}")[0].logits, first.logits)

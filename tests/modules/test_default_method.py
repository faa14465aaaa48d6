"""The method of a run that names none, and runs from the releases whose default was κ̂."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.command_line import parse_export_directory, run_on_cpu
from support.models import UNPACKABLE_CONFIGS, flatten_trainable_parameters, save_model
from support.rows import make_rows, make_topic_rows
from support.training import make_trainer

from rdpo_lightning import (
    FeatureUncertainty,
    GradientVariance,
    InputError,
    LabelNoise,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
)
from rdpo_lightning.cli import main
from rdpo_lightning.objectives import DPO, RDPO
from rdpo_lightning.parsing.lightning_cli import RdpoCLI

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
DEFAULT = {"objective": None}


@pytest.mark.parametrize(
    ("options", "objective_class", "estimator_classes"),
    [
        ({}, DPO, [FeatureUncertainty, LabelNoise]),
        ({"objective": "dpo"}, DPO, []),
        ({"objective": "rdpo"}, RDPO, [GradientVariance]),
        ({"uncertainty": "features"}, DPO, [FeatureUncertainty]),
    ],
)
def test_default_estimator_applies_only_if_nothing_is_named(
    policy, options, objective_class, estimator_classes
):
    module = PreferenceModule(policy, **options)
    assert type(module.objective) is objective_class
    assert list(map(type, module.list_estimators())) == estimator_classes


def test_saved_config_repeats_run_whose_export_generates(policy, data_path, capsys):
    run_on_cpu(f"fit --model.policy {policy} --model.lora.r 2 --data.path {data_path}")
    first = parse_export_directory(capsys.readouterr().out)
    run_on_cpu(f"fit --config {first.parent / 'config.yaml'}")
    second = parse_export_directory(capsys.readouterr().out)
    for name in ("adapter_model.safetensors", "kappa.safetensors"):
        torch.testing.assert_close(load_file(second / name), load_file(first / name), atol=0, rtol=0)
    main(f"generate --model.policy {first} --prompt cat --new_tokens 2 --output out.jsonl".split())
    assert json.loads(Path("out.jsonl").read_text())["kappa"] > 0


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({}, {"path": make_rows(1)}),
        ({"lora": Lora(), "quantization": "nf4"}, {}),
        ({"packing": False}, {"path": None, "mixture": [make_rows(3), make_rows(4, seed=1)]}),
    ],
    ids=["one_pair", "qlora", "unpacked_mixture"],
)
def test_default_trains_wherever_dpo_does(record_steps, model, data):
    recorder = record_steps(DEFAULT | model, data, {"max_steps": 1})
    assert 0 < recorder.metrics[0]["train/grad_norm"] < float("inf")
    assert (recorder.module.export_dir / "kappa.safetensors").is_file()


def test_default_resumes_exactly_on_unpackable_model(fit_module, tmp_path):
    options = DEFAULT | {"policy": save_model(tmp_path / "lfm2", "lfm2", **UNPACKABLE_CONFIGS["lfm2"])}
    data = {"max_pairs": 8}
    fit_module(options, data, {"max_steps": 1}).trainer.save_checkpoint("run.ckpt")
    resumed, uninterrupted = fit_module(options, data, ckpt_path="run.ckpt"), fit_module(options, data)
    assert torch.equal(flatten_trainable_parameters(resumed), flatten_trainable_parameters(uninterrupted))


def test_evaluation_fits_no_estimator(policy, data_path, monkeypatch):
    monkeypatch.setattr(LabelNoise, "initialize", None)
    module = PreferenceModule(policy)
    (metrics,) = make_trainer(".").test(module, PreferenceDataModule(data_path), verbose=False)
    assert module.reference_scores["test"].features is None
    assert metrics["test/equal_style/accuracies"] == 0.5


def test_earlier_default_run_resumes_with_same_command():
    shutil.copytree(STORED_DIRECTORY / "format1/policy", "policy")
    shutil.copy(STORED_DIRECTORY / "format2/questions.jsonl", ".")
    shutil.copy(STORED_DIRECTORY / "format4/lora.ckpt", ".")
    command = (
        "fit --model.policy policy --model.lora.r 1 --model.lora.targets [q_proj,v_proj] --model.beta 0.3 "
        "--model.learning_rate 1e-2 --data.path questions.jsonl --data.val_fraction 0.25 --data.batch_size 2 "
        "--trainer.accelerator cpu --trainer.precision 32-true --ckpt_path lora.ckpt"
    )
    expected = json.loads((STORED_DIRECTORY / "format4/expected.json").read_text())["lora"]["margins"]
    for option in ("", "--model.objective.nll_weight 0"):
        module = RdpoCLI([*command.split(), *option.split()]).model
        assert module.report.figures["rewards/margins"].tolist() == pytest.approx(expected, abs=1e-4)
    saved_options = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())["model"]
    assert "rdpo" in str(saved_options["init_args"]["objective"]).lower()

    def resume_in_python(**options):
        lora = Lora(r=1, targets=["q_proj", "v_proj"])
        module = PreferenceModule("policy", lora=lora, beta=0.3, learning_rate=1e-2, **options)
        data = PreferenceDataModule("questions.jsonl", val_fraction=0.25, batch_size=2)
        make_trainer(".").fit(module, data, ckpt_path="lora.ckpt")
        return module.report.figures["rewards/margins"].tolist()

    assert resume_in_python(uncertainty="gradient_variance") == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="uncertainty is gradient_variance in the checkpoint and None"):
        resume_in_python(objective="dpo")
    with pytest.raises(InputError, match='pass --model.objective rdpo, or objective="rdpo"'):
        resume_in_python()


@pytest.mark.parametrize(("exception_count", "expects_soft_labels"), [(8, False), (50, True)])
def test_rare_exceptions_keep_their_labels(fit_module, exception_count, expects_soft_labels):
    rows = make_topic_rows(200)
    for row in rows[:exception_count]:
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    estimator = fit_module({"objective": None}, {"path": rows}, {"max_steps": 1}).uncertainty
    assert estimator.labels.p_wrong[:exception_count].mean() > 0.8
    assert estimator.get_flip_probabilities(torch.arange(200)).any() == expects_soft_labels

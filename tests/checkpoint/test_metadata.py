"""An export or a checkpoint is evaluated with the reference, β and hold-out that it was trained with."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from support.models import load_export, save_model
from support.rows import make_rows, write_rows
from support.training import make_trainer

from rdpo_lightning import InputError, Lora, PreferenceDataModule, PreferenceModule


@pytest.mark.parametrize("lora", [None, Lora()])
def test_evaluation_uses_recorded_reference_beta_and_holdout(fit_module, policy, data_path, tmp_path, lora):
    trained = fit_module({"lora": lora, "beta": 0.4}, {"val_fraction": 0.3, "split_seed": 3})
    trained.trainer.save_checkpoint("run.ckpt")
    expected_rows, expected_metrics = trained.report.rows, trained.report.figures
    assert len(expected_rows) == 7 and expected_metrics["rewards/margins"].abs().min() > 0
    for module, ckpt_path in [
        (trained, None),
        (PreferenceModule(trained.export_dir), None),
        (PreferenceModule(policy, lora=lora), "run.ckpt"),
    ]:
        make_trainer(tmp_path).test(
            module, PreferenceDataModule(data_path), ckpt_path=ckpt_path, verbose=False
        )
        assert module.report.rows == expected_rows
        torch.testing.assert_close(module.report.figures, expected_metrics, atol=1e-4, rtol=1e-5)


def test_training_pairs_are_tested_only_on_request(fit_module, data_path, tmp_path):
    module = PreferenceModule(fit_module().export_dir)
    with pytest.raises(InputError, match="held out.*--data.test_path"):
        make_trainer(tmp_path).test(module, PreferenceDataModule(data_path))
    other_path = write_rows(tmp_path / "other.jsonl", make_rows(5, seed=1))
    for data, row_count in [
        (PreferenceDataModule(other_path), 5),
        (PreferenceDataModule(test_path=data_path, keep_trained_prompts=True), 23),
    ]:
        make_trainer(tmp_path).test(module, data, verbose=False)
        assert len(module.report.rows) == row_count


def test_bf16_evaluation_of_exported_adapter_matches_validation(fit_module, data_path, tmp_path):
    trained = fit_module({"lora": Lora()}, {"val_fraction": 0.3}, {"precision": "bf16-mixed"})
    exported = PreferenceModule(trained.export_dir)
    trainer = make_trainer(tmp_path, precision="bf16-mixed", inference_mode=False)
    trainer.test(exported, PreferenceDataModule(data_path), verbose=False)
    torch.testing.assert_close(exported.report.figures, trained.report.figures)


def test_checkpoint_is_tested_with_template_of_its_run(fit_module, policy, data_path):
    trained = fit_module({"objective": "dpo"}, {"val_fraction": 0.3, "template": "chat"})
    trained.trainer.save_checkpoint("run.ckpt")
    module = PreferenceModule(policy)
    make_trainer(".").test(module, PreferenceDataModule(data_path), ckpt_path="run.ckpt", verbose=False)
    assert module.data.get_formatting("test").template == "chat"
    torch.testing.assert_close(module.report.figures, trained.report.figures, atol=1e-4, rtol=1e-5)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Return a function that puts what `upload_folder` would send into an offline hub cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def copy_to_cache(directory, name):
        repository, commit = tmp_path / "hub" / f"models--owner--{name}", "1" * 40
        shutil.copytree(directory, repository / "snapshots" / commit, ignore=shutil.ignore_patterns(".cache"))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        return f"owner/{name}"

    return copy_to_cache


def test_export_named_by_hub_id_keeps_beta_template_and_holdout(fit_module, policy, data_path, publish):
    trained = fit_module(
        {"policy": publish(policy, "base"), "objective": "dpo", "beta": 0.4},
        {"val_fraction": 0.3, "split_seed": 3, "template": "inst"},
    )
    assert json.loads((trained.export_dir / "rdpo.json").read_text())["reference"] == "owner/base"
    module = PreferenceModule(publish(trained.export_dir, "tuned"))
    make_trainer(".").test(module, PreferenceDataModule(data_path), verbose=False)
    assert (module.beta, module.data.get_formatting("test").template) == (0.4, "inst")
    assert module.report.rows == trained.report.rows
    torch.testing.assert_close(module.report.figures, trained.report.figures, atol=1e-4, rtol=1e-5)


def test_adapter_without_private_file_takes_its_base_as_reference(fit_module, data_path):
    trained = fit_module({"objective": "dpo", "lora": Lora()}, {"val_fraction": 0.3})
    shutil.rmtree(trained.export_dir / ".cache")
    module = PreferenceModule(trained.export_dir)
    make_trainer(".").test(module, PreferenceDataModule(data_path), verbose=False)
    torch.testing.assert_close(module.report.figures, trained.report.figures, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("lora", [None, Lora()], ids=["no_base", "base_is_not_reference"])
def test_unpublished_reference_error_names_option(fit_module, data_path, lora):
    reference = save_model(Path("reference"), seed=1)
    trained = fit_module({"objective": "dpo", "lora": lora, "reference": reference}, {"val_fraction": 0.3})
    shutil.rmtree(trained.export_dir / ".cache")
    with pytest.raises(InputError, match="is missing; pass --model.reference .it was a local directory"):
        make_trainer(".").test(PreferenceModule(trained.export_dir), PreferenceDataModule(data_path))
    module = PreferenceModule(trained.export_dir, reference=reference)
    make_trainer(".").test(module, PreferenceDataModule(data_path), verbose=False)
    torch.testing.assert_close(module.report.figures, trained.report.figures, atol=1e-4, rtol=1e-5)


def test_adapter_from_another_trainer_is_evaluated_against_its_base(policy, data_path):
    config = peft.LoraConfig(init_lora_weights=False)
    peft.get_peft_model(load_export(Path(policy)), config).save_pretrained("adapter")
    module, expected = PreferenceModule("adapter"), PreferenceModule("adapter", reference=policy)
    for tested in (module, expected):
        make_trainer(".").test(tested, PreferenceDataModule(data_path), verbose=False)
    assert module.report.figures["rewards/margins"].abs().min() > 0
    torch.testing.assert_close(module.report.figures, expected.report.figures)

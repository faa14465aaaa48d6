"""Training on soft labels from the label model."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.estimator_inputs import save_encoder
from support.models import flatten_trainable_parameters
from support.rows import make_topic_rows, write_rows

from rdpo_lightning import Corruption, FeatureUncertainty, InputError, LabelNoise, Shuffled
from rdpo_lightning.cli import main


def test_soft_labels_approximate_clean_update(fit_module, tmp_path):
    encoder = save_encoder(tmp_path / "encoder")
    data = {"path": write_rows(tmp_path / "topic.jsonl", make_topic_rows(200)), "batch_size": 20}
    untrained = fit_module({"objective": "dpo", "learning_rate": 1e-30}, data, {"max_steps": 1})
    initial_parameters = flatten_trainable_parameters(untrained)
    clean_update = flatten_trainable_parameters(fit_module({"objective": "dpo"}, data)) - initial_parameters
    data["corruption"] = Corruption(flip_rate=0.3)

    def compute_similarity(uncertainty):
        module = fit_module({"objective": "dpo", "uncertainty": uncertainty}, data)
        update = flatten_trainable_parameters(module) - initial_parameters
        return torch.cosine_similarity(update, clean_update, dim=0)

    label_noise = LabelNoise(encoder)
    baseline_similarity = max(compute_similarity(None), compute_similarity(Shuffled(LabelNoise(encoder))))
    assert compute_similarity(label_noise) > baseline_similarity + 0.1
    assert label_noise.labels.noise_rate == pytest.approx(0.3, abs=0.05)


def test_uninformative_labels_apply_only_wrapped_estimator(fit_module):
    data = {"corruption": Corruption(flip_rate=0.5)}
    actual = fit_module({"uncertainty": LabelNoise(None, FeatureUncertainty())}, data)
    assert not actual.uncertainty.labels.informative
    assert (actual.export_dir / "kappa.safetensors").exists()
    expected = fit_module({"uncertainty": "features"}, data)
    assert torch.equal(flatten_trainable_parameters(actual), flatten_trainable_parameters(expected))


def test_missing_encoder_error_names_option():
    with pytest.raises(InputError, match="no such model directory.*--model.uncertainty.encoder null"):
        LabelNoise("./missing")


def test_recommended_config_exports_adapter_and_kappa(policy, tmp_path):
    options = {
        "--config": "configs/recommended.yaml",
        "--model.uncertainty.encoder": save_encoder(tmp_path / "encoder"),
        "--model.policy": policy,
        "--model.lora.r": "2",
        "--data.path": write_rows(Path("topic.jsonl"), make_topic_rows(60)),
        "--data.corruption.flip_rate": "0.2",
        "--trainer.accelerator": "cpu",
        "--trainer.precision": "32-true",
    }
    main(["fit", *(argument for option in options.items() for argument in option)])
    (export_directory,) = Path("lightning_logs").glob("*/export")
    assert all(tensor.any() for tensor in load_file(export_directory / "adapter_model.safetensors").values())
    assert (export_directory / "kappa.safetensors").is_file()

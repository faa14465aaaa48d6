"""`trust_remote_code` reaches every model that a run loads, and an export keeps the custom code."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from support.estimator_inputs import save_encoder

from rdpo_lightning import InputError, LabelNoise, PreferenceDataModule, PreferenceModule
from rdpo_lightning.audit.audit import audit_labels
from rdpo_lightning.data.rows import Exchange
from rdpo_lightning.distributed.device import DeviceContext


@pytest.fixture
def add_custom_code(monkeypatch, tmp_path):
    """Return a function that makes a saved model use a subclass, whose import creates the file `imported`."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def add_code(directory, auto_class):
        config_path = Path(directory, "config.json")
        config = json.loads(config_path.read_text())
        (class_name,) = config["architectures"]
        Path(directory, "modeling_custom.py").write_text(
            "import pathlib, transformers\n"
            "pathlib.Path('imported').touch()\n"
            f"class Config(transformers.{class_name}.config_class):\n    model_type = '{directory}'\n"
            f"class Model(transformers.{class_name}):\n    config_class = Config\n"
        )
        auto_map = {"AutoConfig": "modeling_custom.Config", auto_class: "modeling_custom.Model"}
        config_path.write_text(json.dumps(config | {"model_type": directory, "auto_map": auto_map}))
        return directory

    return add_code


def test_sentence_encoder_runs_custom_code_only_if_trusted(add_custom_code, fit_module, policy, data_path):
    encoder = add_custom_code(save_encoder("custom_encoder"), "AutoModel")
    with pytest.raises(InputError, match="--model.trust_remote_code"):
        fit_module({"uncertainty": LabelNoise(encoder)})
    with pytest.raises(InputError, match="--model.trust_remote_code"):
        audit_labels(PreferenceModule(policy), PreferenceDataModule(data_path), encoder)
    assert not Path("imported").exists()
    module = fit_module(
        {"uncertainty": LabelNoise(encoder), "trust_remote_code": True}, trainer={"max_steps": 1}
    )
    trusting = PreferenceModule(policy, trust_remote_code=True, cache_dir="empty")
    audit = audit_labels(trusting, PreferenceDataModule(data_path), encoder, "cpu")
    assert len(audit.labels.p_wrong) == len(module.uncertainty.labels.p_wrong) == 23


def test_reward_classifier_runs_custom_code_only_if_trusted(add_custom_code, policy):
    classifier = save_encoder("classifier")
    transformers.BertForSequenceClassification.from_pretrained(classifier, num_labels=1).save_pretrained(
        classifier
    )
    custom = add_custom_code(
        shutil.copytree(classifier, "custom_classifier"), "AutoModelForSequenceClassification"
    )
    with pytest.raises(InputError, match="--model.trust_remote_code"):
        PreferenceModule(policy, reward_model=custom)
    assert not Path("imported").exists()
    actual, expected = (
        PreferenceModule(policy, reward_model=name, trust_remote_code=True).evaluation.reward_scorer.score(
            [Exchange("row", "the cat", [" runs"])], DeviceContext.for_single_process("cpu", None)
        )
        for name in (custom, classifier)
    )
    assert actual == expected


def test_export_includes_custom_code(add_custom_code, fit_module, policy):
    custom = add_custom_code(shutil.copytree(policy, "custom_policy"), "AutoModelForCausalLM")
    module = fit_module(
        {"policy": custom, "trust_remote_code": True, "objective": "dpo"}, trainer={"max_steps": 1}
    )
    assert (module.export_dir / "modeling_custom.py").read_text() == Path(
        custom, "modeling_custom.py"
    ).read_text()
    model = transformers.AutoModelForCausalLM.from_pretrained(module.export_dir, trust_remote_code=True)
    assert type(model).__name__ == "Model"

"""`load_from_checkpoint` needs only the path."""

from pathlib import Path

import pytest
import torch
from support.models import flatten_trainable_parameters, save_model
from support.training import make_trainer

from rdpo_lightning import (
    FeatureUncertainty,
    InputError,
    LabelNoise,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
    SFTModule,
)
from rdpo_lightning.checkpoint.files import read_checkpoint
from rdpo_lightning.modules.components import deserialize_config, serialize_config
from rdpo_lightning.objectives import CDPO, DPO, OBJECTIVES
from rdpo_lightning.uncertainty.registry import ESTIMATORS

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


class CustomDPO(DPO):
    pass


def test_every_component_is_rebuilt_from_its_config():
    defaults = [
        cls()
        for name, cls in (OBJECTIVES | ESTIMATORS).items()
        if name not in ("label_noise", "mix", "style")
    ]
    mix = OBJECTIVES["mix"](objectives=["dpo", CDPO(epsilon=0.2)], loss_weights=[1.0, 0.5])
    style = ESTIMATORS["style"](["length"], [","], LabelNoise(None, FeatureUncertainty(multiplier=2.0)))
    for component in [*defaults, mix, CustomDPO(), style]:
        rebuilt = deserialize_config(serialize_config(component))
        assert type(rebuilt) is type(component)
        assert serialize_config(rebuilt) == serialize_config(component)
    assert deserialize_config(serialize_config(ESTIMATORS["graph"]())).radius == ESTIMATORS["graph"]().radius


def test_loaded_module_has_run_options_and_resumes(fit_module, data_path, tmp_path):
    options = {
        "objective": CDPO(epsilon=0.2),
        "uncertainty": FeatureUncertainty(multiplier=2.0),
        "lora": Lora(r=2),
        "beta": 0.3,
        "reference": save_model(tmp_path / "reference", seed=1),
        "optimizer": torch.optim.RAdam,
        "optimizer_kwargs": {"betas": (0.8, 0.9)},
        "lr_scheduler": "inverse_sqrt",
    }
    trained = fit_module(options, {}, {"max_steps": 2})
    trained.trainer.save_checkpoint("run.ckpt")
    loaded = PreferenceModule.load_from_checkpoint("run.ckpt")
    assert torch.equal(flatten_trainable_parameters(loaded), flatten_trainable_parameters(trained))
    data = PreferenceDataModule(data_path, batch_size=4, val_fraction=0)
    make_trainer(tmp_path, max_steps=3).fit(loaded, data, ckpt_path="run.ckpt")
    assert loaded.get_training_config() == trained.get_training_config()
    assert PreferenceModule.load_from_checkpoint("run.ckpt", beta=0.7).beta == 0.7


@pytest.mark.parametrize("module_class", [SFTModule, RewardModule])
def test_checkpoint_loads_as_its_own_class_only(policy, data_path, tmp_path, module_class):
    trained, trainer = module_class(policy), make_trainer(tmp_path, max_steps=1, enable_checkpointing=True)
    trainer.fit(trained, PreferenceDataModule(data_path, val_fraction=0))
    loaded = module_class.load_from_checkpoint(tmp_path)
    assert torch.equal(flatten_trainable_parameters(loaded), flatten_trainable_parameters(trained))
    with pytest.raises(InputError, match="PreferenceModule cannot load"):
        PreferenceModule.load_from_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "training", [{"objective": {"name": "custom.Class", "options": {}}}, {"optimizer": "custom.Class"}]
)
def test_checkpoint_imports_no_module(fit_module, tmp_path, monkeypatch, training):
    fit_module({"objective": "dpo"}, {}, {"max_steps": 1}).trainer.save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt")
    checkpoint["rdpo"]["training"] |= training
    torch.save(checkpoint, "custom.ckpt")
    (tmp_path / "custom.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="names the class custom.Class; import it"):
        PreferenceModule.load_from_checkpoint("custom.ckpt")


@pytest.mark.parametrize(
    "name", ["format1/fsdp-sharded", "format2/lora", "format3/full", "format4/recommended"]
)
def test_earlier_release_checkpoint_loads(name):
    path = STORED_DIRECTORY / f"{name}.ckpt"
    module = PreferenceModule.load_from_checkpoint(path, policy=STORED_DIRECTORY / "format1/policy")
    state_dict = read_checkpoint(path)["state_dict"]
    for name, parameter in module.named_parameters():
        assert not parameter.requires_grad or torch.equal(parameter, state_dict[name]), name

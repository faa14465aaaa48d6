"""An optimizer step reads from the device once. Reading a fake tensor raises, as a GPU would wait."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from support.fake_tensors import replace_with_fake_parameters, select_varlen_kernel
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor

from rdpo_lightning import Lora
from rdpo_lightning.objectives import DPO


class UseFakeParameters(Callback):
    """Makes the parameters fake, and records the step of each `cpu()` or `bool()` of a fake tensor."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.read_steps = []

    def on_train_start(self, trainer, module):
        def read_to_host(tensor):
            self.read_steps.append(trainer.global_step)
            return torch.ones(tensor.shape)

        def read_condition(tensor):
            self.read_steps.append(trainer.global_step)
            return False

        select_varlen_kernel(self.monkeypatch)
        self.monkeypatch.setattr(FakeTensor, "cpu", read_to_host, raising=False)
        self.monkeypatch.setattr(FakeTensor, "__bool__", read_condition, raising=False)
        self.monkeypatch.setattr(module, "cpu", lambda: module)  # Teardown cannot move fake parameters.
        replacements = replace_with_fake_parameters(module)
        for group in trainer.optimizers[0].param_groups:
            group["params"] = [replacements[parameter] for parameter in group["params"]]

    def on_train_end(self, trainer, module):
        raise StopIteration  # Fake parameters cannot be exported.


def list_read_steps(fit_module, monkeypatch, model_options, token_budget=50, step_count=2):
    callback = UseFakeParameters(monkeypatch)
    trainer = {"callbacks": [callback], "max_steps": step_count, "precision": "bf16-mixed"}
    trainer |= {"logger": TensorBoardLogger("logs"), "log_every_n_steps": 1, "enable_progress_bar": True}
    with pytest.raises(StopIteration):
        fit_module(model_options, {"token_budget": token_budget}, trainer)
    return callback.read_steps


@pytest.mark.parametrize(
    "model_options",
    [{"objective": "dpo", "lora": Lora()}, {"objective": "dr_dpo", "uncertainty": "features"}],
    ids=["lora", "full"],
)
def test_step_reads_from_device_once(fit_module, monkeypatch, model_options):
    assert list_read_steps(fit_module, monkeypatch, model_options) == [0, 1]


def test_kappa_adds_reads_only_while_searching_for_probe_distance(fit_module, monkeypatch):
    """The search reads whether the parameters have changed, and then once for each attempt."""
    read_steps = list_read_steps(
        fit_module, monkeypatch, {"objective": "rdpo"}, token_budget=1000, step_count=3
    )
    assert read_steps == [0, 1, 1, 1, 2]


def test_early_read_is_detected(fit_module, monkeypatch):
    class ReadingDPO(DPO):
        def loss(self, scores):
            assert scores.margins.sum().item() < 1e9
            return super().loss(scores)

    with pytest.raises(DataDependentOutputException):
        list_read_steps(fit_module, monkeypatch, {"objective": ReadingDPO()})

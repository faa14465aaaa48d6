"""Optimizers and learning rate schedules."""

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support.models import flatten_trainable_parameters

from rdpo_lightning import InputError
from rdpo_lightning.errors import DivergedError
from rdpo_lightning.modules import optimization
from rdpo_lightning.modules.optimization import OPTIMIZERS, SCHEDULERS, Optimization

DPO = {"objective": "dpo"}


@pytest.fixture(autouse=True)
def disable_compilation():
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step for each shape.
        yield


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1 / 2, 1, 1, 1, 1, 1]),
        ({"lr_scheduler": "linear"}, [0, 1 / 2, 1, 3 / 4, 2 / 4, 1 / 4]),
        (
            {"lr_scheduler": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.5}},
            [0, 1 / 2, 1, (6 + 2**0.5) / 8, 3 / 4, (6 - 2**0.5) / 8],
        ),
    ],
)
def test_schedule_advances_once_per_optimizer_step(fit_module, options, expected):
    rates = []
    callback = LambdaCallback(
        on_before_optimizer_step=lambda *args: rates.append(args[2].param_groups[0]["lr"])
    )
    fit_module(
        options | {"objective": "dpo", "warmup_fraction": 0.2},
        {"token_budget": 60},
        {"callbacks": [callback]},
    )
    assert rates == pytest.approx([1e-3 * factor for factor in expected])


def test_every_step_based_schedule_of_transformers_is_accepted():
    names = {member.value for member in transformers.SchedulerType}
    assert set(SCHEDULERS) == names - {"reduce_lr_on_plateau", "greedy"}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_short_name_has_its_class_path(name):
    assert Optimization(name).class_path == OPTIMIZERS[name]


def test_class_path_and_arguments_set_the_update(record_steps, policy):
    options = DPO | {"optimizer": "torch.optim.SGD", "optimizer_kwargs": {"maximize": True}}
    recorder = record_steps(options | {"learning_rate": 0.1}, {}, {"max_steps": 1, "gradient_clip_val": 0})
    initial = transformers.AutoModelForCausalLM.from_pretrained(policy)
    for name, gradient in recorder.gradients[0].items():
        expected = initial.get_parameter(name) + 0.1 * gradient
        torch.testing.assert_close(recorder.module.policy.model.get_parameter(name), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        (None, {}, 8),
        ("sgd", {}, 0),
        ("sgd", {"momentum": 0.9}, 4),
        ("adamw_8bit", {}, 2.06),
        ("adamw_torch_8bit", {}, 2.06),
        ("adamw_torch_4bit", {}, 1.06),
    ],
)
def test_state_bytes_are_measured(name, arguments, expected):
    assert Optimization(name, arguments).measure_state_bytes(torch.device("cpu")) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw_8bit", "lr_scheduler": "cosine"},
        {"optimizer": "adamw_torch_4bit", "lr_scheduler": "linear"},
    ],
)
def test_resume_with_quantized_state_and_kappa_is_exact(fit_module, tmp_path, options):
    options = options | {"objective": "rdpo"}
    callback = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer_options = {"max_steps": 4, "callbacks": [callback], "enable_checkpointing": True}
    expected = flatten_trainable_parameters(fit_module(options, {}, trainer_options))
    assert not torch.serialization.get_unsafe_globals_in_checkpoint("step=2.ckpt")
    assert b"torchao.optim.subclass_4bit\n" not in (tmp_path / "step=2.ckpt").read_bytes()
    resumed = fit_module(options, {}, {"max_steps": 4}, ckpt_path="step=2.ckpt")
    assert torch.equal(flatten_trainable_parameters(resumed), expected)


def test_resume_refuses_other_optimization(fit_module):
    fit_module(DPO, {}, {"max_steps": 1}).trainer.save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt")
    for name in ("optimizer", "optimizer_kwargs", "lr_scheduler", "lr_scheduler_kwargs", "low_memory"):
        del checkpoint["rdpo"]["training"][name]
    torch.save(checkpoint, "earlier.ckpt")
    options = {"optimizer": "sgd", "optimizer_kwargs": {"momentum": 0.9}, "lr_scheduler": "linear"}
    for path in ("run.ckpt", "earlier.ckpt"):
        with pytest.raises(InputError, match=r"AdamW in the .*SGD.*momentum is None.*0\.9.*constant.*linear"):
            fit_module(DPO | options, ckpt_path=path)


def test_non_finite_gradient_stops_unfused_optimizer(fit_module):
    def corrupt_gradient(trainer, module, optimizer):
        next(module.parameters()).grad.fill_(torch.inf)

    callback = LambdaCallback(on_before_optimizer_step=corrupt_gradient)
    with pytest.raises(DivergedError, match="the gradient is not finite"):
        fit_module(DPO | {"optimizer": "sgd"}, {}, {"callbacks": [callback]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamx"}, "optimizer must be one of adamw_torch.*got 'adamx'"),
        ({"optimizer": "torch.nn.Linear"}, "importable torch optimizer, got 'torch.nn.Linear'"),
        ({"optimizer": "torch.optim.LBFGS"}, "LBFGS cannot step"),
        ({"optimizer_kwargs": {"lr": 1}}, "must be passed as --model.learning_rate"),
        ({"optimizer_kwargs": {"beta": 1}}, "cannot build --model.optimizer.*'beta'"),
        ({"lr_scheduler": "greedy"}, "lr_scheduler must be one of constant.*got 'greedy'"),
        ({"lr_scheduler_kwargs": {"power": 1}}, "constant takes no --model.lr_scheduler_kwargs"),
        ({"lr_scheduler": "cosine_with_min_lr"}, "cannot build --model.lr_scheduler.*min_lr"),
    ],
)
def test_invalid_option_is_named(fit_module, options, message):
    with pytest.raises(InputError, match=message):
        fit_module(DPO | options)


def test_decaying_schedule_needs_run_length(fit_module):
    with pytest.raises(InputError, match="cosine needs the run's length"):
        fit_module({"lr_scheduler": "cosine"}, {}, {"max_epochs": -1})


def test_missing_extra_gives_install_command(monkeypatch):
    monkeypatch.setattr(optimization, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs torchao: pip install 'rdpo-lightning\[low-memory\]'"):
        Optimization(low_memory=True)

"""The private API of Lightning that this package relies on."""

import signal
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from support.training import make_trainer
from torch import nn
from torch.distributed import device_mesh

from rdpo_lightning.internals.lightning import (
    ExtensibleCLI,
    call_after_fit_loop,
    disable_eval_mode_warning,
    disable_sigterm_broadcast,
    get_parallel_sizes,
    has_trainer,
    rebuild_loop_progress,
    replace_strategy_class,
    requests_activation_checkpointing,
    run_isolated_validation,
    set_parallel_sizes,
    set_sigterm_handler,
)


def fit_one_step(**hooks):
    trainer = make_trainer(".", max_steps=1, limit_val_batches=0, callbacks=[LambdaCallback(**hooks)])
    trainer.fit(BoringModel())
    return trainer


def test_has_trainer_after_attachment():
    module = BoringModel()
    assert not has_trainer(module)
    module.trainer = make_trainer(".")
    assert has_trainer(module)


@pytest.mark.parametrize("is_disabled", [False, True])
def test_disable_eval_mode_warning(is_disabled, recwarn):
    trainer = make_trainer(".", max_steps=1, limit_val_batches=0)
    if is_disabled:
        disable_eval_mode_warning(trainer)
    trainer.fit(BoringModel().eval())
    assert any("in eval mode" in str(warning.message) for warning in recwarn) != is_disabled


def test_set_sigterm_handler_replaces_default_handler():
    handler = Mock()
    trainer = fit_one_step(
        setup=lambda trainer, *_, **__: set_sigterm_handler(trainer, handler),
        on_train_start=lambda *_: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None),
    )
    handler.assert_called_once_with(signal.SIGTERM, None)
    assert not trainer.received_sigterm


@pytest.mark.parametrize(("is_disabled", "expected_count"), [(False, 1), (True, 0)])
def test_disable_sigterm_broadcast_removes_collective(is_disabled, expected_count):
    broadcast = Mock()

    def simulate_two_ranks(trainer, _module):
        monkeypatch.setattr(torch.distributed, "broadcast", broadcast)
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(Trainer, "world_size", 2)
        if is_disabled:
            disable_sigterm_broadcast(trainer)

    with pytest.MonkeyPatch.context() as monkeypatch:
        fit_one_step(
            on_train_epoch_start=simulate_two_ranks, on_train_batch_start=lambda *_: monkeypatch.undo()
        )
    assert broadcast.call_count == expected_count


def test_isolated_validation_after_fit_loop_skips_callbacks():
    validation_steps, callback_hook = [], Mock()
    module = BoringModel()
    module.on_validation_start = lambda: validation_steps.append(module.global_step)
    callback = LambdaCallback(on_validation_start=callback_hook)
    trainer = make_trainer(".", max_steps=2, limit_val_batches=1, callbacks=[callback])
    call_after_fit_loop(trainer, lambda: run_isolated_validation(trainer, step=1))
    trainer.fit(module)
    assert validation_steps == [1]
    assert (trainer.global_step, trainer.callbacks) == (2, [callback])
    callback_hook.assert_not_called()


def test_replace_strategy_class_takes_effect_in_trainer():
    setup_calls = []

    class RecordingStrategy(SingleDeviceStrategy):
        def setup(self, trainer):
            setup_calls.append(trainer)
            super().setup(trainer)

    trainer = fit_one_step(
        setup=lambda trainer, *_, **__: replace_strategy_class(trainer.strategy, RecordingStrategy)
    )
    assert setup_calls == [trainer]


def test_requests_activation_checkpointing_reflects_policy():
    assert not requests_activation_checkpointing(FSDPStrategy())
    assert requests_activation_checkpointing(FSDPStrategy(activation_checkpointing_policy={nn.Linear}))


def test_get_parallel_sizes_returns_configured_values():
    assert get_parallel_sizes(ModelParallelStrategy()) == ("auto", "auto")
    assert get_parallel_sizes(ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=3)) == (2, 3)


def test_set_parallel_sizes_determines_device_mesh(monkeypatch):
    init_device_mesh, strategy = Mock(), ModelParallelStrategy()
    monkeypatch.setattr(device_mesh, "init_device_mesh", init_device_mesh)
    monkeypatch.setattr(strategy, "_setup_distributed", Mock())  # No process group is created.
    strategy.accelerator, strategy.parallel_devices = Mock(), [torch.device("cpu")] * 2
    strategy.cluster_environment = Mock(world_size=lambda: 2, local_rank=lambda: 0)
    strategy.connect(BoringModel())
    set_parallel_sizes(strategy, 2, 1)
    strategy.setup_environment()
    assert init_device_mesh.call_args.kwargs["mesh_shape"] == (2, 1)


def test_cli_calls_extension_hooks(monkeypatch):
    class RecordingCLI(ExtensibleCLI):
        def extend_subcommand_parser(self, parser, subcommand):
            parser.add_argument("--label", default=subcommand)

        def resolve_checkpoint_path(self):
            self.config.fit.ckpt_path = "resolved.ckpt"

        def fit(self, **arguments):
            self.fit_arguments = arguments

    monkeypatch.setattr("sys.argv", ["rdpo"])
    # The original hook would raise on reading this file.
    args = ["fit", "--ckpt_path", __file__, "--trainer.accelerator", "cpu", "--trainer.logger", "false"]
    cli = RecordingCLI(BoringModel, args=args, seed_everything_default=False)
    assert cli.config.fit.label == "fit"
    assert cli.fit_arguments["ckpt_path"] == "resolved.ckpt"


@pytest.mark.parametrize("step", [2, 3, 4])
def test_rebuilt_loop_progress_resumes_with_other_micro_batch_count(step):
    steps_per_epoch, epoch_count = 3, 2

    def fit(micro_batch_count, callback, ckpt_path=None):
        trainer = make_trainer(
            ".",
            max_epochs=epoch_count,
            limit_train_batches=steps_per_epoch * micro_batch_count,
            limit_val_batches=0,
            accumulate_grad_batches=micro_batch_count,
            enable_checkpointing=ckpt_path is None,
            callbacks=[callback],
        )
        trainer.fit(BoringModel(), ckpt_path=ckpt_path)

    fit(1, ModelCheckpoint("checkpoints", "{step}", save_top_k=-1, every_n_train_steps=step))
    checkpoint = torch.load(f"checkpoints/step={step}.ckpt")
    rebuild_loop_progress(checkpoint, steps_per_epoch, micro_batch_count=2)
    torch.save(checkpoint, "rebuilt.ckpt")
    actual = []

    def record_progress(trainer, _module, _batch, batch_index):
        actual.append((trainer.global_step, trainer.current_epoch, batch_index))

    fit(2, LambdaCallback(on_train_batch_start=record_progress), "rebuilt.ckpt")
    assert actual == [
        (index // 2, *divmod(index, 2 * steps_per_epoch))
        for index in range(2 * step, 2 * steps_per_epoch * epoch_count)
    ]

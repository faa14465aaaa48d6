"""Full fine-tuning with bf16 parameters."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support.models import flatten_trainable_parameters, load_export, make_model, make_tokenizer

from rdpo_lightning import InputError, Lora, PreferenceModule
from rdpo_lightning.modules.optimizer_state import count_state_bytes

BF16 = {"precision": "bf16-mixed"}


@pytest.fixture(autouse=True)
def disable_compilation():
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step for each shape.
        yield


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The policy is stored in bf16, and its matrices are large enough for 8-bit moments."""
    directory = tmp_path_factory.mktemp("bf16")
    config = {"hidden_size": 64, "num_key_value_heads": 4, "initializer_range": 0.05}
    make_model(tie_word_embeddings=True, **config).bfloat16().save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return {"policy": str(directory), "objective": "dpo", "low_memory": True}


def test_training_holds_at_most_8_bytes_per_parameter(fit_module, options):
    byte_counts = []

    def count_bytes(trainer, module, optimizer):
        parameters = list(module.parameters())
        held_bytes = sum(parameter.nbytes + parameter.grad.nbytes for parameter in parameters)
        byte_counts.append((held_bytes + count_state_bytes(optimizer)) / sum(map(torch.numel, parameters)))

    callback = LambdaCallback(on_before_optimizer_step=count_bytes)
    for is_low_memory in (True, False):
        fit_module(
            options | {"low_memory": is_low_memory}, {}, BF16 | {"max_steps": 2, "callbacks": [callback]}
        )
    assert 6 < byte_counts[1] < 6.5  # Each tiny matrix has 2 KB of lookup tables.
    assert byte_counts[3] == pytest.approx(16, abs=0.01)


def test_update_below_bf16_resolution_is_kept_on_average(fit_module, options):
    def compute_update(**overrides):
        module = fit_module(options | {"learning_rate": 1e-5} | overrides, {}, BF16 | {"max_steps": 2})
        return flatten_trainable_parameters(module) - initial

    module = PreferenceModule(options["policy"])
    module.configure_model()
    initial, rounding = flatten_trainable_parameters(module), {"bf16_stochastic_round": False}
    expected = compute_update(low_memory=False)
    assert compute_update() @ expected / (expected @ expected) == pytest.approx(1, abs=0.05)
    assert compute_update(optimizer_kwargs=rounding) @ expected / (expected @ expected) < 0.3


def test_resume_and_export_are_exact(fit_module, options, tmp_path):
    options = options | {"objective": None}  # The default method.
    callback = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer_options = BF16 | {"max_steps": 4, "callbacks": [callback], "enable_checkpointing": True}
    expected = flatten_trainable_parameters(fit_module(options, {}, trainer_options))
    resumed = fit_module(options, {}, BF16 | {"max_steps": 4}, ckpt_path="step=2.ckpt")
    assert torch.equal(flatten_trainable_parameters(resumed), expected)
    for name, parameter in load_export(resumed.export_dir).named_parameters():
        assert torch.equal(parameter, resumed.policy.model.get_parameter(name).to(parameter.dtype)), name


@pytest.mark.parametrize(
    ("overrides", "precision", "message"),
    [
        ({"objective": "rdpo"}, "bf16-mixed", "cannot be used with GradientVariance"),
        ({"lora": Lora()}, "bf16-mixed", "is for full fine-tuning"),
        ({"optimizer": "adamw_torch"}, "bf16-mixed", "needs an optimizer with stochastic rounding"),
        ({}, "32-true", "needs --trainer.precision bf16-mixed"),
    ],
)
def test_unsupported_combination_is_named(fit_module, options, overrides, precision, message):
    with pytest.raises(InputError, match=f"--model.low_memory {message}"):
        fit_module(options | overrides, {}, {"precision": precision})


def test_rounding_does_not_depend_on_process_random_state(fit_module, options):
    """DDP's replicas would otherwise drift apart."""

    def fit_with_random_state(seed):
        callback = LambdaCallback(on_before_optimizer_step=lambda *args: torch.manual_seed(seed))
        module = fit_module(options, {}, BF16 | {"max_steps": 1, "callbacks": [callback]})
        return flatten_trainable_parameters(module)

    assert torch.equal(fit_with_random_state(1), fit_with_random_state(2))

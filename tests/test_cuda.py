"""CUDA results equal CPU results, with one host synchronization in a step. Skipped without a GPU."""

import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import load_file
from support.models import VOCAB_SIZE, flatten_trainable_parameters, make_model, make_tokenizer
from support.rows import make_topic_rows, write_rows
from support.training import make_trainer

from rdpo_lightning import (
    Corruption,
    GradientVariance,
    LabelNoise,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
    SFTModule,
)
from rdpo_lightning.cli import main
from rdpo_lightning.kernels.attention import verify_varlen_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU_FP32 = {"accelerator": "cuda", "devices": 1}
GPU_BF16 = GPU_FP32 | {"precision": "bf16-mixed"}


def save_bf16_model(model_type):
    """Save a model in bf16, as released models are, and return the directory's name."""
    make_model(model_type, hidden_size=64, initializer_range=0.05).bfloat16().save_pretrained(model_type)
    make_tokenizer().save_pretrained(model_type)
    return model_type


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def flatten_first_gradient(recorder):
    return torch.cat([gradient.flatten().cpu() for gradient in recorder.gradients[0].values()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("shape", [(32, 32, 80, 80), (14, 2, 64, 64), (32, 8, 128, 128)])
def test_varlen_kernel_passes_verification(shape, window, dtype):
    assert verify_varlen_kernel(torch.device("cuda"), dtype, shape, window)


@pytest.mark.parametrize("model_type", ["gpt_neox", "qwen2", "llama", "gpt2", "gemma2", "bloom"])
@pytest.mark.parametrize("lora", [None, Lora()])
def test_bf16_gradient_matches_cpu(record_steps, caplog, model_type, lora):
    model = {"policy": save_bf16_model(model_type), "lora": lora, "objective": "dpo"}
    expected = flatten_first_gradient(record_steps(model | {"packing": False}, trainer={"max_steps": 1}))
    for uses_checkpointing in (False, True):
        recorder = record_steps(
            model | {"activation_checkpointing": uses_checkpointing}, trainer=GPU_BF16 | {"max_steps": 1}
        )
        assert compute_relative_error(flatten_first_gradient(recorder), expected) < 0.05
        assert recorder.module.policy.options.is_packed == (model_type != "bloom")
        assert "Using blocked attention" not in caplog.text


def test_packing_with_tf32_enabled(fit_module):
    torch.set_float32_matmul_precision("high")
    try:
        assert fit_module({"policy": save_bf16_model("llama")}, trainer=GPU_BF16).policy.options.is_packed
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("model_type", "lora"), [("gpt_neox", None), ("qwen2", Lora()), ("gemma2", Lora())])
def test_compiled_gradient_matches_eager(record_steps, model_type, lora):
    model = {"policy": save_bf16_model(model_type), "lora": lora, "objective": "dpo"}
    eager = record_steps(model | {"compile": False}, trainer=GPU_BF16)
    compiled = record_steps(model | {"compile": True}, trainer=GPU_BF16)
    assert compiled.module.policy.options.is_compiled
    assert compute_relative_error(flatten_first_gradient(compiled), flatten_first_gradient(eager)) < 0.05


def test_cuda_graph_gradients_match_compiled(record_steps):
    model = {"policy": save_bf16_model("qwen2"), "lora": Lora(), "objective": "dpo"}
    expected, actual = (
        record_steps(model | {"compile": option}, {"token_budget": 60}, GPU_BF16)
        for option in (True, "cuda_graphs")
    )
    assert actual.module.policy.options.uses_cuda_graphs
    for gradients in zip(actual.gradients, expected.gradients, strict=True):
        flat_gradients = [torch.cat([value.flatten() for value in step.values()]) for step in gradients]
        assert compute_relative_error(*flat_gradients) < 0.05


@pytest.mark.parametrize(
    "options", [{}, {"lora": Lora()}, {"objective": "dr_dpo", "uncertainty": "features"}]
)
def test_whole_step_synchronizes_once(fit_module, options):
    sync_detector = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: torch.cuda.set_sync_debug_mode(int(trainer.global_step == 1))
    )
    trainer = GPU_BF16 | {"callbacks": [sync_detector], "max_steps": 2, "enable_progress_bar": True}
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        fit_module({"objective": "dpo"} | options, {"token_budget": 50}, trainer)
    sync_records = [record for record in records if "called a synchronizing" in str(record.message)]
    assert [Path(record.filename).name for record in sync_records] == ["base.py"]


# Factories, since an estimator holds the state of one run.
OPTION_FACTORIES = {
    "default": lambda: {"objective": None},
    "fast": lambda: {"objective": "rdpo"},
    "adapter": lambda: {"objective": "rdpo", "lora": Lora()},
    "exact": lambda: {"uncertainty": GradientVariance(estimator="exact", buffer_size=2)},
    "dr_dpo": lambda: {"objective": "dr_dpo", "uncertainty": "features"},
    "soft_labels": lambda: {"objective": "dpo", "uncertainty": LabelNoise(None)},
    **{name: lambda name=name: {"uncertainty": name} for name in ("graph", "ambiguity", "rarity")},
}


@pytest.mark.parametrize("method", OPTION_FACTORIES)
def test_full_run_matches_cpu(fit_module, method):
    data = {
        "path": write_rows(Path("topic.jsonl"), make_topic_rows(80)),
        "batch_size": 8,
        "val_fraction": 0.2,
        "corruption": Corruption(flip_rate=0.2),
    }
    expected, actual = (
        fit_module(OPTION_FACTORIES[method](), data, trainer).report.figures["rewards/margins"]
        for trainer in ({}, GPU_FP32)
    )
    assert compute_relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("module_class", [PreferenceModule, SFTModule, RewardModule])
@pytest.mark.parametrize("lora", [None, Lora()])
def test_half_precision_fit_and_export_losses_match_cpu(data_path, module_class, lora, precision):
    def compute_losses(**trainer_options):
        seed_everything(0, verbose=False)
        options = {"objective": "rdpo"} if module_class is PreferenceModule else {}
        fitted = module_class(save_bf16_model("llama"), lora=lora, learning_rate=3e-3, **options)
        data = {"path": data_path, "val_fraction": 0.3, "batch_size": 4}
        make_trainer(".", max_epochs=8, **trainer_options).fit(fitted, PreferenceDataModule(**data))
        exported = module_class(fitted.export_dir)
        make_trainer(".", **trainer_options).test(exported, PreferenceDataModule(**data), verbose=False)
        return [module.report.figures["loss"].mean() for module in (fitted, exported)]

    actual = compute_losses(**GPU_FP32, precision=precision)
    torch.testing.assert_close(actual, compute_losses(), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("trainer", [GPU_FP32, {}], ids=["gpu", "cpu"])
def test_gpu_checkpoint_resumes_on_either_device(fit_module, trainer):
    checkpoint_callback = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=3)
    uninterrupted = fit_module(
        {"objective": "rdpo"},
        trainer=GPU_FP32 | {"callbacks": [checkpoint_callback], "enable_checkpointing": True},
    )
    initial_parameters = flatten_trainable_parameters(fit_module({"learning_rate": 1e-30}))
    resumed = fit_module({"objective": "rdpo"}, trainer=trainer, ckpt_path="step=3.ckpt")
    actual, expected = (
        flatten_trainable_parameters(module) - initial_parameters for module in (resumed, uninterrupted)
    )
    assert compute_relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2"])
def test_nccl_strategy_matches_cpu(data_path, strategy):
    policy = save_bf16_model("llama")
    command = f"fit --model.policy {policy} --model.lora.r 4 --data.path {data_path}".split()
    command += ["--model.objective", "rdpo", "--data.batch_size", "4", "--trainer.precision", "32-true"]
    main([*command, "--trainer.accelerator", "cpu", "--trainer.default_root_dir", "cpu_run"])
    command += ["--trainer.strategy", strategy, "--trainer.default_root_dir", "nccl_run"]
    subprocess.run([sys.executable, "-m", "rdpo_lightning", *command], check=True)
    expected, actual = (
        load_file(next(Path(directory).rglob("adapter_model.*"))) for directory in ("cpu_run", "nccl_run")
    )
    assert all(compute_relative_error(actual[name], expected[name]) < 0.02 for name in expected)


def test_predict_generate_and_audit_match_cpu(policy):
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=VOCAB_SIZE, **shape)).save_pretrained("bert")
    make_tokenizer().save_pretrained("bert")
    path = write_rows(Path("topic.jsonl"), make_topic_rows(80))
    common_arguments = f"--model.policy {policy} --data.path {path} --data.corruption.flip_rate 0.2"

    def run_commands(device, precision):
        stem = f"{device}{precision}"
        commands = [
            f"predict --trainer.accelerator {device} --trainer.precision {precision} --output {stem}.scores",
            f"audit --encoder bert --device {device} --precision {precision} --output {stem}",
            f"generate --model.device {device} --model.precision {precision} --output {stem}.texts"
            f" --prompts {path} --new_tokens 3 --temperature 0.0001",
        ]
        for command in commands:
            main([*command.split(), *common_arguments.split()])
        files = (f"{stem}.scores", f"{stem}/pairs.jsonl", f"{stem}.texts")
        return [pd.read_json(file, lines=True).set_index("row").sort_index() for file in files]

    cpu_scores, cpu_pairs, cpu_texts = run_commands("cpu", "32-true")
    for precision, tolerance in [("32-true", 0.02), ("bf16-mixed", 0.2)]:
        scores, pairs, texts = run_commands("cuda", precision)
        assert (scores.logp_chosen - cpu_scores.logp_chosen).abs().mean() < tolerance
        assert (pairs.p_wrong - cpu_pairs.p_wrong).abs().mean() < tolerance
        assert (texts.response != cpu_texts.response).mean() < 2 * tolerance


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_study_scores_samples_at_equal_kl(write_study, read_study_results, classifier, lora):
    model = {"learning_rate": 1e-2, "lora": lora, "reward_model": classifier}
    model["judging"] = {"new_tokens": 8, "samples": 32}
    main(write_study(base={"model": model, "data": {"val_fraction": 0.3, "batch_size": 4}}, kl=1.0))
    assert len(read_study_results()) == 2
    assert pd.read_csv("out/table.csv")["reward at equal KL"].between(0, 1).all()

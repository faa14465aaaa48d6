"""Measure the peak anonymous memory of an export, on random bf16 models of two depths. It needs Linux.

The export streams if the peak does not grow with the depth. Trained values are produced on each read, as a
sharded checkpoint's are.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from peft import PeftModel  # noqa: F401 (an import in the measured process would count as growth)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

from rdpo_lightning import Lora
from rdpo_lightning.checkpoint import model_files
from rdpo_lightning.checkpoint.export import export_run
from rdpo_lightning.checkpoint.metadata import Holdout, TrainingMetadata
from rdpo_lightning.checkpoint.schema import ModelConfig, RunRecord
from rdpo_lightning.cli.process import configure_allocator
from rdpo_lightning.data.formatting import Formatting
from rdpo_lightning.models.builder import ModelSpec
from rdpo_lightning.models.loader import ModelLoader, hash_parameters

MIB = 2**20
SHAPES = {"llama": {"intermediate_size": 2816}, "mixtral": {"intermediate_size": 384, "num_local_experts": 8}}
METHODS = {"full": None, "merged LoRA": Lora()}


class LazyStateDict(dict):
    """Maps a name to a shape, and returns a new fp32 tensor of that shape."""

    def __getitem__(self, name):
        return torch.full(super().__getitem__(name), 0.01)


def save_model(directory, model_type, layer_count, tokenizer_name):
    """Save a model, and return its hash and each method's trainable shapes."""
    config = AutoConfig.for_model(
        model_type,
        vocab_size=8192,
        hidden_size=1024,
        num_hidden_layers=layer_count,
        num_attention_heads=16,
        num_key_value_heads=16,
        **SHAPES[model_type],
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    values = torch.randn(2**24).mul(0.02).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(values[: parameter.numel()].view_as(parameter))
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(directory)
    parameter_hash, shapes = hash_parameters(model), {}
    for method, lora in METHODS.items():
        parameters = ModelSpec(ModelLoader(directory), lora=lora).attach_adapters(model).named_parameters()
        shapes[method] = {
            f"policy.model.{name}": item.shape for name, item in parameters if item.requires_grad
        }
    return parameter_hash, shapes


def export_model(directory, lora, parameter_hash, shapes):
    configure_allocator()  # As the command does.
    metadata = TrainingMetadata("", parameter_hash, 0.1, Holdout("", "", 0, 0), Formatting("plain"))
    training = dict.fromkeys(("objective", "uncertainty", "beta", "learning_rate"))
    record = RunRecord(ModelConfig("causal_lm", parameter_hash), training, {"batch_size": 1}, None, metadata)
    spec = ModelSpec(ModelLoader(directory / "base"), lora=lora)
    with tempfile.TemporaryDirectory(dir=directory) as output:
        export_run(Path(output), spec, record, LazyStateDict(shapes), 1, None, merge=bool(lora))


def read_anonymous_bytes(process_id):
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def measure_peak_growth(process):
    """Run `process`, and return its peak anonymous memory above what it inherits."""
    initial_bytes, peak_bytes = read_anonymous_bytes("self"), 0
    process.start()
    while process.is_alive():
        peak_bytes = max(peak_bytes, read_anonymous_bytes(process.pid))
        time.sleep(0.01)
    assert process.exitcode == 0
    return peak_bytes - initial_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--shard_mib", type=int, default=64, help="Scaled down with the model.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    logging.disable_progress_bar()
    model_files.SHARD_BYTES = args.shard_mib * MIB
    context = multiprocessing.get_context("fork")
    for model_type in SHAPES:
        for layer_count in args.layers:
            with tempfile.TemporaryDirectory() as name, context.Pool(1) as pool:
                directory = Path(name)
                parameter_hash, shapes = pool.apply(
                    save_model, (directory / "base", model_type, layer_count, args.tokenizer)
                )
                base_bytes = (directory / "base/model.safetensors").stat().st_size
                for method, lora in METHODS.items():
                    process = context.Process(
                        target=export_model, args=(directory, lora, parameter_hash, shapes[method])
                    )
                    growth = measure_peak_growth(process)
                    print(
                        f"{model_type}, {base_bytes // MIB} MiB in bf16, {method}: {growth // MIB} MiB",
                        flush=True,
                    )


if __name__ == "__main__":
    main()

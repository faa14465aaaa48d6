"""Time whole runs on a GPU against TRL, on randomly initialized models of full size.

    python benchmarks/gpu.py DATA_DIRECTORY --tokenizer NAME_OR_DIRECTORY

Only the tokenizer is downloaded, and for TRL the hub's kernels, unless USE_HUB_KERNELS=NO is set. Each runner
is timed on `--pairs` pairs and on half as many. The difference gives its steady rate, and the rest is its
fixed cost: start-up, compilation and saving. `--smoke-test` uses tiny models, on a CPU if there is no GPU.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import speed
import torch
import transformers

# The config fields that a shape gives values for.
SHAPE_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
TINY_SHAPE = (64, 128, 2, 2, 2, 0)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Model(NamedTuple):
    """A benchmarked model. `baseline_flags` are TRL's memory settings to try, as flags of `baseline.py`."""

    model_type: str
    shape: tuple[int, ...]
    workload: speed.Workload
    baseline_flags: list[str]


MODELS = {
    "qwen2.5-0.5b": Model(
        "qwen2", (896, 4864, 24, 14, 2, 151936), speed.Workload(), ["bf16-weights+micro-batch=16"]
    ),
    "pythia-2.8b": Model(
        "gpt_neox",
        (2560, 10240, 32, 32, 32, 50304),
        speed.Workload(lora_rank=0, max_length=384, batch_size=128),
        ["micro-batch=8+precompute", "bf16-weights+micro-batch=16+precompute"],
    ),
    "llama-7b": Model(
        "llama",
        (4096, 11008, 32, 32, 32, 32000),
        speed.Workload(data_file="shp-test-1000.jsonl", max_length=2048, batch_size=64),
        ["bf16-weights+micro-batch=1", "bf16-weights+micro-batch=2"],
    ),
    "llama-3.1-8b": Model(
        "llama",
        (4096, 14336, 32, 32, 8, 128256),
        speed.Workload(data_file="formats/ultrafeedback_flat.jsonl", max_length=2048, batch_size=32),
        ["bf16-weights+micro-batch=2", "bf16-weights+micro-batch=4"],
    ),
}
# TRL's speed settings, each of which is tried with each of a model's `baseline_flags`.
BASELINE_SPEED_FLAGS = [
    "sampling=group_by_length+no-cudnn",
    "sampling=group_by_length+no-cudnn+liger",
    "sampling=group_by_length+liger",
    "sampling=batch_rebalance+no-cudnn+liger",
]


def build_config(name: str, shape: tuple[int, ...] | None = None) -> transformers.PreTrainedConfig:
    model = MODELS[name]
    fields = dict(zip(SHAPE_FIELDS, shape or model.shape, strict=True))
    return transformers.AutoConfig.for_model(
        model.model_type, tie_word_embeddings=model.model_type == "qwen2", **fields
    )


def save_random_model(directory: Path, config: transformers.PreTrainedConfig, tokenizer_name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()


def time_runner(runner: str, workload: speed.Workload, data_directory: Path, pair_count: int) -> str:
    durations = []
    for count in (pair_count // 2, pair_count):
        with tempfile.TemporaryDirectory() as directory:
            data_path = Path(directory) / "pairs.jsonl"
            speed.write_pairs(data_directory / workload.data_file, data_path, count, seed=0)
            try:
                durations.append(speed.time_runner(runner, workload, data_path, "bf16-mixed")[0])
            except RuntimeError as error:  # A setting may not fit, or Liger may be missing.
                return f"failed: {str(error).splitlines()[-1]}"
    steady_seconds = 2 * (durations[1] - durations[0])
    return (
        f"{durations[1]:7.1f} s whole, {durations[1] - steady_seconds:6.1f} s fixed, "
        f"{pair_count / steady_seconds:7.1f} pairs/s steady"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path, help="contains the data files listed in speed.py")
    parser.add_argument("--tokenizer", default=speed.DEFAULT_POLICY)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--pairs", type=int, default=4096)
    parser.add_argument("--runners", nargs="*", default=["uncompiled", "compiled", "cuda-graphs", "rdpo"])
    parser.add_argument(
        "--baselines",
        nargs="*",
        help="baseline runners that replace each model's defaults, such as baseline+micro-batch=4",
    )
    parser.add_argument(
        "--smoke-test", action="store_true", dest="is_smoke_test", help="use tiny models and 4 pairs"
    )
    args = parser.parse_args()
    if DEVICE.type != "cuda" and not args.is_smoke_test:
        sys.exit("No CUDA device is available; pass --smoke-test to run on the CPU.")

    for name in args.models:
        baselines = args.baselines
        if baselines is None:
            baselines = [
                f"baseline+{memory_flags}+{speed_flags}"
                for memory_flags in MODELS[name].baseline_flags
                for speed_flags in BASELINE_SPEED_FLAGS
            ]
        with tempfile.TemporaryDirectory() as directory:
            save_random_model(
                Path(directory),
                build_config(name, TINY_SHAPE if args.is_smoke_test else None),
                args.tokenizer,
            )
            workload = replace(MODELS[name].workload, policy=directory)
            for runner in args.runners + baselines:
                result = time_runner(
                    runner, workload, args.data_directory, 4 if args.is_smoke_test else args.pairs
                )
                print(f"{name:<14} {runner:<84} {result}", flush=True)


if __name__ == "__main__":
    main()

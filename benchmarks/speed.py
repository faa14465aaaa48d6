"""Time end-to-end runs against a baseline: one process each, from start-up to saved output, with cold caches.

Both implementations get the same pairs, model, precision, batch size, LoRA layers and maximum length. Neither
saves optimizer checkpoints. Run this on an idle machine.

A runner is either an rdpo configuration (dpo, rdpo, features, compiled and so on), or "baseline" followed by
flags of `baseline.py`, as in baseline+eager+micro-batch=2.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, combinations, count, islice
from multiprocessing import get_context
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from rdpo_lightning.data.columns import Columns
from rdpo_lightning.data.rows import read_rows
from rdpo_lightning.data.sources import read_records
from rdpo_lightning.distributed.device import PRECISION_DTYPES, select_precision

DEFAULT_POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A randomly initialized model, whose convolutions prevent packing.
RANDOM_LFM2 = "random-lfm2"
# The prompt, the chosen completion and the rejected completion.
type TextPair = tuple[str, str, str]


@dataclass(frozen=True)
class Workload:
    """One benchmarked job. A `lora_rank` of 0 selects full fine-tuning.

    Attributes:
        is_all_linear: Whether LoRA adapts every linear layer, rather than the attention's.
        is_quantized: Whether the frozen layers are stored as NF4.
    """

    job: str = "dpo"
    policy: str = DEFAULT_POLICY
    lora_rank: int = 8
    data_file: str = "hh-harmless-test.jsonl.gz"
    max_length: int = 1024
    batch_size: int = 16
    is_all_linear: bool = False
    is_quantized: bool = False


WORKLOADS = {
    "lora": Workload(),
    "full": Workload(policy="EleutherAI/pythia-160m", lora_rank=0),
    "qa-feedback": Workload(data_file="qa-feedback-dev.json", max_length=2048),
    "ultrafeedback": Workload(data_file="formats/ultrafeedback_flat.jsonl"),
    "shp": Workload(data_file="shp-test-1000.jsonl", max_length=2048),
    "all-linear": Workload(is_all_linear=True),
    "qlora": Workload(is_all_linear=True, is_quantized=True),
    "unpackable": Workload(policy=RANDOM_LFM2, is_all_linear=True),
    **{job: Workload(job) for job in ("simpo", "sft", "reward", "test", "predict", "generate")},
}
# The options that each runner passes to `rdpo`. Any other runner is a baseline.
RDPO_RUNNERS = {
    "dpo": ["--model.objective", "dpo"],
    "default": [],
    "rdpo": ["--model.objective", "rdpo"],
    "features": ["--model.uncertainty", "features"],
    "graph": ["--model.uncertainty", "graph"],
    "uncompiled": ["--model.objective", "dpo", "--model.compile", "false"],
    "compiled": ["--model.objective", "dpo", "--model.compile", "true"],
    "cuda-graphs": ["--model.objective", "dpo", "--model.compile", "cuda_graphs"],
}


def convert_to_text(content: str | list[dict]) -> str:
    return content if isinstance(content, str) else "".join(f"\n{message['content']}" for message in content)


def list_qa_feedback_pairs(record: dict) -> list[TextPair]:
    """Return the pairs among a QA-Feedback record's four completions, without ties."""
    passages = "\n".join(" ".join(passage) for passage in record["passages"])
    prompt = f"{passages}\n{record['question']}\n"
    completions = [record[f"prediction {index}"] for index in range(1, 5)]
    comparisons = zip(combinations(completions, 2), record["preference"], strict=True)
    return [
        (prompt, first, second) if preference == 1 else (prompt, second, first)
        for (first, second), preference in comparisons
        if preference
    ]


def read_prompt_groups(source_path: Path) -> list[list[TextPair]]:
    """Return one list of pairs for each record of `source_path`."""
    if source_path.name.startswith("qa-feedback"):
        return [list_qa_feedback_pairs(record) for _, record in read_records(source_path)]
    groups = []
    for row in read_rows(read_records(source_path), Columns()):
        contents = [row.prompt, *(row.completions[index] for index in row.list_comparisons("all")[0])]
        groups.append([tuple(map(convert_to_text, contents))])
    if source_path.name.startswith("shp"):  # Keep the longest 10%, since few rows come near 2,048 tokens.
        groups = sorted(groups, key=lambda group: len("".join(group[0])))[-len(groups) // 10 :]
    return groups


def write_pairs(source_path: Path, output_path: Path, pair_count: int, seed: int) -> None:
    """Write the pairs of a sample of prompts as plain text, so that neither side applies a chat template."""
    groups = read_prompt_groups(source_path)
    random.Random(seed).shuffle(groups)
    rows = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        for group in groups
        for prompt, chosen, rejected in group
        if chosen != rejected and all(map(str.strip, (prompt, chosen, rejected)))
    ]
    # If the file has too few pairs, they are repeated, with a number that keeps the prompts distinct.
    copies = (row | {"prompt": f"{copy_index}. {row['prompt']}"} for copy_index in count(1) for row in rows)
    output_path.write_text("".join(json.dumps(row) + "\n" for row in islice(chain(rows, copies), pair_count)))


def save_random_lfm2(directory: Path) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer, Lfm2Config

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_POLICY)
    config = Lfm2Config(
        vocab_size=len(tokenizer),
        hidden_size=768,
        intermediate_size=4608,
        num_hidden_layers=12,
        num_attention_heads=12,
        num_key_value_heads=4,
        layer_types=["conv", "conv", "full_attention"] * 4,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def build_baseline_command(
    runner: str, workload: Workload, data_path: Path, output_directory: str, precision: str
) -> list[str]:
    arguments = ["--job", workload.job, "--policy", workload.policy, "--path", data_path]
    arguments += ["--output", output_directory, "--lora", workload.lora_rank]
    arguments += ["--max-length", workload.max_length, "--batch-size", workload.batch_size]
    arguments += [f"--{flag}" for flag in runner.split("+")[1:]]
    if workload.is_all_linear:
        arguments.append("--all-linear")
    if workload.is_quantized:
        arguments.append("--nf4")
    if precision == "bf16-mixed":
        arguments.append("--bf16")
    return [sys.executable, str(Path(__file__).with_name("baseline.py")), *map(str, arguments)]


def build_rdpo_command(
    runner: str, workload: Workload, data_path: Path, output_directory: str, precision: str
) -> list[str]:
    model_options = ["--model.policy", workload.policy, "--model.cache_dir", output_directory]
    run_options = ["--data.path", data_path, "--data.max_length", workload.max_length]
    run_options += ["--trainer.default_root_dir", output_directory]
    run_options += ["--trainer.precision", precision, "--trainer.devices", 1]
    if workload.job == "generate":
        arguments = ["generate", *model_options, "--model.template", "plain", "--model.precision", precision]
        arguments += ["--prompts", data_path, "--new_tokens", 64]
        arguments += ["--output", f"{output_directory}/responses.jsonl"]
        if runner == "features":
            arguments += ["--data.path", data_path, "--data.max_pairs", 2]
        else:
            arguments += ["--strength", 0]
    elif workload.job == "predict":
        arguments = ["predict", *model_options, *run_options, "--output", f"{output_directory}/scores.jsonl"]
    else:
        if workload.job in ("sft", "reward"):
            model_options = ["--model", workload.job, *model_options]
        elif workload.job == "simpo":
            model_options += ["--model.objective", "simpo"]
        else:
            model_options += RDPO_RUNNERS[runner]
        arguments = ["test" if workload.job == "test" else "fit", *model_options, *run_options]
        arguments += ["--data.val_fraction", 0, "--data.batch_size", workload.batch_size]
        arguments += ["--trainer.enable_checkpointing", "false"]
        if workload.lora_rank:
            arguments += ["--model.lora.r", workload.lora_rank]
        if workload.is_all_linear:
            arguments += ["--model.lora.targets", "all-linear"]
        if workload.is_quantized:
            arguments += ["--model.quantization", "nf4"]
    return [sys.executable, "-m", "rdpo_lightning", *map(str, arguments)]


def measure_command(command: list[str], cache_directory: str) -> tuple[float, float]:
    """Return the wall time of `command` in seconds, and its peak resident memory in GB."""
    with tempfile.TemporaryFile("w+") as log_file:
        start_time = time.perf_counter()
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{cache_directory}/compiled"}
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=environment)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if exit_code := os.waitstatus_to_exitcode(wait_status):
            log_file.seek(0)
            raise RuntimeError(f"{command} failed with exit code {exit_code}:\n{log_file.read()[-2000:]}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def time_runner(runner: str, workload: Workload, data_path: Path, precision: str) -> tuple[float, float]:
    build_command = build_rdpo_command if runner in RDPO_RUNNERS else build_baseline_command
    with tempfile.TemporaryDirectory() as output_directory:
        command = build_command(runner, workload, data_path, output_directory, precision)
        return measure_command(command, output_directory)


def measure_peak_flop_rate(precision: str) -> float:
    """Return the highest FLOP/s over ten large matrix multiplications."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    left, right = torch.randn(2, size, size, device=device, dtype=PRECISION_DTYPES[precision])
    durations = []
    for _ in range(10):
        start_time = time.perf_counter()
        (left @ right.T)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def count_model_flops(workload: Workload, data_path: Path, cache_directory: str) -> float:
    """Return the FLOPs that DPO needs in the projections and the LM head, counting shared tokens once."""
    from transformers import AutoModelForCausalLM

    from rdpo_lightning import PreferenceDataModule, PreferenceModule

    module = PreferenceModule(workload.policy, cache_dir=cache_directory)
    datamodule = PreferenceDataModule(data_path, max_length=workload.max_length)
    datamodule.connect(module.build_data_context())
    split = datamodule.load_dataset("train").split
    batch = split.collate(range(len(split)))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(module.loader.config)
    head_parameter_count = model.get_output_embeddings().weight.numel()
    body_parameter_count = sum(map(torch.numel, model.base_model.parameters())) - head_parameter_count
    forward_flops = 2 * (
        body_parameter_count * len(batch.input_ids) + head_parameter_count * len(batch.target_ids)
    )
    # The reference's forward pass, the policy's, the input gradients, and without LoRA the weight gradients.
    return (3 if workload.lora_rank else 4) * forward_flops


def compare_runners(
    name: str, workload: Workload, data_path: Path, runners: list[str], precision: str
) -> None:
    """Time each entry of `runners`, which may repeat, and print the ratios of the median wall times."""
    durations: dict[str, list[float]] = {runner: [] for runner in runners}
    for runner in runners:
        seconds, peak_gigabytes = time_runner(runner, workload, data_path, precision)
        durations[runner].append(seconds)
        print(f"{name:<14} {runner:<40} {seconds:7.1f} s {peak_gigabytes:5.2f} GB", flush=True)
    medians = {runner: statistics.median(values) for runner, values in durations.items()}
    if baseline_medians := [median for runner, median in medians.items() if runner not in RDPO_RUNNERS]:
        for runner in medians.keys() & RDPO_RUNNERS.keys():
            speedup = min(baseline_medians) / medians[runner]
            print(f"{name:<14} {runner} is {speedup:.2f}x as fast as the fastest baseline", flush=True)
    if workload.job == "dpo" and "dpo" in medians:
        # Use a separate process: a child's peak resident memory starts from its parent's.
        with (
            tempfile.TemporaryDirectory() as cache_directory,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            model_flops = pool.submit(count_model_flops, workload, data_path, cache_directory).result()
            peak_flop_rate = pool.submit(measure_peak_flop_rate, precision).result()
        utilization = model_flops / medians["dpo"] / peak_flop_rate
        print(f"{name:<14} dpo reaches {utilization:.0%} of {peak_flop_rate / 1e9:,.0f} GFLOP/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path, help="contains the data files listed in WORKLOADS")
    parser.add_argument("--pairs", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0, help="seed for sampling the pairs")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=["lora", "full"], dest="workloads")
    parser.add_argument("--runners", nargs="+", default=["dpo", "baseline"])
    parser.add_argument("--precision", default=select_precision("auto"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        data_path = Path(temporary_directory) / "pairs.jsonl"
        for name in args.workloads:
            workload = WORKLOADS[name]
            if workload.policy == RANDOM_LFM2:
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # This process must stay small.
                    saved = pool.submit(save_random_lfm2, Path(temporary_directory) / RANDOM_LFM2)
                workload = replace(workload, policy=saved.result())
            else:
                snapshot_download(workload.policy, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            write_pairs(args.data_directory / workload.data_file, data_path, args.pairs, args.seed)
            compare_runners(name, workload, data_path, args.runners * args.repeats, args.precision)


if __name__ == "__main__":
    main()

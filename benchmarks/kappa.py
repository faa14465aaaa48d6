"""Measure the rank correlation of the fast κ̂, in fp32 and in bf16, with the exact fp32 definition.

Trains in fp32 for a few steps, then measures pairs that the model has not been trained on. All estimators
use the same checkpoints. The one-sided estimator is what κ̂ would be if the training pass were one probe.
"""

import argparse
import json
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from scipy.stats import spearmanr
from torch.utils._python_dispatch import TorchDispatchMode

from rdpo_lightning import Lora, PreferenceDataModule, PreferenceModule
from rdpo_lightning.distributed.device import select_precision
from rdpo_lightning.objectives import dpo_loss
from rdpo_lightning.uncertainty.probe_passes import ProbePasses
from rdpo_lightning.uncertainty.sketch import sketch_margin_gradients
from rdpo_lightning.uncertainty.variance_estimators import ExactEstimator, FastEstimator

BUFFER_SIZE = 10
MEASURED_STEP = 15
BATCH_SIZE = 4
PROBE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
MATMUL_OPS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class EmulatedBf16Matmul(TorchDispatchMode):
    """Emulates bf16 matrix multiplication with fp32 accumulation, for CPUs without bf16 instructions."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in MATMUL_OPS and args[0].dtype == torch.bfloat16:
            return func(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def compute_squared_gradient_norms(context, pair_indices):
    """Return the squared norm of each pair's DPO gradient at the current parameters, by index."""
    passes, squared_norms = ProbePasses(context), {}
    for index in pair_indices:
        context.language_model.policy.zero_grad()
        dpo_loss(passes.compute_margins([index], passes.collate([index]))).sum().backward()
        gradients = [parameter.grad for parameter in passes.parameters]
        squared_norms[index] = passes.compute_squared_norm(gradients).item()
    return squared_norms


class EstimatorComparison(Callback):
    """At `MEASURED_STEP`, runs each estimator that is missing from `results` on `pair_count` unseen pairs.

    Attributes:
        results: Each estimator's value for each pair. It is loaded from and saved to `results_path`, if set.
    """

    def __init__(self, pair_count, results_path):
        self.pair_count = pair_count
        self.results_path = results_path
        self.results = json.loads(results_path.read_text()) if results_path and results_path.exists() else {}
        self.exact_estimator = ExactEstimator(BUFFER_SIZE, [])
        self.fast_estimator = FastEstimator(BUFFER_SIZE, [])
        self.seen_indices = set()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch.index_in_step:
            return
        passes, step = ProbePasses(module.training_context), trainer.global_step
        if "exact" not in self.results:
            self.exact_estimator.record_parameters(passes, step)
        self.fast_estimator.record_parameters(passes, step)
        step_indices = batch.global_batch.indices.tolist()
        self.seen_indices.update(step_indices)
        if step == MEASURED_STEP:
            self.compare_estimators(module.training_context, step_indices)

    def compare_estimators(self, context, step_indices):
        unseen_indices = [index for index in range(context.pair_count) if index not in self.seen_indices]
        pair_indices = unseen_indices[: self.pair_count]
        measurements = {
            "exact": partial(self.measure_exact, context, pair_indices),
            "gradient norm": partial(compute_squared_gradient_norms, context, pair_indices),
            "completion length": context.labels.completion_lengths.sum(1).tolist,
        }
        for name, dtype in PROBE_DTYPES.items():
            arguments = (context, pair_indices, step_indices, dtype)
            measurements[f"fast, {name}"] = partial(self.measure_fast, *arguments, is_one_sided=False)
            measurements[f"fast, one-sided, {name}"] = partial(
                self.measure_fast, *arguments, is_one_sided=True
            )
        for name, measure in measurements.items():
            if name in self.results:
                continue
            values = measure()
            self.results[name] = [values[index] for index in pair_indices]
            if self.results_path:
                self.results_path.write_text(json.dumps(self.results))

    def measure_exact(self, context, pair_indices):
        measurement = self.exact_estimator.measure(ProbePasses(context), pair_indices, MEASURED_STEP)
        self.exact_estimator.history.clear()
        return dict(zip(pair_indices, measurement.variances.tolist(), strict=True))

    def measure_fast(self, context, pair_indices, step_indices, dtype, is_one_sided):
        passes = ProbePasses(replace(context, device_context=replace(context.device_context, dtype=dtype)))
        is_emulated = dtype == torch.bfloat16 and select_precision("auto") != "bf16-mixed"
        self.fast_estimator.probe_distance = 0.0
        with EmulatedBf16Matmul() if is_emulated else nullcontext():
            # Calibrate `probe_distance` on a training batch, as the previous step would have.
            self.fast_estimator.measure(passes, step_indices, MEASURED_STEP)
            if is_one_sided:
                variances = self.measure_one_sided(passes, pair_indices)
            else:
                variances = self.fast_estimator.measure(passes, pair_indices, MEASURED_STEP).variances
        return dict(zip(pair_indices, variances.tolist(), strict=True))

    def measure_one_sided(self, passes, pair_indices):
        """Interpolate between the current, undithered parameters and a point `span` steps earlier."""
        trend = self.fast_estimator.history[1]
        center, deviation = (BUFFER_SIZE - 1) / 2, ((BUFFER_SIZE**2 - 1) / 12) ** 0.5
        span = self.fast_estimator.probe_distance / passes.compute_squared_norm(trend).sqrt()
        span = span.clamp(min=center + deviation)
        with passes.restore_afterwards():
            margins, sketch = sketch_margin_gradients(passes, pair_indices)
            passes.load_point_on_line(passes.copy_values(), trend, -span)
            passes.dither()
            earlier_margins, earlier_sketch = sketch_margin_gradients(passes, pair_indices)
        later_gradient, earlier_gradient = (
            torch.sigmoid(-margins.lerp(earlier_margins, age / span))[:, None]
            * sketch.lerp(earlier_sketch, age / span)
            for age in (center - deviation, center + deviation)
        )
        return (later_gradient - earlier_gradient).square().sum(1) / 4


def print_results(results):
    exact_variances = torch.tensor(results["exact"])
    print(f"{len(exact_variances)} pairs; mean exact variance {exact_variances.mean():.3g}")
    for name, values in results.items():
        if name == "exact":
            continue
        line = f"{name:<24} Spearman {spearmanr(exact_variances, values).statistic:.3f}"
        if name.startswith("fast"):
            line += f"  median ratio to exact {(torch.tensor(values) / exact_variances).median():.2f}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="HH .jsonl or .jsonl.gz")
    parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--full", action="store_true", help="full fine-tuning at learning rate 1e-6, instead of LoRA at 1e-4"
    )
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--max-length", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="JSON file of per-pair values; a run resumes from it")
    args = parser.parse_args()

    seed_everything(args.seed)
    comparison = EstimatorComparison(args.pairs, args.results)
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = Trainer(
            devices=1,
            max_steps=MEASURED_STEP + 1,
            callbacks=[comparison],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            default_root_dir=output_directory,
        )
        datamodule = PreferenceDataModule(
            args.path,
            val_fraction=0,
            batch_size=BATCH_SIZE,
            max_length=args.max_length,
            max_pairs=BATCH_SIZE * (MEASURED_STEP + 1) + args.pairs,
        )
        trainer.fit(PreferenceModule(args.policy, "dpo", lora=None if args.full else Lora()), datamodule)
    print_results(comparison.results)


if __name__ == "__main__":
    main()

"""Relate the rounding ratio that chooses an export's dtype to the change in log-probability margins.

A bf16 model is tuned for a few steps, fully and with LoRA. Each update is then scaled to several sizes, and
held-out pairs are scored in fp32 arithmetic, with the parameters unrounded and rounded to bf16.
"""

import argparse
import json
import tempfile

import torch
from lightning.pytorch import Trainer, seed_everything
from transformers import AutoModelForCausalLM

from rdpo_lightning import Lora, PreferenceDataModule, PreferenceModule
from rdpo_lightning.checkpoint.export_dtype import compute_rounding_ratio
from rdpo_lightning.configs import locate
from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models.adapters import merge_adapter
from rdpo_lightning.models.builder import ModelSpec, build_scorer
from rdpo_lightning.models.precision import PrecisionPolicy

# The adapter, the learning rate (None for the default) and the scales of the update.
RUNS = {
    "lora": (Lora(), None, (0.1, 0.3, 1, 3, 10, 30)),
    "full": (None, None, (0.1, 0.3, 1, 3, 10, 30)),
    "full_fast": (None, 3e-4, (0.3, 1, 2, 4)),
}


def fit_policy(policy, lora, learning_rate, step_count, root_directory):
    seed_everything(0, verbose=False)
    module = PreferenceModule(policy, lora=lora, learning_rate=learning_rate, objective="dpo")
    data = PreferenceDataModule(
        locate("configs/quickstart.jsonl"), batch_size=4, max_pairs=4 * step_count, val_fraction=0.25
    )
    trainer = Trainer(
        accelerator="cpu",
        max_steps=step_count,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=root_directory,
    )
    trainer.fit(module, data)
    return module


@torch.no_grad()
def measure_rounding(module, scales, pair_count):
    """Yield each scale's rounding ratio, and the RMS of the learned margins and of their rounding error."""
    split = module.data.splits["val"]
    batch = pack_completions([split.get_example(index) for index in range(pair_count)])
    trained = dict(merge_adapter(module.policy.model).named_parameters())
    initial = dict(AutoModelForCausalLM.from_pretrained(module.loader.name).named_parameters())
    scorer = build_scorer(ModelSpec(module.loader, is_frozen=True), PrecisionPolicy(), 512)

    def compute_margins(parameters):
        for name, parameter in scorer.model.named_parameters():
            parameter.data = parameters[name].float()
        return -scorer(batch).values.diff()

    initial_margins = compute_margins(initial)
    for scale in scales:
        scaled = {name: initial[name].float().lerp(values, scale) for name, values in trained.items()}
        margins = compute_margins(scaled)
        rounded_margins = compute_margins({name: values.bfloat16() for name, values in scaled.items()})
        learned_rms = (margins - initial_margins).square().mean().sqrt().item()
        error_rms = (rounded_margins - margins).square().mean().sqrt().item()
        yield {
            "scale": scale,
            "rounding_ratio": compute_rounding_ratio(
                ((scaled[name], initial[name]) for name in initial), torch.bfloat16
            ),
            "learned_margin_rms": learned_rms,
            "margin_error_rms": error_rms,
            "relative_margin_error": error_rms / learned_rms,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    for method in args.runs:
        lora, learning_rate, scales = RUNS[method]
        with tempfile.TemporaryDirectory() as directory:
            module = fit_policy(args.policy, lora, learning_rate, args.steps, directory)
        for result in measure_rounding(module, scales, args.pairs):
            print(
                json.dumps({"method": method} | {name: round(value, 4) for name, value in result.items()}),
                flush=True,
            )


if __name__ == "__main__":
    main()

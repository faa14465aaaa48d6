"""Compare `--model.low_memory` with fp32 parameters, and with bf16 parameters that are rounded to nearest.

All runs repeat the same few pairs, so that the loss moves in a few steps at 1e-6.
"""

import argparse
import json
import tempfile

import torch
from lightning.pytorch import Callback, Trainer, seed_everything

from rdpo_lightning import PreferenceDataModule, PreferenceModule
from rdpo_lightning.configs import locate
from rdpo_lightning.distributed.device import select_precision
from rdpo_lightning.modules.optimizer_state import count_state_bytes

RUNS = {
    "fp32": ("32-true", {}),
    "bf16_mixed": ("bf16-mixed", {}),
    "low_memory": ("bf16-mixed", {"low_memory": True}),
    "round_to_nearest": (
        "bf16-mixed",
        {"low_memory": True, "optimizer_kwargs": {"bf16_stochastic_round": False}},
    ),
}


class LossRecorder(Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step > len(self.losses):
            self.losses.append(round(trainer.callback_metrics["train/loss"].item(), 4))

    def on_before_zero_grad(self, trainer, module, optimizer):
        parameters = list(module.parameters())
        # A gradient has its parameter's dtype.
        byte_count = 2 * sum(parameter.nbytes for parameter in parameters) + count_state_bytes(optimizer)
        self.bytes_per_parameter = round(byte_count / sum(parameter.numel() for parameter in parameters), 2)


def multiply_in_fp32(left, right):
    """Compute what a bf16 kernel does, with fp32 sums. torch's is very slow on a CPU without bf16."""
    result = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    return torch.mm(left.float(), right.float(), out=result).to(left.dtype)


def measure_run(arguments, precision, options):
    seed_everything(0, verbose=False)
    module = PreferenceModule(
        arguments.policy, objective="dpo", learning_rate=1e-6, warmup_fraction=0, **options
    )
    data = PreferenceDataModule(
        locate("configs/quickstart.jsonl"),
        batch_size=arguments.pairs,
        max_pairs=arguments.pairs,
        val_fraction=0,
        template="plain",
    )
    recorder = LossRecorder()
    with tempfile.TemporaryDirectory() as directory:
        Trainer(
            devices=1,
            precision=precision,
            max_epochs=arguments.steps,
            callbacks=[recorder],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=directory,
        ).fit(module, data)
    return {"bytes_per_parameter": recorder.bytes_per_parameter, "losses": recorder.losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    library = torch.library.Library("aten", "IMPL")
    if select_precision("auto") != "bf16-mixed":
        library.impl("mm", multiply_in_fp32, "CPU")
    for name in arguments.runs:
        print(json.dumps({"run": name} | measure_run(arguments, *RUNS[name])), flush=True)


if __name__ == "__main__":
    main()

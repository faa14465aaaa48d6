"""Count the FLOPs of a step with the fast κ̂, relative to a DPO step with its reference pass.

The models are fake tensors, so nothing is computed. Attention is not counted.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from gpu import MODELS, build_config
from kernel_traffic import TOKEN_COUNTS, build_batch, build_fake_scorer
from torch.utils.flop_counter import FlopCounterMode

from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.uncertainty.sketch import sketch_margin_gradients

DEVICE_CONTEXT = DeviceContext(torch.device("cpu"), torch.bfloat16)


def count_flops(name, layer_count):
    """Return the FLOPs of the reference pass, the training pass and one probe."""
    policy, batch = build_fake_scorer(name, layer_count), build_batch(TOKEN_COUNTS[name])

    def compute_margins(*_):
        with DEVICE_CONTEXT.autocast():
            return policy(batch).values.diff()[:, 0]

    passes = SimpleNamespace(
        context=SimpleNamespace(language_model=SimpleNamespace(policy=policy), device_context=DEVICE_CONTEXT),
        parameters=[parameter for parameter in policy.parameters() if parameter.requires_grad],
        collate=lambda _: batch,
        compute_margins=compute_margins,
    )
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()  # Its hooks reject the `autograd.grad` of a frozen head.
        with torch.no_grad(), getattr(policy.model, "disable_adapter", nullcontext)():
            compute_margins()
        totals = [0, counter.get_total_flops()]
        compute_margins().sum().backward()
        totals.append(counter.get_total_flops())
        sketch_margin_gradients(passes, list(range(len(batch.example_completions))))
        totals.append(counter.get_total_flops())
    return np.diff(totals)


def main():
    for name in TOKEN_COUNTS:
        # Every block after the first costs the same.
        one_block, two_blocks = count_flops(name, 1), count_flops(name, 2)
        flops = one_block + (two_blocks - one_block) * (build_config(name).num_hidden_layers - 1)
        reference, training, probe = flops / 1e12
        print(
            f"{name}, {'LoRA' if MODELS[name].workload.lora_rank else 'full'}: "
            f"reference {reference:.1f}, training {training:.1f}, probe {probe:.1f} TFLOP; "
            f"{1 + 2 * probe / (reference + training):.2f} times DPO with two probes, "
            f"{1 + probe / (reference + training):.2f} with one"
        )


if __name__ == "__main__":
    main()

"""Multimodal and unpackable models on two CPU ranks. `strategies/test_distributed_families.py` runs it."""

import torch
from lightning.pytorch import seed_everything

from rdpo_lightning import Lora, PreferenceDataModule, PreferenceModule
from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models import padded_passes

from .distributed_runs import make_strategy_options
from .scoring import make_random_pairs
from .training import make_trainer

# The family, the strategy and whether an adapter is trained.
CASES = [
    ("Gemma-3", "ddp", True),
    ("Gemma-4", "ddp", False),
    ("Gemma-4", "fsdp2", False),
    ("Qwen3.5", "fsdp", True),
    ("Qwen3.5", "fsdp2", False),
]


def fit_and_score(directory, name, has_adapter, **trainer_options):
    """Return log-probabilities after two steps of RDPO."""
    seed_everything(0, verbose=False)
    lora = Lora() if has_adapter else None
    run_directory = directory / f"run-{trainer_options.get('devices', 1)}"
    module = PreferenceModule(
        directory / name, "rdpo", lora, learning_rate=1e-3, cache_dir=run_directory / "cache"
    )
    data = PreferenceDataModule(directory / "pairs.jsonl", val_fraction=0, batch_size=3)
    make_trainer(run_directory, max_steps=2, **trainer_options).fit(module, data)
    with torch.no_grad():
        return module(pack_completions(make_random_pairs())).values


def run_all_cases(root_directory):
    padded_passes.CPU_MAX_PADDING = 2  # The ranks then need different numbers of passes.
    results = {
        (name, strategy): fit_and_score(root_directory, name, has_adapter, **make_strategy_options(strategy))
        for name, strategy, has_adapter in CASES
    }
    if torch.distributed.get_rank() == 0:
        torch.save(results, root_directory / "results.pt")

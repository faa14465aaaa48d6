"""The TRL guide's tables agree with the installed TRL."""

import inspect
import re

import pytest
from support.pages import REPOSITORY
lazy import trl

GUIDE = (REPOSITORY / "docs/guides/trl.md").read_text(encoding="utf-8")


def test_every_dpo_config_option_and_loss_is_listed():
    documented_names = set(re.findall(r"`(\w+)`", GUIDE))
    assert set(inspect.get_annotations(trl.DPOConfig)) <= documented_names
    loss_help = trl.DPOConfig.__dataclass_fields__["loss_type"].metadata["help"]
    loss_names = set(re.findall(r"`'(\w+)'`", loss_help))
    assert "sigmoid" in loss_names and loss_names <= documented_names


@pytest.mark.parametrize(
    ("option", "expected", "guide_text"),
    [
        ("loss_type", ["sigmoid"], "| Method | DPO |"),
        ("num_train_epochs", 3, "| Epochs | 3 |"),
        ("per_device_train_batch_size", 8, "| 8 on each device |"),
        ("learning_rate", 1e-6, "| Learning rate of an adapter | 1e-6 |"),
        ("lr_scheduler_type", "linear", "| Schedule | Linear decay |"),
        ("warmup_steps", 0, "| Warm-up | None |"),
        ("seed", 42, "| Seed | 42 |"),
        ("eval_strategy", "no", "| Validation | None |"),
        ("bf16", True, "| Precision | bf16 mixed precision |"),
        ("activation_checkpointing", True, "| Activation checkpointing | On |"),
        ("logging_steps", 10, "| Logging | Every 10 steps"),
        ("save_steps", 500, "| Checkpoints | Every 500 steps |"),
        ("beta", 0.1, "β = 0.1"),
        ("max_length", 1024, "a limit of 1,024 tokens"),
    ],
)
def test_documented_default_matches_trl(option, expected, guide_text):
    assert getattr(trl.DPOConfig(use_cpu=True), option) == expected
    assert guide_text in GUIDE

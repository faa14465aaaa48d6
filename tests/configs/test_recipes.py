"""Each shipped recipe trains a tiny model, with local rows instead of its hub data set."""

import math

import datasets
import peft
import pytest
import torch
import transformers
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from support.command_line import parse_export_directory, run_on_cpu
from support.models import load_export, make_model
from support.rows import make_rows, write_rows
from support.training import StepRecorder
lazy import trl

from rdpo_lightning import Lora
from rdpo_lightning.configs import locate

# The objective and the schedule that each run must record.
RECIPES = {
    "zephyr_full": ("dpo", "cosine"),
    "zephyr_qlora": ("dpo", "cosine"),
    "smollm2": ("dpo", "cosine"),
    "smollm3": ("apo_zero", "cosine_with_min_lr"),
    "tulu3": ("dpo", "linear"),
    "olmo3": ("dpo", "linear"),
}


def read_recipe(name):
    return yaml.safe_load(locate(f"configs/recipes/{name}.yaml").read_text())


def make_conversations(count):
    """Return rows as these data sets have them: each side is a whole conversation."""
    return datasets.Dataset.from_list(
        [
            {
                side: [
                    {"role": "user", "content": row["prompt"]},
                    {"role": "assistant", "content": row[side]},
                ]
                for side in ("chosen", "rejected")
            }
            for row in make_rows(count)
        ]
    )


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_trains_and_exports(name, policy, monkeypatch, capsys):
    recipe = read_recipe(name)
    split_names = [source["split"] for source in recipe["data"].get("mixture", [])]
    split_names = split_names or ["train_prefs" if "ultrafeedback" in recipe["data"]["path"] else "train"]
    splits = datasets.DatasetDict(dict.fromkeys(split_names, make_conversations(40)))
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: splits)
    if name == "zephyr_qlora":  # Its policy is an SFT adapter.
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(policy), config)
        model.save_pretrained(policy := "sft_adapter")

    run_on_cpu(
        f"fit --config configs/recipes/{name}.yaml --model.policy {policy} --data.batch_size 4 "
        "--trainer.max_steps 3"
    )
    export_directory = parse_export_directory(capsys.readouterr().out)
    checkpoint_path = max(export_directory.parent.glob("checkpoints/*.ckpt"))
    training = torch.load(checkpoint_path)["rdpo"]["training"]
    assert (training["objective"]["name"], training["lr_scheduler"]) == RECIPES[name]
    assert training["uncertainty"] is None
    assert training["objective"]["options"]["length_normalized"] == (name in ("tulu3", "olmo3"))
    trained, initial = (
        model.model.layers[0].mlp.up_proj.weight for model in (load_export(export_directory), make_model())
    )
    assert trained.isfinite().all() and not torch.equal(trained, initial)


def test_zephyr_lora_losses_match_trl(fit_module, policy, tmp_path):
    recipe, rows = read_recipe("zephyr_qlora"), make_rows(160)
    options, batch_size = recipe["model"], recipe["data"]["batch_size"]
    del options["quantization"]
    lora = Lora(**options["lora"] | {"dropout": 0.0})
    recorder, initial_state = StepRecorder(), {}

    def copy_initial_state(trainer, module):
        initial_state.update(
            {name: value.clone() for name, value in module.policy.model.state_dict().items()}
        )

    module = fit_module(
        options | {"policy": policy, "lora": lora},
        {"path": write_rows(tmp_path / "rows.jsonl", rows), "batch_size": batch_size},
        {"callbacks": [recorder, LambdaCallback(on_train_start=copy_initial_state)]},
    )
    losses = [metrics["train/loss"] for metrics in recorder.metrics]

    order = [index for step in module.data.sampler.list_global_batches(0) for index in step]
    config = trl.DPOConfig(
        "trl",
        beta=0.01,
        learning_rate=5e-6,
        lr_scheduler_type="cosine",
        warmup_steps=0.1,
        per_device_train_batch_size=16,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(policy),
        args=config,
        train_dataset=datasets.Dataset.from_list([rows[index] for index in order]),
        peft_config=peft.LoraConfig(
            r=128, lora_alpha=128, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.model.load_state_dict(initial_state)
    trainer.train()
    expected = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    # At this β and rate the loss stays close to ln 2, so the tolerance must be far below 1e-3.
    assert len(expected) == 10 and math.log(2) - expected[-1] > 1e-4
    assert losses == pytest.approx(expected, abs=1e-6)

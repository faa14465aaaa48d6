"""Stages that use an earlier stage's export, and sampling from a tuned policy."""

import json
import math
from statistics import fmean

import pytest
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from support.models import VOCAB_SIZE, load_export, make_tokenizer
from support.pipeline_stages import evaluate_stage, fit_stage
from support.rows import make_rows, write_rows
from support.scoring import compute_unpacked_logps
from support.training import StepRecorder, make_trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from rdpo_lightning import (
    Judging,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
    SampleLogger,
    SFTModule,
)


def save_bert_classifier(directory):
    """Save a tiny encoder with the labels "bad" and "good", and return `directory`."""
    config = transformers.BertConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=24,
        num_hidden_layers=1,
        intermediate_size=32,
        id2label={0: "bad", 1: "good"},
        initializer_range=0.5,
    )
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    make_tokenizer(chat_template=None).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("lora", [None, Lora()], ids=["same_adapter", "new_adapter"])
def test_sft_adapter_is_initial_policy_and_reference_of_dpo(policy, data_path, lora):
    sft_module = fit_stage(SFTModule(policy, Lora(), 1e-2), data_path)
    recorder = StepRecorder()
    module = fit_stage(PreferenceModule(sft_module.export_dir, "dpo", lora), data_path, recorder)
    assert recorder.metrics[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    split = module.data.splits["val"]
    examples = map(split.get_example, range(len(split)))
    expected = compute_unpacked_logps(load_export(sft_module.export_dir), examples)
    torch.testing.assert_close(module.reference_scores["val"].logps, expected, atol=1e-4, rtol=1e-5)
    assert module.report.rows == sft_module.report.rows


@pytest.mark.parametrize("reward_model_type", ["reward_module", "bert"])
def test_sample_metrics_match_transformers_rewards(policy, tmp_path, reward_model_type):
    rows = make_rows(40)
    data_path = write_rows(tmp_path / "rows.jsonl", rows)
    is_bert = reward_model_type == "bert"
    if is_bert:
        reward_directory = save_bert_classifier("bert")
    else:
        reward_directory = fit_stage(RewardModule(policy, learning_rate=3e-3), data_path).export_dir
    judging = Judging(prompts=8, samples=3, new_tokens=6, label="good" if is_bert else None)
    dpo_export = fit_stage(PreferenceModule(policy, "dpo", learning_rate=1e-2), data_path).export_dir
    module = PreferenceModule(dpo_export, reward_model=reward_directory, judging=judging)
    logged = evaluate_stage(module, data_path)

    reward_model = transformers.AutoModelForSequenceClassification.from_pretrained(reward_directory)
    tokenizer = make_tokenizer()

    def compute_reward(row_index, completion):
        inputs = tokenizer(
            rows[row_index]["prompt"] + completion, split_special_tokens=True, return_tensors="pt"
        )
        logits = reward_model(inputs["input_ids"]).logits[0]
        return (logits.softmax(0)[1] if is_bert else logits[0]).item()

    samples = module.evaluation.samples
    policy_rewards, reference_rewards = (
        torch.tensor([compute_reward(sample["row"], sample[key]) for sample in samples])
        for key in ("response", "reference_response")
    )
    assert len(samples) == 24
    assert {sample["row"] for sample in samples} < set(module.report.rows)
    torch.testing.assert_close(
        module.evaluation.figures["samples/reward"], policy_rewards, atol=1e-4, rtol=1e-4
    )
    expected_win_rate = (policy_rewards > reference_rewards).float().mean()
    assert logged["test/samples/win_rate"] == pytest.approx(expected_win_rate)
    assert 0 < logged["test/samples/kl/low"] < logged["test/samples/kl"] < logged["test/samples/kl/high"]
    assert 1 <= logged["test/samples/length"] <= 6
    expected_margin = fmean(
        compute_reward(index, rows[index]["chosen"]) - compute_reward(index, rows[index]["rejected"])
        for index in module.report.rows
    )
    assert logged["test/reward_model/margins"] == pytest.approx(expected_margin, abs=1e-4)
    assert "samples/win_rate" in module.report.table
    assert "rewards/accuracies" in module.report.table


def test_untuned_policy_has_zero_kl(policy, data_path):
    judging = Judging(new_tokens=4, label="bad")
    module = PreferenceModule(policy, reward_model=save_bert_classifier("bert"), judging=judging)
    evaluate_stage(module, data_path)
    assert not module.evaluation.figures["samples/kl"].any()
    assert any(sample["response"] != sample["reference_response"] for sample in module.evaluation.samples)


def test_export_is_evaluated_with_training_template(policy, data_path):
    module = fit_stage(PreferenceModule(policy, "dpo"), data_path, template="inst")
    reloaded = PreferenceModule(module.export_dir)
    evaluate_stage(reloaded, data_path)
    torch.testing.assert_close(reloaded.report.figures, module.report.figures, atol=1e-4, rtol=1e-5)
    assert reloaded.reference.is_packed
    assert json.loads((module.export_dir / "rdpo.json").read_text())["template"] == "inst"


def test_sample_logger_escapes_markdown(policy, tmp_path):
    rows = [row | {"prompt": f"{row['prompt']}\n\n```\r# ![x](y) <b>z</b>"} for row in make_rows(8)]
    data = PreferenceDataModule(write_rows(tmp_path / "rows.jsonl", rows), val_fraction=0.25, batch_size=3)
    callbacks, logger = [SampleLogger(prompts=1, new_tokens=4)], TensorBoardLogger("logs")
    make_trainer(".", callbacks=callbacks, logger=logger, max_epochs=2).fit(PreferenceModule(policy), data)
    events = EventAccumulator(logger.log_dir).Reload()
    (tag,) = set(events.Tags()["tensors"]) - {"custom_scalars__config__"}
    assert [event.step for event in events.Tensors(tag)] == [0, 2, 4]
    html = markdown_to_safe_html(events.Tensors(tag)[0].tensor_proto.string_val[0])
    assert "# ![x](y) &lt;b&gt;z" in html
    assert "<img" not in html
    assert "<h1" not in html

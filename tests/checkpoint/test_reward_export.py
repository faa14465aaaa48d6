"""Plain transformers computes from a reward model's export the rewards that training computed."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from support.models import make_model, make_tokenizer
from support.pipeline_stages import evaluate_stage, fit_stage
from support.rows import make_rows, write_rows
from support.tokenization import build_message

from rdpo_lightning import InputError, Lora, RewardModule, export_checkpoint
from rdpo_lightning.data.encoder import RowEncoder
from rdpo_lightning.data.formatting import Formatting
from rdpo_lightning.data.rows import Exchange
from rdpo_lightning.data.truncation import Limits
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.generation.reward_scorer import RewardScorer
from rdpo_lightning.models.loader import ModelLoader

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s'\"{]+>|<\w+\|>|<\w+_of_\w+>|\[/?INST\]")


def build_tokenizer(template_name, **options):
    template = (TEMPLATE_DIRECTORY / f"{template_name}.jinja").read_text()
    tokenizer = make_tokenizer(chat_template=template, **options)
    tokenizer.add_tokens(CONTROL_TOKEN.findall(template), special_tokens=True)
    return tokenizer


def convert_to_conversation(row, index):
    """Every other row's completions have several turns, which some templates rewrite as history."""
    turns = [build_message("assistant", "yes"), build_message("user", "Say please")] if index % 2 else []
    return {"prompt": [build_message("user", row["prompt"])]} | {
        column: [*turns, build_message("assistant", row[column].strip())] for column in ("chosen", "rejected")
    }


@pytest.mark.parametrize(
    ("template_name", "tokenizer_options", "data_template", "model_type", "lora"),
    [
        ("gemma3", {"add_bos_token": True, "padding_side": "left"}, "chat", "gpt2", Lora()),
        ("qwen3", {"eos_token": "<|im_end|>"}, "chat", "llama", None),
        ("llama3_2", {"add_bos_token": True, "eos_token": "<|eot_id|>"}, "chat", "llama", None),
        ("qwen2_5", {"add_bos_token": True}, "inst", "llama", None),
        ("gemma", {"add_bos_token": True}, "plain", "llama", None),
    ],
)
def test_transformers_computes_training_rewards(
    template_name, tokenizer_options, data_template, model_type, lora
):
    tokenizer = build_tokenizer(template_name, **tokenizer_options)
    tokenizer.save_pretrained("base")
    make_model(model_type, vocab_size=len(tokenizer)).save_pretrained("base")
    rows = make_rows(12)
    if data_template != "plain":
        rows = [convert_to_conversation(row, index) for index, row in enumerate(rows)]
    path = write_rows(Path("rows.jsonl"), rows)
    module = fit_stage(RewardModule("base", lora, 1e-2), path, template=data_template, val_fraction=0.5)
    expected, directory = module.report.figures["rewards/chosen"], str(module.export_dir)
    rows = [rows[index] for index in module.report.rows]
    assert expected.std() > 0.01

    def assert_matches_training(rewards):
        torch.testing.assert_close(torch.as_tensor(rewards), expected, atol=1e-4, rtol=1e-4)

    pipeline = transformers.pipeline("text-classification", directory, device="cpu")
    texts = [row["prompt"] + row["chosen"] for row in rows]
    if data_template != "plain":
        inputs = pipeline.tokenizer.apply_chat_template(texts, padding=True, return_tensors="pt")
        assert_matches_training(pipeline.model(**inputs).logits[:, 0])
        texts = pipeline.tokenizer.apply_chat_template(texts, tokenize=False)
    for batch_size in (1, len(texts)):
        assert_matches_training([result["score"] for result in pipeline(texts, batch_size=batch_size)])

    reloaded = RewardModule(directory)
    evaluate_stage(reloaded, path)
    assert_matches_training(reloaded.report.figures["rewards/chosen"])
    exchanges = [Exchange("row", row["prompt"], [row["chosen"]]) for row in rows]
    assert_matches_training(
        RewardScorer(directory, None, "").score(exchanges, DeviceContext(torch.device("cpu")))
    )


@pytest.mark.parametrize(
    "template_name",
    ["gemma", "gemma4", "qwen2_5", "deepseek_r1_distill", "gptoss", "glm4moe", "mistral", "phi3"],
)
def test_encoder_gives_tokens_of_apply_chat_template(template_name):
    tokenizer = build_tokenizer(template_name)
    formatting = Formatting("chat", date="2020-01-02", reward_pad_token_id=tokenizer.eos_token_id)
    encoder, export_template = (
        RowEncoder(tokenizer, Limits(10_000), formatting),
        formatting.get_export_template(tokenizer),
    )
    row = convert_to_conversation(make_rows(1)[0], 0)
    (encoded,) = encoder.encode([Exchange("row", row["prompt"], [row["chosen"], row["rejected"]])])
    for column, input_ids in zip(("chosen", "rejected"), encoded.completions, strict=True):
        expected = tokenizer.apply_chat_template(row["prompt"] + row[column], chat_template=export_template)[
            "input_ids"
        ]
        if expected[-1] != tokenizer.eos_token_id:
            expected.append(tokenizer.eos_token_id)
        assert [*encoded.prompt, *input_ids] == expected


def test_template_that_drops_system_message_from_finished_conversation_is_refused():
    tokenizer = build_tokenizer("mistral_7b_v0_3")
    encoder = RowEncoder(tokenizer, Limits(1000), Formatting("chat", reward_pad_token_id=1))
    prompt = [build_message("system", "never"), build_message("user", "cat")]
    with pytest.raises(InputError, match="would lose the system message in a finished conversation"):
        encoder.encode([Exchange("row", prompt, [[build_message("assistant", "dog")]])])


def test_checkpoint_of_earlier_format_keeps_its_rewards(policy, monkeypatch):
    """Formats 1 to 3 have no `reward_pad_token_id`, and are read before the turn's end token."""
    path = write_rows(Path("rows.jsonl"), [convert_to_conversation(row, 0) for row in make_rows(8)])
    with monkeypatch.context() as patch:
        patch.setattr(ModelLoader, "get_reward_pad_token_id", lambda *_: None)
        module = fit_stage(RewardModule(policy, learning_rate=1e-2), path)
    assert module.data.splits["train"].get_example(0)[0].input_ids.tolist().count(1) == 1
    module.trainer.save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt")
    del checkpoint["rdpo"]["metadata"]["formatting"]["reward_pad_token_id"]
    checkpoint["rdpo"]["format"] = 3
    torch.save(checkpoint, "last.ckpt")
    export_checkpoint("last.ckpt", "out")
    for tested, checkpoint_path in [(RewardModule(policy), "last.ckpt"), (RewardModule("out"), None)]:
        evaluate_stage(tested, path, checkpoint_path)
        torch.testing.assert_close(tested.report.figures, module.report.figures, atol=1e-4, rtol=1e-4)

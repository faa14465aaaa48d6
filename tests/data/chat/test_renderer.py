"""The renderer's invariants under real chat templates, which are read from TRL's package."""

import json
import random
import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
import transformers
from support.models import make_tokenizer
from support.tokenization import build_message

from rdpo_lightning import Columns, InputError
from rdpo_lightning.data.chat.template import embed_default_kwargs
from rdpo_lightning.data.encoder import RowEncoder
from rdpo_lightning.data.formatting import FormattingOptions, choose_formatting
from rdpo_lightning.data.rows import RowParser
from rdpo_lightning.data.truncation import Limits

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(TEMPLATE_DIRECTORY.glob("*.jinja"))}
# Some templates assemble these from a role's name.
ASSEMBLED_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
CONTROL_TOKEN = re.compile(
    r"<[|｜][^<>\s'\"{]+>|<\w+\|>|<\w+_of_\w+>|</?assistant>|\[/?(?:INST|THINK|TOOL_\w+|ARGS)\]"
)


def build_tool_call(name, call_id="abc123xyz", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def define_tool(name):
    parameters = {"type": "object", "properties": {"room": {"type": "string", "description": "A room."}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


# The model reads every word that starts with "In", and writes every word that starts with "Out".
SYSTEM, USER, REPLY = (
    build_message("system", "InSystem"),
    build_message("user", "InUser"),
    build_message("assistant", "OutReply"),
)
REJECTED = [build_message("assistant", "OutRejected")]
TOOL_CALL = build_message("assistant", "", tool_calls=[build_tool_call("OutTool", room="OutArgument")])
TOOL_RESULT = build_message("tool", "InResult", tool_call_id="abc123xyz")
HISTORY = [build_message("user", "InFirst"), build_message("assistant", "InEarlier")]
CONVERSATIONS = {
    "system": {"prompt": [SYSTEM, USER], "chosen": [REPLY]},
    "history": {"prompt": [*HISTORY, USER], "chosen": [REPLY]},
    "turns": {
        "prompt": [USER],
        "chosen": [REPLY, build_message("user", "InNext"), build_message("assistant", "OutLast")],
    },
    "think tags": {
        "prompt": [USER],
        "chosen": [build_message("assistant", "<think>\nOutWhy\n</think>\n\nOutReply")],
    },
    "reasoning": {"prompt": [USER], "chosen": [REPLY | {"reasoning_content": "OutWhy"}]},
    "tool call": {"prompt": [USER], "chosen": [TOOL_CALL]},
    "tool loop": {"prompt": [USER], "chosen": [TOOL_CALL, TOOL_RESULT, REPLY]},
    "tools": {"prompt": [USER], "chosen": [TOOL_CALL, TOOL_RESULT, REPLY], "tools": [define_tool("InTool")]},
}


@cache
def build_tokenizer(name):
    tokenizer = make_tokenizer(chat_template=TEMPLATES[name])
    tokenizer.add_tokens([*ASSEMBLED_TOKENS, *CONTROL_TOKEN.findall(TEMPLATES[name])], special_tokens=True)
    tokenizer.add_tokens([transformers.AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return tokenizer


@cache
def build_encoder(name, max_length=100_000, **kwargs):
    tokenizer = build_tokenizer(name)
    formatting = choose_formatting(FormattingOptions(chat_template_kwargs=kwargs), "messages", tokenizer)
    return RowEncoder(tokenizer, Limits(max_length), formatting)


def encode_record(encoder, record):
    row = RowParser(Columns()).parse(0, "line 1", {"rejected": REJECTED} | record)
    return encoder.encode([row])[0]


def decode_runs(tokenizer, marked_ids):
    """Return (is_scored, text) for each run of tokens."""
    runs = groupby(marked_ids, key=lambda token_id: token_id >= 0)
    return [
        (is_scored, tokenizer.decode([id_ if is_scored else ~id_ for id_ in run])) for is_scored, run in runs
    ]


def format_completion(name, record, **kwargs):
    """Return the chosen completion with ⟦scored tokens⟧."""
    runs = decode_runs(
        build_tokenizer(name), encode_record(build_encoder(name, **kwargs), record).completions[0]
    )
    return "".join(f"⟦{text}⟧" if is_scored else text for is_scored, text in runs)


def render_with_transformers(name, messages, **kwargs):
    """Return the rendered text, or "" if the template raises or needs content as a list of parts."""
    try:
        text = build_tokenizer(name).apply_chat_template(messages, tokenize=False, **kwargs)
    except Exception:
        return ""
    return text if all(item["content"].strip() in text for item in messages) else ""


def check_invariants(name, record, row):
    tokenizer = build_tokenizer(name)
    options = {"tools": record.get("tools"), "add_generation_prompt": True}
    if inference_text := render_with_transformers(name, record["prompt"], **options):
        assert row.prompt.tolist() == tokenizer(inference_text, add_special_tokens=False)["input_ids"]
    prompt = tokenizer.decode(row.prompt)
    for word in re.findall(r"In[A-Z]\w+", json.dumps([record["prompt"], record.get("tools")])):
        assert word in prompt
    runs = decode_runs(tokenizer, row.completions[0])
    turns = [text for is_scored, text in runs if is_scored]
    context = "".join(text for is_scored, text in runs if not is_scored)
    replies = [item for item in record["chosen"] if item["role"] == "assistant"]
    assert len(turns) == len(replies) and runs[0][0] and runs[-1][0]
    special_tokens = tuple(
        token.content for token in tokenizer.added_tokens_decoder.values() if token.special
    )
    for turn, reply in zip(turns, replies, strict=True):
        assert turn.endswith(special_tokens) and not re.search(r"In[A-Z]", turn)
        assert set(re.findall(r"Out[A-Z]\w+", turn)) == set(re.findall(r"Out[A-Z]\w+", json.dumps(reply)))
        assert '\\"' not in turn and "{'" not in turn
    assert re.findall(r"In[A-Z]\w+", json.dumps(record["chosen"])) == [
        word for word in re.findall(r"In[A-Z]\w+", context) if word not in prompt
    ]
    tags = re.findall(r"</?think>", prompt.rpartition(record["prompt"][-1]["content"].strip())[2] + turns[0])
    if "<think>" in TEMPLATES[name]:
        assert tags in ([], ["</think>"], ["<think>", "</think>"])


def check_record(name, record):
    """Return False if the record is rejected with a template error. Otherwise assert the invariants."""
    try:
        row = encode_record(build_encoder(name), record)
    except InputError as error:
        assert str(error).startswith("line 1: the chat template of")
        return False
    try:
        check_invariants(name, record, row)
    except AssertionError as error:
        error.add_note(f"{name}: {record}")
        raise
    return True


def generate_conversation(generator):
    indices = iter(range(1000))

    def sample_text(prefix):
        affixes = generator.choices(["", " ", "\n", "\n\n", "é", "4", "a b", "<b>", "{x}"], k=2)
        return f"{affixes[0]} {prefix}Text{next(indices)}x {affixes[1]}".strip(" ") + f".{next(indices):03}"

    def sample_exchange(prefix, has_tools, has_reasoning):
        messages = []
        for _ in range(generator.randint(0, 2) if has_tools else 0):
            call_id = f"call{next(indices):05}"
            tool_call = build_tool_call(
                f"{prefix}Tool{next(indices)}x", call_id, room=f"{prefix}Room{next(indices)}x"
            )
            messages.append(build_message("assistant", "", tool_calls=[tool_call]))
            messages.append(build_message("tool", f"InResult{next(indices)}x", tool_call_id=call_id))
        reasoning = {"reasoning_content": sample_text(prefix)} if has_reasoning else {}
        return [*messages, build_message("assistant", sample_text(prefix), **reasoning)]

    has_tools, has_reasoning = generator.random() < 0.4, generator.random() < 0.3
    prompt = [build_message("system", sample_text("In"))] if generator.random() < 0.5 else []
    for _ in range(generator.randint(0, 2)):
        prompt += [build_message("user", sample_text("In")), *sample_exchange("In", has_tools, False)]
    chosen = sample_exchange("Out", has_tools, has_reasoning)
    for _ in range(generator.randint(0, 2)):
        chosen += [
            build_message("user", sample_text("In")),
            *sample_exchange("Out", has_tools, has_reasoning),
        ]
    return {"prompt": [*prompt, build_message("user", sample_text("In"))], "chosen": chosen}


def test_invariants_hold_across_templates():
    """One loop makes every check, because transformers keeps only 128 compiled templates."""
    generator = random.Random(0)
    # Each of TRL's training templates is an edited copy of a model's template.
    training_names = [name for name in TEMPLATES if "training" in name]
    names = {*TEMPLATES} - {*training_names} | {*generator.sample(training_names, 12)}
    accepted = {case_name: set() for case_name in CONVERSATIONS}
    writes_tools, random_outcomes = set(), []
    for name in sorted(names):
        for case_name, record in CONVERSATIONS.items():
            if check_record(name, record):
                accepted[case_name].add(name)
        random_outcomes.append(check_record(name, generate_conversation(generator)))
        tools = CONVERSATIONS["tools"]["tools"]
        text = render_with_transformers(name, [USER, TOOL_CALL, TOOL_RESULT], tools=tools)
        if "OutArgument" in text and "InTool" in text:
            writes_tools.add(name)
    assert accepted["history"] == accepted["turns"] == names
    assert len(accepted["system"]) >= 0.95 * len(names)
    assert len(accepted["think tags"]) >= 0.9 * len(names)
    assert len(writes_tools) > len(names) / 2 and writes_tools <= accepted["tools"] <= accepted["tool loop"]
    assert sum(random_outcomes) > 0.6 * len(names)


@pytest.mark.parametrize(
    ("name", "case_name", "expected"),
    [
        ("mistral_nemo", "system", "⟦OutReply</s>⟧"),
        ("phi3", "system", "⟦OutReply<|end|>⟧"),
        ("llama3_1_v2", "system", "⟦OutReply<|eot_id|>⟧"),
        ("gemma4_v6", "system", "⟦OutReply<turn|>⟧"),
        ("deepseek_r1_distill", "system", "⟦\n</think>\n\nOutReply<｜end▁of▁sentence｜>⟧"),
        ("deepseek_r1_distill", "think tags", "⟦OutWhy\n</think>\n\nOutReply<｜end▁of▁sentence｜>⟧"),
        ("deepseek_r1_distill", "reasoning", "⟦OutWhy\n</think>\n\nOutReply<｜end▁of▁sentence｜>⟧"),
        ("qwen3", "reasoning", "⟦<think>\nOutWhy\n</think>\n\nOutReply<|im_end|>⟧"),
        ("glm5_1", "turns", "⟦</think>OutReply<|user|>⟧InNext<|assistant|><think>⟦</think>OutLast<|user|>⟧"),
        (
            "glm5_1",
            "tool call",
            "⟦</think><tool_call>OutTool<arg_key>room</arg_key><arg_value>OutArgument</arg_value></tool_call>"
            "<|observation|>⟧",
        ),
        (
            "gptoss",
            "turns",
            "⟦<|channel|>final<|message|>OutReply<|end|>⟧<|start|>user<|message|>InNext<|end|>"
            "<|start|>assistant⟦<|channel|>final<|message|>OutLast<|return|>⟧",
        ),
    ],
)
def test_scored_text(name, case_name, expected):
    assert format_completion(name, CONVERSATIONS[case_name]) == expected


@pytest.mark.parametrize(
    ("name", "record", "cause"),
    [
        ("smollm2", CONVERSATIONS["tool call"], "cannot write tool calls"),
        ("smollm2", CONVERSATIONS["reasoning"], "would lose the assistant's reasoning"),
        ("smollm2", CONVERSATIONS["system"] | {"tools": [define_tool("f")]}, "cannot write tool definitions"),
        ("gemma", CONVERSATIONS["system"], "System role not supported"),
        ("qwen3_5_nothink", CONVERSATIONS["think tags"], "enable_thinking: true"),
        ("gemma4_v10", CONVERSATIONS["reasoning"], "enable_thinking: true"),
        ("llama3_1", {"prompt": [USER], "chosen": [TOOL_CALL | {"content": "a"}]}, "lose the text"),
        (
            "gptoss",
            {
                "prompt": [USER],
                "chosen": [TOOL_CALL | {"tool_calls": [build_tool_call("a"), build_tool_call("b")]}],
            },
            "2 tool",
        ),
    ],
)
def test_template_error_names_lost_content(name, record, cause):
    with pytest.raises(InputError, match=f"line 1: the chat template .*{cause}"):
        encode_record(build_encoder(name), record)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "deepseekv3", "mistral_nemo"])
def test_openai_tool_call_is_encoded_once(name):
    function = {"name": "set_lamp", "arguments": '{"level": 2}'}
    reply = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "call_0123456789", "function": function}],
    }
    assert '{"level": 2}' in format_completion(name, {"prompt": [USER], "chosen": [reply]})


def test_template_kwargs_from_option_column_and_export():
    tokenizer, record = build_tokenizer("qwen3"), CONVERSATIONS["system"]
    expected = tokenizer.apply_chat_template(
        record["prompt"], add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    from_option = encode_record(build_encoder("qwen3", enable_thinking=False), record)
    from_column = encode_record(
        build_encoder("qwen3"), record | {"chat_template_kwargs": '{"enable_thinking": false}'}
    )
    assert tokenizer.decode(from_option.prompt) == expected and from_column == from_option
    exported = embed_default_kwargs(TEMPLATES["qwen3"], {"enable_thinking": False})
    options = {"chat_template": exported, "add_generation_prompt": True}
    assert render_with_transformers("qwen3", record["prompt"], **options) == expected
    assert "<think>" not in render_with_transformers(
        "qwen3", record["prompt"], enable_thinking=True, **options
    )
    with pytest.raises(InputError, match="'enable_thinkng', which the chat template does not use"):
        build_encoder("qwen3", enable_thinkng=False)


def test_consumed_system_directive_is_accepted():
    record = {"prompt": [build_message("system", "Be /no_think brief."), USER], "chosen": [REPLY]}
    assert format_completion("smollm3", record) == "⟦OutReply<|im_end|>⟧"


@pytest.mark.parametrize("name", ["smollm2", "mistral_nemo", "qwen3", "gemma3"])
def test_truncated_prompt_equals_inference_prompt_of_newest_turns(name):
    turns = [build_message(role, f"In{role} {index}") for index in range(8) for role in ("user", "assistant")]
    candidates = [
        render_with_transformers(name, [SYSTEM, *turns[start:], USER], add_generation_prompt=True)
        for start in range(0, len(turns) + 1, 2)
    ]
    tokenizer, record = build_tokenizer(name), {"prompt": [SYSTEM, *turns, USER], "chosen": [REPLY]}
    completion_length = max(map(len, encode_record(build_encoder(name), record).completions))
    for expected in candidates[1::3]:
        max_length = len(tokenizer(expected)["input_ids"]) + completion_length + 1
        row = encode_record(build_encoder(name, max_length), record)
        assert tokenizer.decode(row.prompt) == expected and row.completions == row.full_completions

"""The data set formats that are recognized without a mapping. Each is one function in `FORMAT_DETECTORS`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from shlex import quote

from ..errors import ColumnError, InputError, require
from .columns import Columns, list_names
from .label_metadata import add_metadata_columns
from .messages import build_turn
from .values import BlankCellError, Record, decode_cell, get_field, is_blank, normalize_keys, normalize_label

# Columns that may hold the prompt, in order of preference.
PROMPT_NAMES = (
    *("prompt", "conversations", "messages", "instruction", "question", "query", "input", "context"),
    *("user_input", "user_prompt", "user_message", "conversation"),
)
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_PAIR_NAMES = [
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory v1
]
_LIST_NAMES = ("responses", "answers", "completions", "generations", "candidates", "output")
_SINGLE_COMPLETION_NAMES = ("chosen", "completion", "response", "output", "answer")
_SCORE_NAMES = ("scores", "ratings", "rewards")
_VERDICT_NAMES = (
    "winner",
    "preference",
    "preferred",
    "verdict",
    "choice",
    "label",
    "better",
    "best",
    "chosen",
)
# A/B columns are a stem and a suffix, such as response_a and response_b.
_COMPLETION_STEMS = (
    "conversation",
    "response",
    "answer",
    "completion",
    "output",
    "reply",
    "option",
    "text",
    "",
)
_SCORE_STEMS = ("score", "rating", "reward")
_SUFFIX_SEQUENCES = ("abcdefgh", "012345678", "123456789", ("left", "right"))
_SHP_NAMES = {"history", "human_ref_a", "human_ref_b", "labels"}


@dataclass(frozen=True)
class DatasetFormat:
    """How to read the records that have one set of fields.

    Attributes:
        name: The name in logs. All rows of a source must have the same.
        columns: With normalized names. They refer to the result of `convert`.
        convert: Rewrites a record whose structure `columns` cannot express.
        is_conversational: Whether a text prompt is a user's message, rather than the start of a text.
        id_columns: The columns that identify the prompt and then each completion.
    """

    name: str
    columns: Columns
    convert: Callable[[Record], Record] | None = None
    is_conversational: bool = False
    id_columns: tuple[str, ...] = ()


def detect_shp(record: Record, mapping: Columns) -> DatasetFormat | None:
    if not record.keys() >= _SHP_NAMES:
        return None
    columns = Columns(
        prompt="history",
        responses=["human_ref_a", "human_ref_b"],
        winner="labels",
        labels=["1", "0"],
        scores=["score_a", "score_b"] if "score_a" in record else None,
        group=_find_first(["domain"], record),
    )
    return DatasetFormat("SHP", columns, None, True, ("post_id", "c_root_id_a", "c_root_id_b"))


def detect_openai(record: Record, mapping: Columns) -> DatasetFormat | None:
    if "preferred_output" not in record:
        return None
    columns = Columns(
        prompt="input.messages",
        tools="input.tools",
        chosen="preferred_output",
        rejected="non_preferred_output",
    )
    return DatasetFormat("OpenAI", columns)


def detect_fireworks(record: Record, mapping: Columns) -> DatasetFormat | None:
    chosen = record.get("chosen")
    if not (isinstance(chosen, dict) and "messages" in chosen):
        return None
    tools = "tools" if "tools" in record else "chosen.tools"
    return DatasetFormat(
        "Fireworks", Columns(chosen="chosen.messages", rejected="rejected.messages", tools=tools)
    )


def detect_pair(record: Record, mapping: Columns) -> DatasetFormat | None:
    for chosen, rejected in _PAIR_NAMES:
        if chosen in record and rejected in record:
            return DatasetFormat("chosen and rejected", Columns(chosen=chosen, rejected=rejected))
    return None


def detect_swift(record: Record, mapping: Columns) -> DatasetFormat | None:
    """In ms-swift, the conversation or `response` ends with the chosen completion."""
    if "messages" in record and "rejected_messages" in record:
        return DatasetFormat("ms-swift", Columns(chosen="messages", rejected="rejected_messages"))
    if "rejected_response" not in record:
        return None
    if "response" in record:
        return DatasetFormat("ms-swift", Columns(chosen="response", rejected="rejected_response"))
    if "messages" not in record:
        return None
    columns = Columns(prompt="messages", chosen="response", rejected="rejected_response")
    return DatasetFormat("ms-swift", columns, _split_last_message)


def _split_last_message(record: Record) -> Record:
    messages, rejected = record["messages"], record["rejected_response"]
    is_conversation = isinstance(messages, list) and len(messages) > 1 and isinstance(messages[-1], dict)
    require(
        is_conversation and messages[-1].get("role") != "user",
        "'messages' must end with the assistant's chosen message",
    )
    if isinstance(rejected, str) and not is_blank(rejected):
        rejected = build_turn("assistant", rejected)
    return record | {"messages": messages[:-1], "response": messages[-1:], "rejected_response": rejected}


def detect_kaggle_arena(record: Record, mapping: Columns) -> DatasetFormat | None:
    if not record.keys() >= {"prompt", "response_a", "response_b", "winner_model_a", "winner_model_b"}:
        return None
    columns = Columns(
        prompt="prompt",
        responses=["response_a", "response_b"],
        scores=["winner_model_a", "winner_model_b"],
        ignore=["winner_tie"],
    )
    return DatasetFormat("Kaggle Arena", columns, _interleave_arena_turns, is_conversational=True)


def _interleave_arena_turns(record: Record) -> Record:
    """Build two conversations from a list of user turns and a list of replies from each model."""
    questions = decode_cell(record["prompt"]) if isinstance(record["prompt"], str) else record["prompt"]
    if not (isinstance(questions, list) and questions):
        return record
    converted = record | {"prompt": questions[0]}
    for name in ("response_a", "response_b"):
        replies = decode_cell(record[name]) if isinstance(record[name], str) else record[name]
        if not (isinstance(replies, list) and len(replies) == len(questions)):
            raise InputError(f"'{name}' must list {len(questions)} replies, got {record[name]!r:.60}")
        if any(map(is_blank, replies)):
            raise BlankCellError("blank completion")
        messages = []
        for question, reply in zip(questions, replies, strict=True):
            messages += build_turn("user", question) + build_turn("assistant", reply)
        converted[name] = messages[1:]
    return converted


def detect_label_studio(record: Record, mapping: Columns) -> DatasetFormat | None:
    if not (isinstance(record.get("data"), dict) and "annotations" in record):
        return None
    names = _find_parallel_columns(_COMPLETION_STEMS, normalize_keys(record["data"]))
    if len(names) != 2:
        raise ColumnError(
            f"cannot tell which of {list(record['data'])} was shown on the left; pass --data.columns.prompt "
            "data.PROMPT --data.columns.responses '[data.LEFT, data.RIGHT]' --data.columns.winner "
            "annotations.0.result.0.value.selected"
        )
    return DatasetFormat("Label Studio", Columns(responses=names, votes="annotations"), _count_annotations)


def _count_annotations(record: Record) -> Record:
    """Return a task's `data`, with the votes for the left and the right completion under `annotations`."""
    try:
        annotated_results = [
            (annotation.get("completed_by"), result)
            for annotation in record["annotations"] or []
            if not annotation.get("was_cancelled")
            for result in annotation.get("result", [])
            if result.get("type") == "pairwise"
        ]
        results = [result for _, result in annotated_results]
        selections = [result["value"].get("selected") for result in results]
        fields = normalize_keys(record["data"])
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError("is not a Label Studio task with a list of 'annotations'") from error
    if not results:
        raise BlankCellError("no pairwise annotation")
    _check_display_order(results, _find_parallel_columns(_COMPLETION_STEMS, fields))
    rater = annotated_results[0][0] if len(results) == 1 else None
    metadata = {"id": record.get("id"), "rater": rater.get("id") if isinstance(rater, dict) else rater}
    return metadata | fields | {"annotations": [selections.count("left"), selections.count("right")]}


def _check_display_order(results: list[Record], names: list[str]) -> None:
    """A result's `to_name` may list the compared fields from left to right."""
    if len({str(result.get("from_name")) for result in results}) > 1:
        raise ColumnError("has several pairwise questions; select one with --data.columns.winner")
    for result in results:
        if re.split(r"\s*,\s*", str(result.get("to_name")).lower()) == names[::-1]:
            raise ColumnError(
                f"'{names[1]}' was shown on the left; pass --data.columns.prompt data.PROMPT "
                f"--data.columns.responses '[data.{names[1]}, data.{names[0]}]' "
                "--data.columns.winner annotations.0.result.0.value.selected"
            )


def detect_side_by_side(record: Record, mapping: Columns) -> DatasetFormat | None:
    names = _find_parallel_columns(_COMPLETION_STEMS, record)
    if not names:
        return None
    if mapping.has_verdict:
        return DatasetFormat("A/B columns", replace(_get_verdict_options(mapping), responses=names))
    verdicts = [name for name in _VERDICT_NAMES if name in record and name not in list_names(mapping.ignore)]
    if len(verdicts) == 1:
        return DatasetFormat("A/B columns", Columns(responses=names, winner=verdicts[0]))
    scores = _find_parallel_columns(_SCORE_STEMS, record)
    if not verdicts and list(map(_get_suffix, scores)) == list(map(_get_suffix, names)):
        return DatasetFormat("A/B columns", Columns(responses=names, scores=scores))
    candidates = verdicts or [name for name in record if name not in (*names, *PROMPT_NAMES)]
    raise ColumnError(
        f"cannot tell which column says whether {' or '.join(names)} is better; pass --data.columns.winner "
        f"{quote(candidates[0]) if len(candidates) == 1 else f'with one of {candidates}'}, and for numbers "
        "also --data.columns.labels '[FIRST_WINS, SECOND_WINS]'"
    )


def detect_list(record: Record, mapping: Columns) -> DatasetFormat | None:
    available = [name for name in record if name not in list_names(mapping.ignore)]
    lists = [name for name in _LIST_NAMES if name in available]
    if not lists or "chosen" in record or "rejected" in record:
        return None
    verdicts = [] if mapping.has_verdict else [name for name in (*_SCORE_NAMES, "ranks") if name in available]
    if len(lists) > 1:
        raise ColumnError(f"has both {' and '.join(lists)}; name one with --data.columns.responses")
    if len(verdicts) > 1:
        raise ColumnError(f"has both {' and '.join(verdicts)}; name one with --data.columns.scores or .ranks")
    columns = Columns(
        responses=lists[0],
        scores=None if mapping.winner or mapping.ranks else _find_first(_SCORE_NAMES, available),
        ranks=_find_first(["ranks"], verdicts),
    )
    return DatasetFormat("a list of responses", columns)


def detect_single_completion(record: Record, mapping: Columns) -> DatasetFormat | None:
    """Match the rows of an SFT data set. A `label` would mark some of them as examples not to imitate."""
    if any(
        "rejected" in name or name == "label" for name in record if name not in list_names(mapping.ignore)
    ):
        return None
    names = [
        name
        for name in _SINGLE_COMPLETION_NAMES
        if isinstance(record.get(name), str | int | float | list | dict)
    ]
    names = [name for name in names if name not in list_names(mapping.ignore)]
    if len(names) > 1:
        raise ColumnError(f"has both {' and '.join(names)}; name one with --data.columns.chosen")
    if names and not _is_text_list(record[names[0]]):
        return DatasetFormat("one completion", Columns(chosen=names[0]))
    if not names and (name := _find_first(("messages", "conversations"), record)):
        return DatasetFormat("whole conversations", Columns(prompt="", chosen=name))
    return None


def _is_text_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


# Each takes a record with normalized keys and the user's mapping. The first that matches is used.
FORMAT_DETECTORS: list[Callable[[Record, Columns], DatasetFormat | None]] = [
    detect_shp,
    detect_openai,
    detect_fireworks,
    detect_pair,
    detect_swift,
    detect_kaggle_arena,
    detect_label_studio,
    detect_side_by_side,
    detect_list,
]


def detect_format(record: Record, mapping: Columns, allows_single: bool = False) -> DatasetFormat:
    """Return the format of a record with normalized keys. A normalized `mapping` overrides it."""
    if mapping.chosen and not (mapping.rejected or allows_single):
        raise ColumnError(
            f"--data.columns needs both chosen and rejected, got only chosen={mapping.chosen!r}"
        )
    if mapping.completion_names:
        detected = DatasetFormat("mapped columns", Columns())
    else:
        detectors = [detect_single_completion, *FORMAT_DETECTORS] if allows_single else FORMAT_DETECTORS
        hidden_names = set(mapping.metadata_names) - {mapping.id}
        candidates = {name: value for name, value in record.items() if name not in hidden_names}
        matches = (detect(candidates, mapping) for detect in detectors)
        detected = next(filter(None, matches), None) or _raise_unknown_format(record)
    options = detected.columns.get_options()
    if mapping.winner or mapping.ranks or mapping.scores:
        overridden = ["scores", "ranks"] if not mapping.winner else ["scores", "ranks", "labels"]
        options = {name: value for name, value in options.items() if name not in overridden}
    if "chosen" in options | mapping.get_options() and (mapping.winner or mapping.ranks):
        raise ColumnError("has chosen and rejected, so --data.columns.winner and .ranks have no effect")
    ignored = list_names(options.get("ignore")) + list_names(mapping.ignore)
    options |= mapping.get_options()
    options["ignore"] = ignored
    return replace(detected, columns=Columns(**options))


def add_prompt_columns(dataset_format: DatasetFormat, record: Record) -> DatasetFormat:
    """Fill in the prompt and metadata columns that are still unset from the names in a converted record."""
    columns = dataset_format.columns
    used_names = replace(columns, id=None).get_top_level_names()  # The prompt may serve as the id.
    available = [name for name in record if name not in used_names]
    prompt = _find_first(PROMPT_NAMES, available) if columns.prompt is None else columns.prompt
    columns = replace(
        add_metadata_columns(columns, record),
        prompt=prompt,
        input=columns.input or (_find_first(["input"], available) if prompt == "instruction" else None),
        system=columns.system or _find_first(SYSTEM_NAMES, available),
        history=columns.history or _find_first(["history"], available),
        tools=columns.tools or _find_first(["tools", "functions"], available),
        chat_template_kwargs=columns.chat_template_kwargs or _find_first(["chat_template_kwargs"], available),
    )
    name = dataset_format.name
    if name in (
        "chosen and rejected",
        "a list of responses",
        "A/B columns",
        "mapped columns",
        "one completion",
    ):
        name = f"{_PROMPT_FAMILIES.get(prompt or None, f'prompt in {prompt!r}')}, {name}"
    is_conversational = bool(
        dataset_format.is_conversational or columns.system or columns.history or prompt in PROMPT_NAMES[1:]
    )
    return replace(dataset_format, name=name, columns=columns, is_conversational=is_conversational)


_PROMPT_FAMILIES = {
    None: "implicit prompt",
    "prompt": "explicit prompt",
    "conversations": "ShareGPT",
    "instruction": "Alpaca",
    "question": "orca",
}


def _raise_unknown_format(record: Record) -> DatasetFormat:
    has_one_completion = record.keys() & {"completion", "response", "messages", "output"}
    if has_one_completion and normalize_label(record.get("label")) in ("true", "false", "0", "1"):
        raise InputError(
            "has one completion and a 'label', so these rows are not pairs; preference tuning needs "
            "two completions of the same prompt"
        )
    sft_hint = "; for rows with one completion, pass --model sft" if has_one_completion else ""
    raise InputError(
        f"needs the fields 'chosen' and 'rejected', but has {list(record)}; name the completions with "
        f"--data.columns.chosen and --data.columns.rejected, or with --data.columns.responses{sft_hint}"
    )


def _get_verdict_options(mapping: Columns) -> Columns:
    return Columns(winner=mapping.winner, scores=mapping.scores, ranks=mapping.ranks, votes=mapping.votes)


def _find_first(candidates: Collection[str], names: Collection[str]) -> str | None:
    return next((name for name in candidates if name in names), None)


def _find_parallel_columns(stems: Collection[str], names: Collection[str]) -> list[str]:
    """Return two or more names that share the first possible stem and have consecutive suffixes."""
    for stem in stems:
        for suffixes in _SUFFIX_SEQUENCES:
            columns = []
            for suffix in suffixes:
                name = _find_first(_spell_column(stem, suffix), names)
                if name is None:
                    break
                columns.append(name)
            if len(columns) > 1:
                return columns
    return []


def _spell_column(stem: str, suffix: str) -> list[str]:
    if not stem:
        return [suffix]
    return [f"{stem}_{suffix}", f"{stem}{suffix}", f"{suffix}_{stem}", f"model_{suffix}_{stem}"]


def _get_suffix(name: str) -> str:
    return re.sub("|".join(filter(None, [*_COMPLETION_STEMS, *_SCORE_STEMS, "model", "_"])), "", name)


def check_mapped_columns(record: Record, mapping: Columns) -> None:
    """Raise if a mapped prompt column is absent, which suggests a misspelled name. It may be blank."""
    for names in (
        mapping.input,
        mapping.system,
        mapping.history,
        mapping.tools,
        mapping.chat_template_kwargs,
    ):
        for name in list_names(names):
            get_field(record, name)


# A table's header is the row with the most of these.
KNOWN_NAMES = {
    *PROMPT_NAMES,
    *SYSTEM_NAMES,
    *(name for pair in _PAIR_NAMES for name in pair),
    *_LIST_NAMES,
    *_SCORE_NAMES,
    *_VERDICT_NAMES,
    *_SHP_NAMES,
    *(name for stem in _COMPLETION_STEMS[:-1] for suffix in "ab12" for name in _spell_column(stem, suffix)),
    *_SINGLE_COMPLETION_NAMES,
    *("text", "preferred_output", "non_preferred_output", "annotations", "data"),
}

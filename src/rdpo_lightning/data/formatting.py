"""The decision, made once for a source, of which template its rows are rendered with."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import islice
from typing import Any, Literal

lazy from transformers import PreTrainedTokenizerBase

from ..errors import InputError, require
from .chat.template import TemplateSource, build_builtin_source, embed_default_kwargs, join_sources, pin_date
from .columns import Columns
from .prompts import read_prompt_columns, starts_with_prompt
from .readers.records import Records
from .rows import Exchange, Row, RowParser
from .transcripts import is_transcript

Template = Literal["auto", "chat", "inst", "plain"]
RowKind = Literal["messages", "question and answer", "continuation", "templated"]
SAMPLE_ROW_COUNT = 1024
_ROLE_LABEL = re.compile(r"\n(#+ ?)?(Assistant|Response|ASSISTANT):$")


@dataclass(frozen=True)
class Formatting:
    """How rows become text. Checkpoints and exports record it.

    Attributes:
        template: "chat", "inst" or "plain", for the source's main kind of row. Under "plain", text rows
            stay as they are.
        message_template: The template for message rows. If None, the chat template, or else "inst".
        row_kind: That main kind. None in records of formats 1 and 2.
        chat_template: A template that replaces the tokenizer's.
        chat_template_kwargs: The variables for every row.
        date: The ISO date that the template takes for today's, if it writes one.
        reward_pad_token_id: Set for a reward model, which sees a whole conversation or text and is read at
            the last token that is not this one, as in transformers. None for a language model, and for a
            reward model of formats 1 to 3, which is read before the end token of the last turn.
    """

    template: str
    message_template: str | None = None
    row_kind: RowKind | None = None
    chat_template: TemplateSource | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: str | None = None
    reward_pad_token_id: int | None = None

    @property
    def applies_template(self) -> bool:
        """Whether the source's main kind of row is rendered as a conversation."""
        return self.template != "plain" or self.row_kind == "messages"

    def get_message_template(self, tokenizer: PreTrainedTokenizerBase) -> str:
        if self.template != "plain":
            return self.template
        return self.message_template or ("chat" if self.chat_template or tokenizer.chat_template else "inst")

    def get_template_source(self, tokenizer: PreTrainedTokenizerBase) -> TemplateSource:
        """Return the Jinja source that message rows are rendered with."""
        name = self.get_message_template(tokenizer)
        if name != "chat":
            return build_builtin_source(name, tokenizer)
        source = self.chat_template or tokenizer.chat_template
        require(
            source,
            "the model's tokenizer has no chat template; pass --data.chat_template FILE_OR_MODEL, "
            "or --data.template inst or plain",
        )
        return source

    def get_export_template(self, tokenizer: PreTrainedTokenizerBase) -> TemplateSource | None:
        """Return the chat template with which a model that was trained this way must be prompted."""
        if not self.applies_template:
            return self.chat_template or tokenizer.chat_template
        source = embed_default_kwargs(self.get_template_source(tokenizer), self.chat_template_kwargs)
        # A reward must not depend on the day on which it is computed.
        return source if self.reward_pad_token_id is None else pin_date(source, self.date)


@dataclass(frozen=True)
class SourceProfile:
    """What the first `SAMPLE_ROW_COUNT` rows of a source show.

    Attributes:
        kind_counts: The number of rows of each kind, the most common first.
        repeats_prompt: Whether every text completion starts with a copy of its prompt.
        format_name: The most common format. Rows of any other are bad rows.
        completion_count: 1 if that format has a single completion, and otherwise 2, for pairs.
    """

    kind_counts: dict[RowKind, int]
    repeats_prompt: bool = False
    format_name: str | None = None
    completion_count: int = 2

    def build_parser(self, mapping: Columns) -> RowParser:
        return RowParser(mapping, self.repeats_prompt, self.format_name, self.completion_count == 1)

    @property
    def row_kind(self) -> RowKind:
        return next(iter(self.kind_counts), "continuation")

    def describe(self, formatting: Formatting) -> str:
        """Return the chosen template and the evidence for it."""
        if not self.kind_counts:
            return formatting.template
        count, total = self.kind_counts[self.row_kind], sum(self.kind_counts.values())
        subject = "the rows" if count == total else f"{count} of the first {total} rows"
        kind = self.row_kind if self.row_kind == "messages" else f"{self.row_kind} text"
        notes = [f"{subject} are {kind}"]
        if self.repeats_prompt:
            notes.append("the prompt's copy is removed from each completion")
        if formatting.date and formatting.template == "chat":
            notes.append(f"today's date is fixed at {formatting.date}")
        return f"{formatting.template} ({'; '.join(notes)})"


def profile_source(
    records: Records, mapping: Columns, is_templated: Callable[[Exchange], bool], allows_single: bool
) -> SourceProfile:
    sample = list(islice(records, SAMPLE_ROW_COUNT))
    rows = _parse_valid_rows(sample, RowParser(mapping, allows_single=allows_single))
    format_counts = Counter(row.format.name for row in rows)
    format_name = format_counts.most_common(1)[0][0] if rows else None
    rows = [row for row in rows if row.format.name == format_name]
    is_single = allows_single and all(len(row.completions) == 1 for row in rows)
    profile = SourceProfile({}, _repeats_prompt(rows), format_name, 1 if is_single else 2)
    rows = _parse_valid_rows(sample, profile.build_parser(mapping))
    counts = Counter(_classify_row(row, is_templated) for row in rows)
    kind_counts = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
    return replace(profile, kind_counts=kind_counts)


def _parse_valid_rows(sample: list[tuple[str, Any]], parser: RowParser) -> list[Row]:
    rows = []
    for index, (location, record) in enumerate(sample):
        with suppress(InputError):  # Tokenizing reports it.
            rows.append(parser.parse(index, location, record))
    return [
        row
        for row in rows
        if len(row.completions) > (0 if row.format.columns.chosen else 1)
        and not (row.blank_indices or row.has_blank_prompt)
    ]


def _repeats_prompt(rows: list[Row]) -> bool:
    """One row may repeat its prompt by coincidence, as in "Hello" and "Hello there"; a source does not."""
    prompts = []
    for row in rows:
        prompt = read_prompt_columns(row.record, row.format.columns)
        texts = [item if isinstance(item, str) else item[0]["content"] for item in row.completions]
        if not (isinstance(prompt, str) and starts_with_prompt(prompt, texts)):
            return False
        prompts.append(prompt)
    return sum(len(prompt.split()) for prompt in set(prompts)) > 2


def _classify_row(row: Row, is_templated: Callable[[Exchange], bool]) -> RowKind:
    if is_templated(row):
        return "templated"
    text_row = unwrap_text(row)
    if text_row and is_transcript(text_row.prompt):
        return "continuation"
    if not isinstance(row.prompt, str):
        return "messages"
    has_whitespace = row.prompt[-1:].isspace() or all(text[:1].isspace() for text in row.completions)
    is_implicit = not row.format.columns.prompt
    return (
        "continuation"
        if has_whitespace or is_implicit or _ROLE_LABEL.search(row.prompt)
        else "question and answer"
    )


def unwrap_text(exchange: Exchange) -> Exchange | None:
    """Return the exchange as text if it is text, or one bare user turn with one assistant turn in reply."""
    if isinstance(exchange.prompt, str):
        return exchange
    message_lists = [exchange.prompt, *exchange.completions]
    if exchange.tools or any(len(messages) != 1 or len(messages[0]) != 2 for messages in message_lists):
        return None
    prompt, *completions = (messages[0]["content"] for messages in message_lists)
    return Exchange(exchange.location, prompt, completions)


@dataclass(frozen=True)
class FormattingOptions:
    """The user's `--data.template`, `--data.chat_template` and `--data.chat_template_kwargs`."""

    template: Template = "auto"
    chat_template: TemplateSource | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


def choose_formatting(
    options: FormattingOptions,
    row_kind: RowKind,
    tokenizer: PreTrainedTokenizerBase,
    recorded: Formatting | None = None,
    starts_new_run: bool = True,
) -> Formatting:
    """Resolve the options for a source whose rows are mostly of `row_kind`.

    Args:
        recorded: How the policy was trained, or how this run formats its training source.
        starts_new_run: Whether the source is about to be trained on, rather than evaluated or resumed.
    """
    chat_template = options.chat_template or (recorded.chat_template if recorded else None)
    kwargs = (
        recorded.chat_template_kwargs if recorded and not options.chat_template else {}
    ) | options.chat_template_kwargs
    source_text = join_sources(chat_template or tokenizer.chat_template)
    template: str = options.template
    message_template = "plain" if template == "plain" else None
    if template == "auto":
        if recorded and not options.chat_template and _keeps_template(recorded, row_kind, starts_new_run):
            template, message_template = recorded.template, recorded.message_template
        elif row_kind in ("messages", "question and answer") and source_text:
            template = "chat"
        else:
            template = "inst" if row_kind == "messages" else "plain"
    if template != "chat":
        for name in ("chat_template", "chat_template_kwargs"):
            require(
                not getattr(options, name),
                f"--data.{name} has no effect under the template '{template}', "
                f"and the rows are {row_kind}; pass --data.template chat",
            )
    for name in options.chat_template_kwargs:
        require(
            name.isidentifier() and re.search(rf"\b{name}\b", source_text),
            f"--data.chat_template_kwargs sets {name!r}, which the chat template does not use",
        )
    today = None
    if "strftime_now" in source_text and (template == "chat" or row_kind == "messages"):
        today = (recorded and not starts_new_run and recorded.date) or date.today().isoformat()
    return Formatting(template, message_template, row_kind, chat_template, kwargs, today)


def choose_mixture_formattings(
    options: FormattingOptions,
    row_kinds: list[RowKind],
    tokenizer: PreTrainedTokenizerBase,
    recorded: Formatting | None,
    starts_new_run: bool,
) -> list[Formatting]:
    """Resolve the options for each source. The arguments are those of `choose_formatting`.

    A model records one formatting, so every source is trained on as evaluation will derive it from that one.
    """
    formattings = [
        choose_formatting(options, kind, tokenizer, recorded, starts_new_run) for kind in row_kinds
    ]
    if recorded and not starts_new_run:
        return formattings
    main = get_main_formatting(formattings)
    return [
        formatting if formatting == main else choose_formatting(options, kind, tokenizer, main, False)
        for kind, formatting in zip(row_kinds, formattings, strict=True)
    ]


def get_main_formatting(formattings: list[Formatting]) -> Formatting:
    """Return the first that applies a template, or else the first."""
    return max(formattings, key=lambda formatting: formatting.applies_template)


def _keeps_template(recorded: Formatting, row_kind: RowKind, starts_new_run: bool) -> bool:
    if recorded.row_kind == row_kind:
        return True
    if recorded.template == "plain":
        # Formats 1 and 2 trained every kind of text as it is.
        return recorded.row_kind is None and row_kind != "messages"
    return row_kind != "templated" and not (row_kind == "continuation" and starts_new_run)

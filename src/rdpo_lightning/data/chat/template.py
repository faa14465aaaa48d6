"""A Jinja chat template with its settings, and the sources that one can come from."""

import json
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

lazy from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ...configs import locate
from ...errors import InputError, require
from ..messages import Message, Messages
from ..values import Record

# One template, or several by name, as some tokenizers have.
TemplateSource = str | dict[str, str]

# The paper's "[INST] prompt [RESP] response".
_INST = (
    "{% for message in messages %}{{ '' if loop.first else ' ' }}"
    "{% if message.role == 'assistant' %}{{ '[RESP] ' }}"
    "{% elif loop.first or loop.previtem.role == 'assistant' %}{{ '[INST] ' }}{% endif %}"
    "{{ message.content }}{% endfor %}{{ ' [RESP]' if add_generation_prompt else '' }}"
)
_PLAIN = (
    "{{ messages | map(attribute='content') | join('\\n\\n') }}"
    "{{ '\\n\\n' if add_generation_prompt else '' }}"
)
BUILTIN_TEMPLATES = {"inst": _INST, "plain": _PLAIN}
# These are parameters of `apply_chat_template`, not variables of a template.
_RESERVED_KWARGS = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "max_length"),
    *("messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
    *("sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "tools", "truncation"),
}


class TemplateError(InputError):
    """A chat template cannot represent a conversation. The message continues "the template ..."."""


class TemplateRejectionError(TemplateError):
    """The template raised an exception."""


@dataclass(frozen=True)
class ChatTemplate:
    """A template and the variables that it is rendered with.

    Attributes:
        date: The ISO date that the template takes for today's.
    """

    tokenizer: PreTrainedTokenizerBase
    source: str
    kwargs: Record
    date: str | None = None

    def __post_init__(self) -> None:
        reserved = sorted(self.kwargs.keys() & _RESERVED_KWARGS)
        require(not reserved, f"chat_template_kwargs cannot set {reserved}")

    @cached_property
    def _pinned_source(self) -> str:
        return str(pin_date(self.source, self.date))

    def render(self, messages: Messages, tools: list[Message] | None, add_generation_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._pinned_source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self.kwargs,
            )
        except Exception as error:  # A template may raise anything.
            raise TemplateRejectionError(f"rejects these messages: {error}") from error


def join_sources(source: TemplateSource | None) -> str:
    """Return the text of all named templates, for searching."""
    return "\n".join(source.values()) if isinstance(source, dict) else source or ""


def select_source(source: TemplateSource, has_tools: bool) -> str:
    """Choose among named templates as transformers does."""
    if isinstance(source, str):
        return source
    name = "tool_use" if has_tools and "tool_use" in source else "default"
    require(name in source, f"there are several chat templates, {list(source)}, and none is the default")
    return source[name]


def build_builtin_source(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the `inst` or `plain` template, with the start token if the tokenizer adds one."""
    expected_ids = tokenizer("a")["input_ids"]
    if expected_ids[:1] != [tokenizer.bos_token_id]:
        return BUILTIN_TEMPLATES[name]
    # SentencePiece adds a space at the start of a text, but not after a written start token.
    spaced_ids = tokenizer(f"{tokenizer.bos_token} a", add_special_tokens=False)["input_ids"]
    separator = " " if expected_ids[: len(spaced_ids)] == spaced_ids else ""
    return f"{{{{ bos_token + '{separator}' }}}}{BUILTIN_TEMPLATES[name]}"


def load_template_source(name: str | Path, trust_remote_code: bool = False) -> TemplateSource:
    """Read a Jinja file, a JSON file with a `chat_template`, or the template of a model's tokenizer."""
    path = locate(name)
    try:
        if not path.is_file():
            require(path.suffix not in (".jinja", ".jinja2", ".j2", ".json", ".txt"), "no such file")
            model = str(path) if path.is_dir() else str(name)
            source = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code).chat_template
        elif path.suffix == ".json":
            source = json.loads(path.read_bytes()).get("chat_template")
        else:
            source = path.read_text(encoding="utf-8-sig")
    except Exception as error:  # The hub client's errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load --data.chat_template {name}: {cause}") from error
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}
    require(source, f"--data.chat_template {name} has no chat template")
    return source


def embed_default_kwargs(source: TemplateSource, kwargs: Record) -> TemplateSource:
    """Return a template in which these variables have these values unless the caller sets them."""
    if isinstance(source, dict):
        return {name: str(embed_default_kwargs(text, kwargs)) for name, text in source.items()}
    statements = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in kwargs.items()
    ]
    return "".join(statements) + source


def pin_date(source: TemplateSource, iso_date: str | None) -> TemplateSource:
    """Return a template that takes `iso_date` for today's date, or `source` if that is None."""
    if isinstance(source, dict):
        return {name: str(pin_date(text, iso_date)) for name, text in source.items()}
    return _define_strftime_now(date.fromisoformat(iso_date)) + source if iso_date else source


def _define_strftime_now(today: date) -> str:
    """Return a macro that shadows transformers' `strftime_now`, which cannot be passed as a variable."""
    directives = [f"%{letter}" for letter in "aAbBcdeFHIjmMpSxXyY"]
    values = {directive: today.strftime(directive) for directive in directives}
    values |= {"%-d": str(today.day), "%-m": str(today.month)}
    filters = "".join(f" | replace({directive!r}, {value!r})" for directive, value in values.items())
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"

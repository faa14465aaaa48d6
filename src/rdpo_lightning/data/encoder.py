"""From rows to tokens: templates, boundaries, special tokens and truncation."""

import json
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

lazy from transformers import PreTrainedTokenizerBase

from ..errors import InputError, prefix_errors, require
from .chat.conversation import Conversation, map_strings
from .chat.renderer import ConversationRenderer, RenderedRow, Segment
from .chat.reward_renderer import RewardRenderer
from .chat.template import ChatTemplate, TemplateError, select_source
from .formatting import Formatting, unwrap_text
from .messages import Message
from .prefixes import count_shared_prefix
from .rows import Exchange
from .templated_text import TemplatedText
from .transcripts import convert_to_messages, is_transcript
from .truncation import Limits, drop_turns_before, list_cut_points
from .word_tokenizer import WordTokenizer

_MAX_CACHED_RENDERERS = 64


@dataclass(slots=True)
class RowText:
    """A rendered row.

    Attributes:
        exchange: What was rendered: messages if a template was applied, and otherwise text.
        is_templated: Whether the text had been templated beforehand.
    """

    exchange: Exchange
    rendered: RenderedRow
    is_templated: bool = False


@dataclass(slots=True)
class EncodedRow:
    """A row's int32 token ids. A token that is not scored is stored as its bitwise complement.

    Attributes:
        full_completions: Each completion before truncation.
        full_prompt_length: The prompt's length before truncation.
        is_prompt_damaged: Whether the system message and the last user turn did not fit, so that tokens
            were removed from the middle of the prompt.
    """

    prompt: array
    completions: list[array]
    full_completions: list[array]
    full_prompt_length: int
    is_prompt_damaged: bool = False


class RowEncoder:
    """Renders, tokenizes and truncates rows, so that the model is trained on what it would see in use.

    For a reward model, a prompt and a completion together are the tokens that transformers would get, and an
    end token. A scorer reads the reward at the position before that one.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, limits: Limits, formatting: Formatting) -> None:
        require(tokenizer.eos_token_id is not None, "the model's tokenizer has no end-of-sequence token")
        self.tokenizer = tokenizer
        self.limits = limits
        self.formatting = formatting
        self._template_name = formatting.get_message_template(tokenizer)
        self._template_source = formatting.get_template_source(tokenizer)
        self._bos_id, self._eos_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._is_reward = formatting.reward_pad_token_id is not None
        self._adds_bos = tokenizer("a")["input_ids"][:1] == [self._bos_id]
        self._added_tokens = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items()}
        self._renderers: dict[tuple[bool, str], ConversationRenderer] = {}

    def encode(self, exchanges: Sequence[Exchange]) -> list[EncodedRow]:
        texts = []
        for exchange in exchanges:
            with prefix_errors(exchange.location):
                texts.append(self.render(exchange))
        return [self.truncate(text, row) for text, row in zip(texts, self.tokenize(texts), strict=True)]

    def encode_prompts(
        self, exchanges: Sequence[Exchange], new_token_count: int = 0, max_positions: int | None = None
    ) -> list[array]:
        """Return each prompt as at inference. With `max_positions`, it leaves room for the new tokens."""
        prompts = []
        for exchange in exchanges:
            with prefix_errors(exchange.location):
                text = self.render(exchange.with_completions([]))
                (row,) = self.tokenize([text])
                if max_positions:
                    target_length = self.limits.get_target_prompt_length(new_token_count)
                    max_length = min(self.limits.get_max_prompt_length(1), max_positions - new_token_count)
                    row = self._shorten_prompt(text, row, target_length, max_length)
            prompts.append(row.prompt)
        return prompts

    def is_conversational(self, exchange: Exchange) -> bool:
        """Return whether a template is applied to this row."""
        return self.formatting.template != "plain" or not isinstance(exchange.prompt, str)

    def is_templated(self, exchange: Exchange) -> bool:
        """Return whether this row is text that has been templated beforehand."""
        text = unwrap_text(exchange)
        return text is not None and self._templated_text.is_templated(text.prompt, text.completions)

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens with which the template ends a turn."""
        with suppress(InputError):
            delimiters = self._get_renderer(False, None).delimiters
            tokens = dict.fromkeys([delimiters.end_token, delimiters.tool_call_end_token])
            return [self._added_tokens[token] for token in tokens if token in self._added_tokens]
        return []

    @cached_property
    def word_tokenizer(self) -> WordTokenizer:
        return WordTokenizer(self.tokenizer)

    @cached_property
    def _templated_text(self) -> TemplatedText:
        renderer = None
        if self._template_name == "chat":
            with suppress(InputError):  # Text rows do not need a usable template.
                renderer = self._get_renderer(False, None)
        return TemplatedText(renderer, set(self._added_tokens))

    def _get_renderer(self, has_tools: bool, row_kwargs: dict[str, Any] | None) -> ConversationRenderer:
        key = has_tools, json.dumps(row_kwargs, sort_keys=True, default=str) if row_kwargs else ""
        if key not in self._renderers:
            if len(self._renderers) == _MAX_CACHED_RENDERERS:
                self._renderers.clear()
            source = select_source(self._template_source, has_tools)
            kwargs = self.formatting.chat_template_kwargs | (row_kwargs or {})
            template = ChatTemplate(self.tokenizer, source, kwargs, self.formatting.date)
            is_builtin = self._template_name != "chat"
            renderer_class = RewardRenderer if self._is_reward else ConversationRenderer
            self._renderers[key] = renderer_class(template, set(self._added_tokens), is_builtin)
        return self._renderers[key]

    def render(self, exchange: Exchange) -> RowText:
        """Raises `InputError` if the row cannot be rendered without loss."""
        if text := unwrap_text(exchange):
            if self._templated_text.is_templated(text.prompt, text.completions):
                require(not exchange.tools, "is already templated, so its tool definitions would be lost")
                self._templated_text.check_markers(text.prompt)
                rendered = self._templated_text.split(text.prompt, text.completions, self.tokenizer.eos_token)
                if self._is_reward:  # The texts stay as they are, with no end token added.
                    texts = [(text.prompt + item)[len(rendered.prompt) :] for item in text.completions]
                    rendered.completions = [[Segment(item, True)] for item in texts]
                return RowText(text, rendered, is_templated=True)
            if text is not exchange and is_transcript(text.prompt):
                exchange = replace(text, tools=exchange.tools, template_kwargs=exchange.template_kwargs)
        if not self.is_conversational(exchange):
            require(
                not exchange.tools,
                "has tool definitions, which need a chat template; pass --data.template chat",
            )
            completions = [[Segment(self._escape_completion(text), True)] for text in exchange.completions]
            return RowText(exchange, RenderedRow(exchange.prompt, completions))
        if isinstance(exchange.prompt, str):
            texts = list(map(self._remove_end_token, exchange.completions))
            prompt, messages = convert_to_messages(exchange.prompt, texts)
            exchange = replace(exchange.with_completions([]), prompt=prompt, completions=messages)
        return RowText(exchange, self._render_conversation(exchange))

    def _remove_end_token(self, text: str) -> str:
        """A special token at the very end of a text completion is its end token; the template adds one."""
        return text[: self.word_tokenizer.find_final_special_token(text)]

    def _escape_completion(self, text: str) -> str:
        """A special token is text in a completion, except at its very end."""
        if self.word_tokenizer.escape_special_tokens(text) is text:
            return text
        end = self.word_tokenizer.find_final_special_token(text)
        return self.word_tokenizer.escape_special_tokens(text[:end]) + text[end:].rstrip()

    def _render_conversation(self, exchange: Exchange) -> RenderedRow:
        last_message = exchange.prompt[-1]
        if last_message["role"] == "user" and self._templated_text.is_templated(last_message["content"], []):
            raise InputError("has a user message that is already templated, so it would be templated twice")
        escape = self.word_tokenizer.escape_special_tokens

        def escape_message(message: Message) -> Message:
            if len(message) > 2:
                return map_strings(message, escape)
            return {"role": message["role"], "content": escape(message["content"])}

        conversation = Conversation(
            exchange.prompt, exchange.completions, map_strings(exchange.tools, escape)
        )
        try:
            renderer = self._get_renderer(bool(exchange.tools), exchange.template_kwargs)
            return renderer.render(conversation.map_messages(escape_message))
        except TemplateError as error:
            raise InputError(f"{self._describe_template()} {error}") from error

    def _describe_template(self) -> str:
        if self._template_name != "chat":
            return f"the template '{self._template_name}'"
        if self.formatting.chat_template:
            return "the template of --data.chat_template"
        return f"the chat template of {self.tokenizer.name_or_path or 'the tokenizer'}"

    def tokenize(self, texts: Sequence[RowText]) -> list[EncodedRow]:
        """Tokenize the prompt, and the prompt followed by each prefix of each completion's segments."""
        batch = []
        for text in texts:
            prompt_text = text.rendered.prompt
            batch.append([prompt_text])
            for segments in text.rendered.completions:
                batch[-1] += [
                    prompt_text + prefix for prefix in accumulate(segment.text for segment in segments)
                ]
        rows = []
        for text, (prompt, *sequences) in zip(texts, self.word_tokenizer.encode(batch), strict=True):
            is_text = isinstance(text.exchange.prompt, str)
            if self._is_reward:
                prompt, completions = self._split_for_reward(prompt, sequences)
            elif is_text:
                prompt, completions = self._split_text(prompt, sequences, text.is_templated)
            else:
                completions = self._split_segments(prompt, sequences, text.rendered.completions)
            if is_text and self._adds_bos and self._bos_id not in (sequences[0] if sequences else prompt)[:1]:
                prompt.insert(0, self._bos_id)
            if not prompt:  # The first token of a completion needs one to follow.
                prompt.append(self._eos_id if self._bos_id is None else self._bos_id)
            rows.append(EncodedRow(prompt, completions, completions, len(prompt)))
        return rows

    def _split_text(
        self, prompt: array, sequences: list[array], is_terminated: bool
    ) -> tuple[array, list[array]]:
        """A token that spans the boundary belongs to the completions."""
        boundary = count_shared_prefix(prompt, *sequences)
        completions = [sequence[boundary:] for sequence in sequences]
        for completion in completions:
            if not is_terminated and self._eos_id not in completion[-1:]:
                completion.append(self._eos_id)
        return prompt[:boundary], completions

    def _split_for_reward(self, prompt: array, sequences: list[array]) -> tuple[array, list[array]]:
        """transformers skips padding tokens at the end, even one that the template wrote."""
        for sequence in sequences:
            while sequence and sequence[-1] == self.formatting.reward_pad_token_id:
                sequence.pop()
        boundary = count_shared_prefix(prompt, *sequences)
        return prompt[:boundary], [sequence[boundary:] + array("i", [self._eos_id]) for sequence in sequences]

    def _split_segments(
        self, prompt: array, sequences: list[array], completions: list[list[Segment]]
    ) -> list[array]:
        """No token spans a boundary, since at inference the model continues the prompt's tokens."""
        remaining = iter(sequences)
        encoded = []
        for segments in completions:
            completion, previous = array("i"), prompt
            for segment, sequence in zip(segments, remaining, strict=False):
                if sequence[: len(previous)] == previous:
                    input_ids = sequence[len(previous) :]
                else:
                    input_ids = self.word_tokenizer.encode_continuation(segment.text)
                completion.extend(input_ids if segment.is_scored else [~id_ for id_ in input_ids])
                previous = sequence
            encoded.append(completion)
        return encoded

    def truncate(self, text: RowText, row: EncodedRow) -> EncodedRow:
        """Drop the oldest turns, and then the ends of the completions, until the row fits the limits."""
        limits, completion_length = self.limits, max(map(len, row.completions), default=0)
        target_length = limits.get_target_prompt_length(completion_length)
        if len(row.prompt) <= min(target_length, limits.max_length - completion_length):
            return row
        row = self._shorten_prompt(text, row, target_length, limits.get_max_prompt_length(completion_length))
        return replace(
            row, completions=[ids[: limits.max_length - len(row.prompt)] for ids in row.completions]
        )

    def _shorten_prompt(
        self, text: RowText, row: EncodedRow, target_length: int, max_length: int
    ) -> EncodedRow:
        """Drop turns down to `target_length`, and remove tokens only if the rest exceeds `max_length`."""
        shortened = self._drop_oldest_turns(text, row, target_length)
        prompt, is_damaged = shortened.prompt, False
        if len(prompt) > max_length:
            original = text.exchange.prompt
            is_damaged = text.is_templated or not isinstance(original, str) or is_transcript(original)
            if is_damaged:
                length, head_length = max_length, max_length // 2
            else:  # A continuation depends on the prompt's end.
                length, head_length = target_length, int(self._adds_bos and prompt[0] == self._bos_id)
            prompt = prompt[:head_length] + prompt[len(prompt) - length + head_length :]
        return EncodedRow(prompt, shortened.completions, shortened.completions, len(row.prompt), is_damaged)

    def _drop_oldest_turns(self, text: RowText, row: EncodedRow, target_length: int) -> EncodedRow:
        """Drop the fewest turns that meet the target, or else all that may be dropped."""
        cut_points = list_cut_points(text.exchange.prompt)
        if len(row.prompt) <= target_length or not cut_points:
            return row

        def encode_from(cut_point: int, completions: list[Any]) -> EncodedRow:
            exchange = text.exchange.with_completions(completions)
            exchange.prompt = drop_turns_before(exchange.prompt, cut_point)
            return self.tokenize([self.render(exchange)])[0]

        index = bisect_left(
            cut_points[:-1], True, key=lambda point: len(encode_from(point, []).prompt) <= target_length
        )
        return encode_from(cut_points[index], text.exchange.completions)

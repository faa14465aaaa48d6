"""Replacing spans of JSON text, so that what is not edited keeps its spelling and its whitespace."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

_DECODER = json.JSONDecoder()
_SEPARATOR = re.compile(r"[\s,:]*")
Key = str | int


@dataclass(frozen=True)
class Member:
    """An item of an array or an object, with offsets into the container's text. `start` includes its key."""

    key: Key
    start: int
    value_start: int
    end: int


class JsonContainer:
    """The text of a valid JSON array or object."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._members: list[Member] = []
        self._content_start = len(text) - len(text.lstrip()) + 1
        is_object = text[self._content_start - 1] == "{"
        start = self._skip_separator(self._content_start)
        while text[start] not in "]}":
            key, key_end = _DECODER.raw_decode(text, start) if is_object else (len(self._members), start)
            value_start = self._skip_separator(key_end)
            _, end = _DECODER.raw_decode(text, value_start)
            self._members.append(Member(key, start, value_start, end))
            start = self._skip_separator(end)
        self._members_by_key = {member.key: member for member in self._members}

    def _skip_separator(self, offset: int) -> int:
        match = _SEPARATOR.match(self.text, offset)
        return match.end() if match else offset

    def get_value_text(self, key: Key) -> str:
        member = self._members_by_key[key]
        return self.text[member.value_start : member.end]

    def replace_values(self, texts: Mapping[Key, str | None]) -> str:
        """Return the container with these members' texts. None removes a member, and a new key adds one."""
        text, members = self.text, self._members
        separator = text[members[-2].end : members[-1].start] if len(members) > 1 else ", "
        separators = [separator, *(text[first.end : second.start] for first, second in pairwise(members))]
        items: list[str] = []  # A separator and a member, alternately.
        for member, prefix in zip(members, separators, strict=False):
            value_text = texts.get(member.key, text[member.value_start : member.end])
            if value_text is not None:
                items += [prefix, text[member.start : member.value_start] + value_text]
        colon = ":" if separator == "," else ": "
        for key, value_text in texts.items():
            if key not in self._members_by_key:
                items += [separator, f"{json.dumps(key)}{colon}{value_text}"]
        start, end = (members[0].start, members[-1].end) if members else (self._content_start,) * 2
        return text[:start] + "".join(items[1:]) + text[end:]


def rewrite_json(text: str, old: Any, new: Any) -> str:
    """Return the text of `new`, given the text of `old`. A value that only moves keeps its text."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    elif not (isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys()):
        return json.dumps(new, ensure_ascii=text.isascii())
    container = JsonContainer(text)
    texts: dict[Key, str] = {}
    for key, source in find_changed_keys(old, new).items():
        if source is not None:
            texts[key] = container.get_value_text(source)
        elif key in old:
            texts[key] = rewrite_json(container.get_value_text(key), old[key], new[key])
        else:
            texts[key] = json.dumps(new[key])
    return container.replace_values(texts)


def find_changed_keys[K](old: Mapping[K, object], new: Mapping[K, object]) -> dict[K, K | None]:
    """Map each key whose value differs to the changed key that held its new value, if there is one."""
    # `repr` distinguishes 1 from 1.0 and True, and makes NaN equal to itself.
    changed = [key for key, value in new.items() if key not in old or repr(old[key]) != repr(value)]
    sources = {repr(old[key]): key for key in changed if key in old}
    return {key: sources.get(repr(new[key])) for key in changed}

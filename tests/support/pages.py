"""The code blocks of the project's Markdown pages."""

import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_FILE_NAME_PATTERN = re.compile(r"Save\s+this\s+as\s+`([^`]+)`")


class CodeBlock(NamedTuple):
    """`file_name` is set if the text since the previous block says "Save this as `NAME`"."""

    language: str
    source: str
    file_name: str | None


def read_code_blocks(page):
    """Return the fenced blocks of a page, whose path is relative to the repository."""
    parts = _BLOCK_PATTERN.split((REPOSITORY / page).read_text(encoding="utf-8"))
    return [
        CodeBlock(language, source, next(iter(_FILE_NAME_PATTERN.findall(prose)), None))
        for prose, language, source in zip(parts[::3], parts[1::3], parts[2::3], strict=False)
    ]


def remove_code_blocks(text):
    return _BLOCK_PATTERN.sub("", text)

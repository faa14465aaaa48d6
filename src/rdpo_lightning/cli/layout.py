"""Wrapping help text to the terminal's width."""

import shutil
import textwrap
from collections.abc import Mapping

_MAX_WIDTH = 110
_MIN_TEXT_WIDTH = 30
# A longer name has a line of its own, so that the descriptions of the others stay wide.
_MAX_NAME_WIDTH = 28


def wrap_text(text: str, indent: int = 0) -> str:
    """Wrap without splitting an option or a path. The first line is not indented, but leaves room for it."""
    width = min(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MAX_WIDTH) - indent
    lines = textwrap.wrap(text, max(width, _MIN_TEXT_WIDTH), break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * indent).join(lines)


def format_sections(sections: Mapping[str, Mapping[str, str]]) -> str:
    """Return each title followed by its names and their descriptions, aligned across all sections."""
    name_lengths = [len(name) for rows in sections.values() for name in rows]
    indent = 4 + min(max(name_lengths, default=0), _MAX_NAME_WIDTH)

    def format_row(name: str, description: str) -> str:
        label = f"  {name}  "
        label = label.ljust(indent) if len(label) <= indent else f"  {name}\n{' ' * indent}"
        return (label + wrap_text(description, indent)).rstrip()

    return "\n\n".join(
        "\n".join([f"{title}:", *(format_row(*row) for row in rows.items())])
        for title, rows in sections.items()
        if rows
    )

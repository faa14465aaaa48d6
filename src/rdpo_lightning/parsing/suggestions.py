"""Suggesting the option that a mistyped one was meant to be."""

import re
from difflib import get_close_matches

from .option_tree import OptionTree

# jsonargparse names a rejected nested option by its last component only.
_REJECTED_OPTION = re.compile(r"(?:Option '|unrecognized arguments: --)([\w.-]+)")
_MIN_SIMILARITY = 0.75


def find_rejected_flag(message: str, args: list[str]) -> str | None:
    """Return the flag among `args` that a parser's error `message` calls unknown, if there is one."""
    match = _REJECTED_OPTION.search(message)
    flags = (arg.partition("=")[0] for arg in args if arg.startswith("--"))
    return next((flag for flag in flags if match and f".{flag[2:]}".endswith(f".{match[1]}")), None)


def suggest_flag(rejected_flag: str, tree: OptionTree) -> str | None:
    """Return the least nested flag whose last component is nearest to that of `rejected_flag`."""
    parent_key, _, name = rejected_flag.removeprefix("--").rpartition(".")
    # An objective's unknown `alpha` is not a mistake for LoRA's.
    options = list(tree.list_nested(parent_key).values()) if "." in parent_key else tree.list_all()
    flags = {option.key.rpartition(".")[2]: option.flags[-1] for option in reversed(options) if option.flags}
    matches = get_close_matches(name, flags, n=1, cutoff=_MIN_SIMILARITY)
    # The flag itself is in the tree if a config, which the tree does not read, selected another class.
    return flags[matches[0]] if matches and flags[matches[0]] != rejected_flag else None

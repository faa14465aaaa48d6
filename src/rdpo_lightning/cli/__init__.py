"""The `rdpo` command."""

import gc
import sys
lazy from importlib.metadata import version

from ..errors import InputError
from .commands import HELP_FLAGS, format_overview, split_command


def main(args: list[str] | None = None) -> None:
    """Answer `--help`, `--version` and an unknown command before the slow imports, or run the command."""
    arguments = sys.argv[1:] if args is None else args
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    words = [argument for argument in arguments if argument not in HELP_FLAGS]
    if words in ([], ["study"]):
        print(format_overview(*words))
        return
    if words[0] == "--version":
        print(f"rdpo {version('rdpo-lightning')}")
        return
    if arguments[0] in HELP_FLAGS:
        arguments = [*words, "--help"]
    try:
        split_command(arguments)
    except InputError as error:
        sys.exit(f"rdpo: error: {error}")

    # Collecting garbage among the objects that the imports create would take over a second.
    gc.disable()
    from .dispatch import run_command

    if args is None:
        gc.set_threshold(100_000)  # transformers and peft are imported later.
    gc.enable()
    run_command(arguments)

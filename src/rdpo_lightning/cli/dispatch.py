"""Running the subcommand that the arguments name."""

import sys
import threading

from jsonargparse import capture_parser

from ..internals.jsonargparse import get_subcommand_parser
from ..parsing.aliases import accept_short_names
from ..parsing.error_messages import format_user_error
from ..parsing.lightning_cli import RdpoCLI
from ..parsing.option_tree import OptionTree
from ..parsing.suggestions import find_rejected_flag, suggest_flag
from ..storage.atomic import find_storage_full_message
from .audit import run_audit
from .clean import run_clean
from .commands import split_command
from .export import run_export
from .generate import run_generate
from .help_pages import find_help_key, format_command_help, format_nested_help
from .inspect import run_inspect
from .process import configure_process
from .study import build_comparison_parser, run_comparison, run_gridworld_study

_RUNNERS = {
    "audit": run_audit,
    "clean": run_clean,
    "export": run_export,
    "generate": run_generate,
    "inspect": run_inspect,
    "study compare": run_comparison,
    "study gridworld": run_gridworld_study,
}


def _print_thread_error(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer raises its error in the main thread too, which reports a full disk in one line."""
    if not find_storage_full_message(failure.exc_value):
        threading.__excepthook__(failure)


def build_option_tree(command: str, args: list[str]) -> OptionTree:
    """Return the options of the parser that the command would build."""
    if command == "study compare":
        return OptionTree(build_comparison_parser(), args)
    if command in _RUNNERS:
        return OptionTree(capture_parser(_RUNNERS[command], []), args)
    return OptionTree(get_subcommand_parser(capture_parser(RdpoCLI, [command]), command), args)


def _run_or_print_help(command: str, args: list[str]) -> None:
    help_key = find_help_key(args)
    if help_key:
        print(format_nested_help(command, help_key, build_option_tree(command, args)))
    elif help_key is not None:
        print(format_command_help(command, build_option_tree(command, args)))
    elif command in _RUNNERS:
        _RUNNERS[command](args)
    else:
        RdpoCLI([command, *args])


def run_command(args: list[str]) -> None:
    configure_process()
    threading.excepthook = _print_thread_error
    command, args = split_command(args)
    with accept_short_names():
        try:
            _run_or_print_help(command, args)
        except Exception as error:
            if not (message := format_user_error(error)):
                raise
            rejected_flag = find_rejected_flag(message, args)
            if rejected_flag and (flag := suggest_flag(rejected_flag, build_option_tree(command, args))):
                message += f"; did you mean {flag}?"
            sys.exit(f"rdpo: error: {message}")

"""One-line messages for errors caused by invalid input."""

import re

import torch
from jsonargparse import ArgumentError
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ..errors import DivergedError, InputError, WriteError, escape_control_characters, list_causes

# jsonargparse reports a failure once for each member of each union that it tried.
_UNION_BOILERPLATE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value type|.*'NoneType'>$|Problem with"
    r"|Expected a <class 'str'>$|Import path .* subclass of (RDPO|UnnamedObjective|GradientVariance)$"
    r"|Expected a path but .* either not accessible|Not of type Path: argument should be"
    r"|Given value: \[Namespace"
)


def format_user_error(error: BaseException) -> str | None:
    """Return the message for a user error, or None for a bug, which keeps its traceback."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, InputError):
        cause = cause.__cause__
    # On a full disk, the cleanup after a failed write can fail too, with an error that has no path.
    cause = cause or next((entry for entry in list_causes(error) if isinstance(entry, WriteError)), None)
    is_unknown_monitor = str(error).startswith("Early stopping conditioned on metric")
    if cause or is_unknown_monitor or isinstance(error, DivergedError | MisconfigurationException | OSError):
        return escape_control_characters(" ".join(str(cause or error).split()))
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory; lower --data.token_budget or --data.max_length"
    if isinstance(error, ArgumentError) or str(error).startswith("Does not validate against"):
        return escape_control_characters(_simplify_parser_message(str(error)))
    return None


def _simplify_parser_message(text: str) -> str:
    text = re.sub(r'Parser key "([^"]+)":', r"\1:\n", text)
    text = re.sub(r"Given value: (Namespace|NestedArg)\(.*", "", text)
    lines = (line.strip().removeprefix("- ") for line in text.splitlines())
    text = " ".join(dict.fromkeys(line for line in lines if line and not _UNION_BOILERPLATE.match(line)))
    text = re.sub(
        r"^(model|data): the following arguments are required: (\w+)$", r"--\1.\2 is required", text
    )
    return re.sub(r"<class '(\w+)'>", r"\1", text).replace("a typing.Literal", "one of ")

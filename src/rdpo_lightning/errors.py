"""Errors that the command line reports in one line, without a traceback."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, model or option that cannot be used. The message names the cause."""


class ColumnError(InputError):
    """The columns of a data set are ambiguous. Skipping the row would hide a missing mapping."""


class DivergedError(RuntimeError):
    """A loss, gradient or log-probability stopped being finite."""


class WriteError(OSError):
    """The storage is full. The message names the path that could not be written."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_minimum(name: str, value: float | None, minimum: float) -> None:
    """Raise unless `value` is None, or finite and at least `minimum`."""
    require(value is None or minimum <= value < math.inf, f"{name} must be at least {minimum}, got {value}")


def require_positive(name: str, value: float | None) -> None:
    """Raise unless `value` is None, or finite and above 0."""
    require(value is None or 0 < value < math.inf, f"{name} must be above 0, got {value}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")


def require_supported_format(name: object, version: int, max_version: int) -> None:
    """Raise if the stored item called `name` has a format that only a later release reads."""
    require(
        version <= max_version,
        f"{name} has format {version}, so it was written by a newer rdpo_lightning; "
        f"this version reads formats up to {max_version}",
    )


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prepend `location` to the message of an `InputError`, and keep its class."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{location}: {error}") from error


def list_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error`, the error that caused it or during whose handling it was raised, and so on."""
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def escape_control_characters(text: str) -> str:
    """Replace every unprintable character but the newline with its escape, so a terminal does not obey it."""
    return "".join(char if char == "\n" or char.isprintable() else repr(char)[1:-1] for char in text)

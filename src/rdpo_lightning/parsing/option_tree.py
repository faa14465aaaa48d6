"""The options that a parser accepts, including those that are nested in a class-valued option."""

import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from itertools import pairwise
from typing import Literal, get_args, get_origin

import jsonargparse
from lightning.pytorch import LightningDataModule, LightningModule

from ..errors import require
from ..internals.jsonargparse import find_subclass, list_typed_actions
from ..objectives import Objective
from ..uncertainty.base import Uncertainty
from .arguments import DEFAULT_CLASSES

_COMPONENT_CLASSES = (LightningModule, LightningDataModule, Objective, Uncertainty)


@dataclass(frozen=True)
class Option:
    """One argument of a parser.

    Attributes:
        key: Its dotted name, such as "model.lora.r".
        flags: Its spellings on the command line. A positional argument has none.
        annotation: Its type, which may be a union.
    """

    key: str
    flags: tuple[str, ...]
    description: str
    default: object
    is_required: bool
    annotation: object

    @property
    def choices(self) -> list[object]:
        """The allowed values, if the type is a `Literal` or an optional one."""
        members = [member for member in _flatten_type(self.annotation) if member is not type(None)]
        is_literal = all(get_origin(member) is Literal for member in members)
        return [value for member in members for value in get_args(member)] if is_literal else []

    @property
    def classes(self) -> tuple[type, ...]:
        """The classes in its type, except for the standard library's."""
        return tuple(
            member
            for member in _flatten_type(self.annotation)
            if isinstance(member, type) and member.__module__.partition(".")[0] not in sys.stdlib_module_names
        )

    @property
    def default_class(self) -> type | None:
        """The class whose arguments `--KEY.NAME` sets, if no class is named."""
        classes = [cls for cls in self.classes if is_dataclass(cls) or issubclass(cls, _COMPONENT_CLASSES)]
        return DEFAULT_CLASSES.get(self.key, classes[0]) if classes else None


def _flatten_type(annotation: object) -> Iterator[object]:
    """Yield the members of unions and the items of containers, through type aliases."""
    annotation = getattr(annotation, "__value__", annotation)
    if get_args(annotation) and get_origin(annotation) is not Literal:
        for member in get_args(annotation):
            yield from _flatten_type(member)
    else:
        yield annotation


def list_parser_options(parser: ArgumentParser) -> dict[str, Option]:
    """Return the parser's visible options by key, without those that are nested in a class-valued one."""
    return {
        action.dest: Option(
            action.dest,
            tuple(flag for flag in action.option_strings if not {"+", ":"} & set(flag)),
            (action.help or "").replace("%%", "%"),
            action.default,
            action.required,
            annotation,
        )
        for action, annotation in list_typed_actions(parser)
        if action.help != SUPPRESS
    }


def list_class_options(component_class: type, key: str) -> dict[str, Option]:
    """Return the options for a class's constructor, which its docstring describes."""
    parser = jsonargparse.ArgumentParser()
    parser.add_class_arguments(component_class, key, fail_untyped=False)
    return list_parser_options(parser)


class OptionTree:
    """A command's options, with the classes that its arguments select, as `--model sft` does.

    Short names are resolved only inside `accept_short_names`.
    """

    def __init__(self, parser: ArgumentParser, args: list[str]) -> None:
        self.top_level = list_parser_options(parser)
        tokens = [token for arg in args for token in (arg.split("=", 1) if arg.startswith("--") else [arg])]
        self._values = {
            flag.removeprefix("--").removesuffix("+"): value
            for flag, value in pairwise(tokens)
            if flag.startswith("--") and not value.startswith("-")
        }
        self._nested: dict[str, dict[str, Option]] = {}

    def find_option(self, key: str) -> Option | None:
        parent_key = key.rpartition(".")[0]
        return self.top_level.get(key) or (self.list_nested(parent_key).get(key) if parent_key else None)

    def find_named_class(self, option: Option) -> type | None:
        """Return the class of `--KEY.help NAME`, or else of `--KEY NAME` unless that NAME is a config."""
        if name := self._values.get(f"{option.key}.help"):
            named_class = find_subclass(option.classes, name)
            require(named_class, f"--{option.key} does not accept {name!r}; see --{option.key}.help")
            return named_class
        name = self._values.get(option.key)
        return find_subclass(option.classes, name) if name else None

    def list_nested(self, key: str) -> dict[str, Option]:
        """Return the options `--KEY.NAME`."""
        if key not in self._nested:
            if option := self.find_option(key):
                component_class = self.find_named_class(option) or option.default_class
                self._nested[key] = list_class_options(component_class, key) if component_class else {}
            else:  # The parser may have a fixed class's options, as it has the Trainer's.
                self._nested[key] = {
                    name: member for name, member in self.top_level.items() if name.startswith(f"{key}.")
                }
        return self._nested[key]

    def list_all(self) -> list[Option]:
        """Return every option, the least nested first."""
        options = list(self.top_level.values())
        for option in options:  # The list grows.
            options += self.list_nested(option.key).values()
        return sorted(options, key=lambda option: option.key.count("."))

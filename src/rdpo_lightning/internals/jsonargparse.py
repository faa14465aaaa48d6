"""jsonargparse's private API. It has no hook for aliases or for parsing a value, and no list of options."""

from argparse import Action, ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jsonargparse import _actions, _typehints, _util

_resolve_class_path = _typehints.resolve_class_path_by_name
_parse_value = _typehints.parse_value_or_config


@contextmanager
def extend_parsing(class_aliases: Mapping[str, type]) -> Iterator[None]:
    """Accept these aliases in place of class paths, and parse each option's value only once."""

    def resolve_class_path(base_class: type, name: str) -> str:
        return _resolve_class_path(
            base_class, class_aliases[name].__name__ if name in class_aliases else name
        )

    originals = _typehints.resolve_class_path_by_name, _typehints.parse_value_or_config
    _typehints.resolve_class_path_by_name = resolve_class_path  # type: ignore[assignment]
    _typehints.parse_value_or_config = _parse_value_once
    try:
        yield
    finally:
        _typehints.resolve_class_path_by_name, _typehints.parse_value_or_config = originals


def _parse_value_once(value: object, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    # The original parses a value at each level of --a.b.c and formats it again, which turns null into "None".
    is_nested = isinstance(value, _typehints.NestedArg) and value.key not in ("init_args", "dict_kwargs")
    is_yaml_comment = isinstance(value, str) and value.lstrip().startswith("#")
    return (value, None) if is_nested or is_yaml_comment else _parse_value(value, *args, **kwargs)


def list_typed_actions(parser: ArgumentParser) -> list[tuple[Action, object]]:
    """Return each argument and its type, except for the help flags and those that load a group's config."""
    excluded = (_actions._ActionHelpClassPath, _actions._ActionConfigLoad)
    return [
        (action, getattr(action, "_typehint", action.type))
        for action in parser._actions
        if action.dest != "help" and not isinstance(action, excluded)
    ]


def get_subcommand_parser(parser: Any, name: str) -> ArgumentParser:
    return parser._subcommands_action._name_parser_map[name]


def find_subclass(base_classes: tuple[type, ...], name: str) -> type | None:
    """Return the class that a parser would take `name` for: an alias, a class name or a class path."""
    try:
        value = _util.import_object(_typehints.resolve_class_path_by_name(base_classes, name))  # type: ignore[arg-type]
    except ImportError, AttributeError, ValueError:
        return None
    return value if isinstance(value, type) and issubclass(value, base_classes) else None

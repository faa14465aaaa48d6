"""`rdpo COMMAND --help` and `rdpo COMMAND --KEY.help`. Options are described by docstrings and parsers."""

import inspect
import json
import re
from argparse import SUPPRESS
from collections.abc import Mapping
from dataclasses import replace

from ..errors import require
from ..objectives import OBJECTIVES, Objective
from ..parsing.option_tree import Option, OptionTree
from ..uncertainty.base import Uncertainty
from ..uncertainty.registry import ESTIMATORS
from .commands import COMMANDS, HELP_FLAGS
from .layout import format_sections, wrap_text
from .library_options import HIDDEN_OPTIONS, LIBRARY_DESCRIPTIONS

_GROUPS = {"model": "Model options", "data": "Data options", "trainer": "Trainer options"}
_REGISTRIES: dict[type, tuple[str, Mapping[str, type]]] = {
    Objective: ("Objectives", OBJECTIVES),
    Uncertainty: ("Estimators", ESTIMATORS),
}
_NOTATION = (
    "Here h⁺ and h⁻ are the log-ratios of policy to reference for the chosen and the rejected completion, "
    "D is h⁺ − h⁻, z = βD is the margin, ℓ(z) = −log σ(z) is the DPO loss, and κ is an uncertainty."
)


def find_help_key(args: list[str]) -> str | None:
    """Return KEY for the last `--KEY.help`, "" for `--help`, and None if no help is requested."""
    keys = [match[1] for arg in args if (match := re.fullmatch(r"--([\w.]+)\.help(=.*)?", arg))]
    if keys:
        return keys[-1]
    return "" if any(arg in HELP_FLAGS for arg in args) else None


def format_command_help(name: str, tree: OptionTree) -> str:
    """Return the usage, examples and common options of a command, and the ways to see the other options."""
    command = COMMANDS[name]
    groups = [group for group in _GROUPS if tree.list_nested(group)]
    ungrouped_options = [
        option
        for key, option in tree.top_level.items()
        if key.partition(".")[0] not in _GROUPS and key not in HIDDEN_OPTIONS
    ]
    ungrouped_options.sort(key=lambda option: option.key in ("config", "print_config"))
    common_options = [
        # A nested default, such as LoRA's rank, applies only once another option has enabled its class.
        replace(option, default=None) if key.count(".") > 1 else option
        for key in command.common_options.split()
        if (option := tree.find_option(key))
    ]
    sections = {
        title: [option for option in common_options if option.key.partition(".")[0] == group]
        for group, title in _GROUPS.items()
    }
    if "trainer" in groups:
        sections["Other options"] = ungrouped_options
    else:
        sections = {"Options": ungrouped_options} | sections
    rows = {title: _describe_options(options, tree) for title, options in sections.items()}
    rows["More help"] = {
        f"--{group}.help": f"List every {group} option."
        for group in groups
        if not tree.list_nested(group).keys() <= set(command.common_options.split())
    }
    if name == "fit" and tree.find_option("model.objective"):
        rows["More help"] |= {
            "--model.objective.help": "List the objectives. Add a name, such as cdpo, for its options.",
            "--model.uncertainty.help": "List the estimators. Add a name, such as style, for its options.",
        }
    return "\n\n".join(
        [
            f"Usage: rdpo {name} {command.usage} [OPTIONS]",
            wrap_text(f"{command.summary} {command.details}"),
            "\n".join(["Examples:", *(f"  rdpo {name} {example}" for example in command.examples)]),
            format_sections(rows),
        ]
    )


def format_nested_help(name: str, key: str, tree: OptionTree) -> str:
    """Return the options `--KEY.NAME`, or the choices for an objective or an estimator that is not named."""
    option = tree.find_option(key)
    require(option or tree.list_nested(key), f"`rdpo {name}` has no option --{key}")
    named_class = tree.find_named_class(option) if option else None
    if option and not named_class:
        for base_class, (title, registry) in _REGISTRIES.items():
            if base_class in option.classes:
                summaries = {short_name: _summarize_class(cls) for short_name, cls in registry.items()}
                next_step = f"Run `rdpo {name} --{key}.help NAME` to list the options of one of these."
                return f"{format_sections({title: summaries})}\n\n{wrap_text(f'{_NOTATION} {next_step}')}"
    component_class = named_class or (option.default_class if option else None)
    require(
        component_class or not option,
        f"--{key} has no nested options; if it takes a class, pass --{key}.help CLASS",
    )
    options = list(tree.list_nested(key).values())
    title = f"Options of {component_class.__name__}" if component_class else "Options"
    text = format_sections({title: _describe_options(options, tree)})
    if component_class and issubclass(component_class, tuple(_REGISTRIES)):
        return f"{wrap_text(_summarize_class(component_class))}\n\n{wrap_text(_NOTATION)}\n\n{text}"
    return text or f"--{key} has no options."


def _describe_options(options: list[Option], tree: OptionTree) -> dict[str, str]:
    return {
        ", ".join(option.flags) or option.key.upper(): _describe_option(option, tree)
        for option in options
        if not option.description.startswith("In Python")
    }


def _describe_option(option: Option, tree: OptionTree) -> str:
    if option.key in LIBRARY_DESCRIPTIONS:
        return LIBRARY_DESCRIPTIONS[option.key]
    prefix = option.key[: option.key.rfind(".") + 1]

    def format_name(match: re.Match[str]) -> str:
        """A docstring names the other arguments as Python does."""
        keys = [key for key in (prefix + match[1], match[1]) if key != option.key and tree.find_option(key)]
        return f"--{keys[0]}" if keys else match[0]

    text = _remove_markup(option.description).partition(" In Python")[0]
    sentences = [re.sub(r"`(\w+)`", format_name, text)]
    if any(not re.search(rf"\b{re.escape(str(choice))}\b", text) for choice in option.choices):
        sentences.append(f"The choices are {_join_values(option.choices)}.")
    if option.is_required:
        sentences.append("This option is required.")
    elif option.default not in (None, SUPPRESS, [], ()):
        sentences.append(f"The default is {_format_value(option.default)}.")
    if option.default_class and not any(base_class in option.classes for base_class in _REGISTRIES):
        sentences.append(f"See --{option.key}.help.")
    return " ".join(filter(None, sentences))


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _join_values(values: list[object]) -> str:
    *others, last = map(_format_value, values)
    return f"{', '.join(others)} and {last}" if others else last


def _summarize_class(component_class: type) -> str:
    return _remove_markup(inspect.getdoc(component_class) or "")


def _remove_markup(docstring: str) -> str:
    """Return the first paragraph on one line, without Sphinx's markup and Lightning's note on the default."""
    text = " ".join(docstring.partition("\n\n")[0].split())
    text = re.sub(r":\w+:`~?(?:[\w.]+\.)?([^`]+)`", r"`\1`", text).replace("``", "`")
    return re.sub(r" ?Default: `.*", "", text)

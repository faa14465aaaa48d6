"""Parsing the `--model` and `--data` options, which several commands share."""

from typing import Any

from jsonargparse import SUPPRESS, Namespace
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningArgumentParser

from ..configs import locate
from ..datamodules.preference import PreferenceDataModule
from ..modules.base import PairModule
from ..modules.preference import PreferenceModule
from .aliases import accept_short_names

DEFAULT_CLASSES: dict[str, type] = {"model": PreferenceModule, "data": PreferenceDataModule}


def expand_arguments(args: list[str]) -> list[str]:
    """Return a subcommand's arguments, with the default classes named and the shipped configs located."""
    # As parser defaults, these classes' settings would be passed to any class that replaced them.
    class_options = [f"--{key}={default.__name__}" for key, default in DEFAULT_CLASSES.items()]
    tokens = [
        token for arg in args for token in (arg.split("=", 1) if arg.startswith("--config=") else [arg])
    ]
    located = [
        str(locate(token)) if option in ("-c", "--config") else token
        for option, token in zip(["", *tokens], tokens, strict=False)
    ]
    return [*class_options, *located]


def build_component_parser(command: str) -> LightningArgumentParser:
    """Return a parser that takes the options and configs of `rdpo fit`, for a command without a Trainer."""
    parser = LightningArgumentParser(prog=f"rdpo {command}", exit_on_error=False)
    parser.add_argument("-c", "--config", action="config")
    parser.add_lightning_class_args(PairModule, "model", subclass_mode=True)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
    for unused_name in ("trainer", "seed_everything", "ckpt_path", "weights_only"):
        parser.add_argument(f"--{unused_name}", type=Any, help=SUPPRESS)
    return parser


def instantiate_components(parser: LightningArgumentParser, args: list[str]) -> Namespace:
    """Return the parsed options, with `model` and `data` instantiated. No parameters are loaded."""
    with accept_short_names():
        config = parser.parse_args(expand_arguments(args))
        config.trainer = None
        return parser.instantiate_classes(config)

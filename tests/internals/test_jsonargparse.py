"""The private API of jsonargparse that this package relies on."""

import pytest
from jsonargparse import ArgumentError, ArgumentParser

from rdpo_lightning import Uncertainty
from rdpo_lightning.internals.jsonargparse import (
    extend_parsing,
    find_subclass,
    get_subcommand_parser,
    list_typed_actions,
)
from rdpo_lightning.modules.preference import PreferenceModule
from rdpo_lightning.uncertainty.label_noise import LabelNoise

ALIASES = {"noise": LabelNoise}


def parse_option(option_type, *args):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--option", type=option_type)
    return parser.parse_args(list(args)).option


def test_class_alias_resolves_only_inside_context():
    with extend_parsing(ALIASES):
        assert parse_option(Uncertainty, "--option=noise").class_path.endswith(".LabelNoise")
        assert parse_option(Uncertainty, "--option=LabelNoise").class_path.endswith(".LabelNoise")
    with pytest.raises(ArgumentError, match="noise"):
        parse_option(Uncertainty, "--option=noise")


@pytest.mark.parametrize(("text", "expected"), [("null", None), ("# Title", "# Title")])
def test_nested_value_is_parsed_once(text, expected):
    args = ["--option=PreferenceModule", "--option.policy=name", "--option.uncertainty=noise"]
    with extend_parsing(ALIASES):
        config = parse_option(PreferenceModule, *args, f"--option.uncertainty.encoder={text}")
    assert config.init_args.uncertainty.init_args.encoder == expected


def test_subclass_is_found_by_alias_name_and_path():
    with extend_parsing(ALIASES):
        for name in ("noise", "LabelNoise", "rdpo_lightning.LabelNoise"):
            assert find_subclass((Uncertainty,), name) is LabelNoise
        for name in ("unknown", "model.yaml", "rdpo_lightning.Lora"):
            assert find_subclass((Uncertainty,), name) is None


def test_subcommand_actions_have_types_and_omit_help_flags():
    parser, subparser = ArgumentParser(), ArgumentParser()
    subparser.add_argument("--option", type=Uncertainty | None)
    parser.add_subcommands().add_subcommand("fit", subparser)
    actions = list_typed_actions(get_subcommand_parser(parser, "fit"))
    assert [(action.dest, annotation) for action, annotation in actions] == [("option", Uncertainty | None)]

"""Style features of decoded completions."""

from dataclasses import replace

import numpy as np
import pytest
from support.models import make_tokenizer
from support.tokenization import tokenize_triples

from rdpo_lightning import InputError
from rdpo_lightning.data import style_features
from rdpo_lightning.data.style_features import STYLE_NAMES, StyleFeatures

MARKUP_NAMES = ["lists", "headers", "bold", "emoji"]


def compute_differences(pairs, names, patterns=(), **data_options):
    tokenizer = make_tokenizer()
    triples = [(f"Question {index}:", *pair) for index, pair in enumerate(pairs)]
    split = tokenize_triples(tokenizer, triples, **data_options).split
    return StyleFeatures(names, patterns, "--style").compute_differences(split, tokenizer)


def test_markup_is_detected_outside_fenced_code():
    expected_names = {
        " Steps:\n- one\n- two": ["lists"],
        " 1. one": ["lists"],
        " ## Title\n**very** good 🎉": ["headers", "bold", "emoji"],
        " Done ✅": ["emoji"],
        " -1 is 2 ** 3 ** 4, #1 and 3.5 © 猫": [],
        " ```\n# comment\n- a**b**c\n```": [],
    }
    differences = compute_differences([(text, " plain") for text in expected_names], MARKUP_NAMES)
    assert differences.tolist() == [
        [name in names for name in MARKUP_NAMES] for names in expected_names.values()
    ]


@pytest.mark.parametrize("template", ["plain", "inst"])
def test_length_and_patterns_exclude_prompt_and_template(template, monkeypatch):
    monkeypatch.setattr(style_features, "_COMPLETIONS_PER_BATCH", 2)
    pairs = [(" Yes, sir", " 猫猫"), (" 猫猫", " Yes!"), (" a, b", " Yes, sir")]
    differences = compute_differences(pairs, ["length"], [",", "^Yes", "Question|INST"], template=template)
    assert differences.dtype == np.float64
    assert differences.tolist() == [[2, 1, 1, 0], [-1, 0, -1, 0], [-1, 0, -1, 0]]


def test_position_keeps_its_column_and_needs_no_decoding():
    tokenizer = make_tokenizer()
    split = tokenize_triples(tokenizer, [(f"{index}:", " abcd", " ab") for index in range(3)]).split
    split = replace(split, examples=split.examples.copy())
    split.examples["position"] = [1, -1, 0]
    features = StyleFeatures(["position", "length"], [], "--style")
    assert features.compute_differences(split, tokenizer).tolist() == [[1, 1], [-1, 1], [0, 1]]
    assert StyleFeatures(["position"], [], "--style").compute_differences(split, None).shape == (3, 1)
    assert features.compute_differences(split.select(slice(0)), tokenizer).shape == (0, 2)


def test_labels_and_units_follow_columns():
    features = StyleFeatures([*STYLE_NAMES, "length"], [",", ","], "--style")
    assert features.labels == [*STYLE_NAMES, ","]
    assert (features.units[0], features.units[6:]) == ("twice the characters", ["a match of ','"])


def test_invalid_features_name_option():
    with pytest.raises(InputError, match=r"--style must be one of length, .* got 'size'"):
        StyleFeatures(["size"], [], "--style")
    with pytest.raises(InputError, match=r"--style '\(' is not a regular expression"):
        StyleFeatures([], ["("], "--style")

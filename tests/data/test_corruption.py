"""Label flips and thinning."""

import json
from pathlib import Path

import pytest
import torch
from support.models import flatten_trainable_parameters, make_tokenizer
from support.rows import make_rows, write_rows
from support.tokenization import tokenize_triples
from support.training import tokenize_dataset

from rdpo_lightning import Columns, Corruption, InputError

DATA_PATH = Path("data.jsonl")
DPO_OPTIONS = {"objective": "dpo"}


def test_flips_are_seeded_and_recorded_and_exclude_held_out_pairs(fit_module):
    def fit_with_corruption(corruption, rows=None):
        return fit_module(
            DPO_OPTIONS,
            {
                "path": write_rows(DATA_PATH, rows or make_rows(40)),
                "val_fraction": 0.5,
                "corruption": corruption,
            },
        )

    clean, module = fit_with_corruption(None), fit_with_corruption(Corruption(flip_rate=0.3))
    frame = module.data.frame()
    flipped_rows = frame.row[frame.flipped].tolist()
    changes = [json.loads(line) for line in Path("corruption.jsonl").read_text().splitlines()]
    assert len(flipped_rows) == 6 and changes == [
        {"row": row, "responses": [0, 1], "change": "flipped"} for row in flipped_rows
    ]
    assert module.data.splits["val"].content_hash == clean.data.splits["val"].content_hash
    swapped_rows = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if index in flipped_rows else row
        for index, row in enumerate(make_rows(40))
    ]
    assert torch.equal(
        flatten_trainable_parameters(module),
        flatten_trainable_parameters(fit_with_corruption(None, swapped_rows)),
    )
    assert fit_with_corruption(Corruption(flip_rate=0.3, seed=1)).data.changes != module.data.changes


def test_targeted_flips_and_thinning(policy):
    rows = [row | {"topic": "abcd"[index % 4]} for index, row in enumerate(make_rows(96))]
    dataset = tokenize_dataset(policy, rows, columns=Columns(group="topic"))

    def build_corrupted_frame(**options):
        return dataset.build_frame(
            Corruption(**options).apply(dataset.split, dataset.group_names, make_tokenizer())[0]
        )

    frame = build_corrupted_frame(flip_rate=1, flip_groups=["b"])
    assert (frame.flipped == (frame.group == "b")).all()
    frame = build_corrupted_frame(flip_rate=1, flip_where="shorter")
    assert frame.flipped.any() and (frame.tokens_chosen >= frame.tokens_rejected).all()
    assert build_corrupted_frame(thin=1).group.value_counts().tolist() == [24, 12, 8, 6]
    for options, cause in [
        ({"flip_rate": 1, "flip_groups": ["e"]}, "among"),
        ({"thin": 1, "thin_by": "prompt"}, "several"),
    ]:
        with pytest.raises(InputError, match=cause):
            build_corrupted_frame(**options)


def test_flips_target_pattern_or_rare_completion(policy):
    rows = [{"prompt": f"{index}:", "chosen": " the cat", "rejected": " the dog"} for index in range(10)]
    rows[1]["rejected"] = rows[2]["rejected"] = " ZQ, J"
    rows[2]["chosen"] = " XV, K"
    dataset = tokenize_dataset(policy, rows)
    for options in ({"flip_toward": r"[A-Z], "}, {"flip_where": "rare"}):
        _, changes = Corruption(flip_rate=1, **options).apply(dataset.split, [], make_tokenizer())
        assert [change["row"] for change in changes] == [1]
    with pytest.raises(InputError, match="not a regular expression"):
        Corruption(flip_rate=1, flip_toward="(")


def test_fewer_characters_counts_characters_instead_of_tokens():
    texts = [(" 猫猫猫", " the cat"), (" the dog", " 犬犬犬"), (" the", " 猫猫猫")]
    dataset = tokenize_triples(make_tokenizer(), [("Name:", *pair) for pair in texts])
    for flip_where, expected_rows in [("fewer_characters", [0]), ("shorter", [1, 2])]:
        _, changes = Corruption(flip_rate=1, flip_where=flip_where).apply(dataset.split, [], make_tokenizer())
        assert [change["row"] for change in changes] == expected_rows

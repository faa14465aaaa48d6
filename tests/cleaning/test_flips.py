"""A flip in each layout's own terms."""

from itertools import product
from pathlib import Path

import pytest
from support.cleaning import apply_decisions, flip_by_threshold, list_pairs
from support.records import HH_TURN, NO, USER, YES, build_label_studio_task, read_train_records
from support.rows import write_rows

from rdpo_lightning import Columns, InputError

PAIR = {"prompt": "q", "chosen": "y", "rejected": "n"}
FLIPPED = {"chosen": "n", "rejected": "y"}
AB = {"prompt": "q", "response_a": "y", "response_b": "n"}
LIST = {"prompt": "q", "responses": ["y", "n"]}
RANKED = {"prompt": "q", "responses": ["x", "y", "z"]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
# A record, the fields that a flip changes, and the column options.
CASES = {
    "paired columns": (
        PAIR | {"Chosen Model": "m", "Rejected Model": "k", "meta": {"score_chosen": 2, "score_rejected": 1}},
        FLIPPED
        | {"Chosen Model": "k", "Rejected Model": "m", "meta": {"score_chosen": 1, "score_rejected": 2}},
        {},
    ),
    "mapped numbers": (
        PAIR | {"j": [1, None], "chosen_k": 3, "rejected_k": 4, "u": 5, "v": 6},
        FLIPPED | {"j": [None, 1], "chosen_k": 4, "rejected_k": 3, "u": 6, "v": 5},
        {"judge_scores": "j", "kappa": ["chosen_k", "rejected_k"], "scores": ["u", "v"]},
    ),
    "mapped pair": (
        {"prompt": "q", "good": "y", "bad": "n", "good_id": 1, "bad_id": 2},
        {"good": "n", "bad": "y", "good_id": 2, "bad_id": 1},
        {"chosen": "good", "rejected": "bad"},
    ),
    "nested pair": (
        {"prompt": "q", "x": {"text": "y", "model": 1}, "z": {"text": "n", "model": 2}},
        {"x": {"text": "n", "model": 2}, "z": {"text": "y", "model": 1}},
        {"chosen": "x.text", "rejected": "z.text"},
    ),
    "HH": (
        {"chosen": HH_TURN + " y", "rejected": HH_TURN + " n"},
        {"chosen": HH_TURN + " n", "rejected": HH_TURN + " y"},
        {},
    ),
    "UltraFeedback": (
        {"prompt": "q", "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]},
        {"chosen": [USER, NO], "rejected": [USER, YES], "messages": [USER, NO]},
        {},
    ),
    "OpenAI": (
        {"input": {"messages": [USER]}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"preferred_output": [NO], "non_preferred_output": [YES]},
        {},
    ),
    "Fireworks": (
        {"chosen": {"messages": [USER, YES], "tools": TOOLS}, "rejected": {"messages": [USER, NO]}},
        {"chosen": {"messages": [USER, NO], "tools": TOOLS}, "rejected": {"messages": [USER, YES]}},
        {},
    ),
    "ms-swift": (
        {"messages": [USER, YES], "rejected_response": "n"},
        {"messages": [USER, NO], "rejected_response": "y"},
        {},
    ),
    "letter": (AB | {"winner": "A"}, {"winner": "B"}, {}),
    "phrase": (AB | {"winner": "Model A is better"}, {"winner": "Model B is better"}, {}),
    "position": (AB | {"winner": "left"}, {"winner": "right"}, {}),
    "column name": (
        {"prompt": "q", "Text1": "y", "Text2": "n", "winner": "Text1"},
        {"winner": "Text2"},
        {},
    ),
    "text": (AB | {"winner": "y"}, {"winner": "n"}, {}),
    "number": (AB | {"label": 0}, {"label": 1}, {"winner": "label", "labels": [0, 1]}),
    "boolean": (AB | {"a_won": True}, {"a_won": False}, {"winner": "a_won", "labels": [True, False]}),
    "scale": (AB | {"grade": 2}, {"grade": 6}, {"winner": "grade", "scale": [1, 7]}),
    "SHP": (
        {"history": "q", "human_ref_A": "y", "human_ref_B": "n", "labels": 1, "score_A": 9, "score_B": 2},
        {"labels": 0},
        {},
    ),
    "Kaggle Arena": (
        AB | {"winner_model_a": 1, "winner_model_b": 0, "winner_tie": 0},
        {"winner_model_a": 0, "winner_model_b": 1},
        {},
    ),
    "scores": (AB | {"score_a": 4.5, "score_b": 1}, {"score_a": 1, "score_b": 4.5}, {}),
    "ranks": (LIST | {"ranks": "[1,2]"}, {"ranks": "[2,1]"}, {}),
    "votes": (AB | {"votes": [3, 1]}, {"votes": [1, 3]}, {"votes": "votes"}),
    "scored items": (
        {"prompt": "q", "answers": [{"text": "y", "rank": 1}, {"text": "n", "rank": 2}]},
        {"answers": [{"text": "y", "rank": 2}, {"text": "n", "rank": 1}]},
        {},
    ),
    "best first": (LIST | {"models": ["m", "k"]}, {"responses": ["n", "y"], "models": ["k", "m"]}, {}),
    "Label Studio": (
        build_label_studio_task("left", "left", "right"),
        build_label_studio_task("right", "right", "left"),
        {},
    ),
}


@pytest.mark.parametrize(("record", "changes", "options"), CASES.values(), ids=CASES)
def test_flip_uses_layout_terms_and_is_its_own_inverse(record, changes, options):
    path, columns = write_rows(Path("a.jsonl"), [record]), Columns(**options)
    flipped = flip_by_threshold(path, [True], columns)
    assert read_train_records(flipped) == [record | changes]
    assert flip_by_threshold(flipped, [True], columns).read_bytes() == Path(path).read_bytes()
    assert list_pairs(apply_decisions(path, ["flip"], columns), columns)[0]["reviewed"]


def test_flip_uses_spelling_of_other_rows():
    path = write_rows(Path("a.jsonl"), [AB | {"winner": "Mine"}, AB | {"winner": "THEIRS"}])
    flipped = flip_by_threshold(path, [True, True], Columns(winner="winner", labels=["mine", "theirs"]))
    assert [record["winner"] for record in read_train_records(flipped)] == ["THEIRS", "Mine"]


@pytest.mark.parametrize("verdict", [{"scores": [5, 9, 1]}, {"ranks": [3, 1, 2]}, {}])
def test_ranked_row_takes_every_acyclic_set_of_flips(verdict):
    path = write_rows(Path("a.jsonl"), [RANKED | verdict])
    original_hashes = [pair["pair_hash"] for pair in list_pairs(path)]
    for flags in product([False, True], repeat=3):
        if flags in [(False, True, False), (True, False, True)]:  # A cycle.
            with pytest.raises(InputError, match=r"a.jsonl, line 1 compares 3 responses, and cannot flip \["):
                flip_by_threshold(path, flags)
            continue
        hashes = {pair["pair_hash"] for pair in list_pairs(flip_by_threshold(path, flags))}
        assert tuple(pair_hash not in hashes for pair_hash in original_hashes) == flags


def test_ranked_row_marks_only_reviewed_pairs():
    path = apply_decisions(write_rows(Path("a.jsonl"), [RANKED]), ["flip", "keep", None])
    assert read_train_records(path) == [
        RANKED | {"responses": ["y", "x", "z"], "reviewed": "[[0, 1], [1, 2]]"}
    ]
    assert [pair["reviewed"] for pair in list_pairs(path)] == [True, False, True]


def test_conflict_policy_decides_partly_dropped_row():
    path = write_rows(Path("a.jsonl"), [RANKED, RANKED, LIST])
    actions = ["drop", None, None, "drop", "drop", "drop", None]
    with pytest.raises(InputError, match=r"line 1 .* cannot drop \[0, 1\] .* --on_conflict"):
        apply_decisions(path, actions)
    assert read_train_records(apply_decisions(path, actions, on_conflict="skip")) == [RANKED, LIST]
    assert read_train_records(apply_decisions(path, actions, on_conflict="drop")) == [LIST]

"""Raters, ids, reviews, judge scores, positions and ties, from a record to a split."""

from pathlib import Path

import numpy as np
import pytest
from support.records import build_label_studio_task, parse_last_row
from support.rows import write_rows
from support.training import tokenize_dataset

from rdpo_lightning import Columns, InputError, Source

PAIR = {"prompt": "q", "chosen": "yes", "rejected": "no"}
SIDE_BY_SIDE = {"prompt": "q", "response_a": "yes", "response_b": "no"}
RANKED = {"prompt": "q", "responses": ["yes", "no", "red"]}
VOTES = [
    SIDE_BY_SIDE | {"winner": "a", "rater": "ann", "judge": [2, 1]},
    SIDE_BY_SIDE | {"winner": "tie", "rater": "bob", "response_b": "red"},
    SIDE_BY_SIDE | {"winner": "b", "rater": None, "reviewed": True, "judge": [None, 3]},
]


@pytest.mark.parametrize("record", [PAIR, SIDE_BY_SIDE | {"winner": "a"}, RANKED])
@pytest.mark.parametrize("rater_name", ["rater", "Annotator ID", "WorkerId"])
def test_metadata_columns_are_recognized_by_name(record, rater_name):
    row = parse_last_row(record | {rater_name: 7.0, "id": "007", "Reviewed": "TRUE"})
    assert (row.rater, row.id, row.is_reviewed, row.unused_columns) == ("7", "007", True, [])


def test_label_studio_gives_task_id_and_single_rater():
    task = build_label_studio_task("left")
    task["annotations"][0]["completed_by"] = 4
    row = parse_last_row(task)
    assert (row.id, row.rater) == (1, "4")
    assert parse_last_row(build_label_studio_task("left", "left")).rater is None


@pytest.mark.parametrize("option", ["rater", "reviewed"])
def test_only_mapped_column_rejects_other_values(option):
    record = PAIR | {option: {"by": ["ann", "bob"]}}
    row = parse_last_row(record)
    assert row.rater is None and not row.is_reviewed
    with pytest.raises(InputError, match=f"'{option}' must"):
        parse_last_row(record, **{option: option})


def test_judge_scores_never_set_label():
    row = parse_last_row(RANKED | {"scores": [1, 2, 3]}, judge_scores="scores")
    assert row.judge_scores == [1, 2, 3] and row.list_comparisons("extremes") == [(0, 2)]
    names = ["score_a", "score_b"]
    with pytest.raises(InputError, match="cannot tell which column"):
        parse_last_row(SIDE_BY_SIDE | {"score_a": 1, "score_b": 2}, judge_scores=names)
    with pytest.raises(InputError, match="has 3 responses, but 2 values in 'judge'"):
        parse_last_row(RANKED | {"judge": [1, 2]}, judge_scores="judge")


def test_prompt_can_be_id():
    row = parse_last_row(PAIR, id="prompt")
    assert row.prompt == row.id == "q"


def test_pair_hash_depends_on_texts_and_order_only():
    row, other = parse_last_row(PAIR), parse_last_row(SIDE_BY_SIDE | {"winner": "b", "id": 3})
    assert row.hash_pair(0, 1) == other.hash_pair(0, 1) != row.hash_pair(1, 0)
    assert row.hash_pair(0, 1) != parse_last_row(PAIR | {"prompt": "r"}).hash_pair(0, 1)


def test_split_has_metadata_and_ties(policy):
    dataset = tokenize_dataset(policy, VOTES, columns=Columns(judge_scores="judge"))
    split = dataset.split
    assert dataset.dropped == {"tie": 1} and split.rater_names == ("ann", "bob")
    fields = ["row", "rater", "reviewed", "is_ranked", "position"]
    assert split.examples[fields].tolist() == [(0, 0, False, False, 1), (2, -1, True, False, -1)]
    assert split.select(slice(0)).ties[fields].tolist() == [(1, 1, False, False, 1)]
    np.testing.assert_equal(split.get_completion_field("judge_score"), [[2, 1], [3, np.nan]])
    is_shared = split.completions["hash"][split.ties["completions"][0]] == split.completions["hash"][:2]
    assert is_shared.tolist() == [True, False]
    assert split.flip_labels(np.array([0])).examples["position"].tolist() == [-1, -1]


def test_tie_that_cannot_be_encoded_is_no_error(policy):
    tools = [{"type": "function", "function": {"name": "f"}}]
    dataset = tokenize_dataset(policy, [VOTES[0], VOTES[1] | {"tools": tools}], template="plain")
    assert dataset.dropped == {"tie": 1} and len(dataset.split.ties) == 0


def test_mapped_column_without_values_is_reported(policy, caplog):
    tokenize_dataset(policy, VOTES, columns=Columns(rater="ratr", judge_scores="judge"))
    assert "names 'ratr', but no row" in caplog.text and "names 'judge'" not in caplog.text


def test_mixture_keeps_metadata_and_separates_raters(policy):
    write_rows(Path("votes.jsonl"), VOTES)
    write_rows(Path("ranked.jsonl"), [RANKED | {"scores": [2, 1, 1], "rater": "ann", "reviewed": [[2, 0]]}])
    mixture = [Source("votes.jsonl", name="votes"), Source("ranked.jsonl", name="ranked")]
    split = tokenize_dataset(policy, mixture=mixture).split
    assert split.rater_names == ("votes: ann", "votes: bob", "ranked: ann")
    fields = ["row", "rater", "reviewed", "is_ranked", "position"]
    assert split.examples[fields].tolist()[2:] == [(3, 2, False, True, 0), (3, 2, True, True, 0)]
    assert split.ties[["row", "rater"]].tolist() == [(1, 1), (3, 2)]
    assert split.ties["completions"].tolist() == [[2, 3], [7, 8]]

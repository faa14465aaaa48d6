"""Decisions, thresholds, refusals and the `rdpo clean` command."""

import json
from pathlib import Path

import pytest
from support.cleaning import apply_decisions, list_pairs, write_audit, write_decisions
from support.records import read_train_records
from support.rows import write_rows

from rdpo_lightning import Columns, InputError, clean_labels
from rdpo_lightning.cli import main

ROWS = [{"prompt": f"q{index}", "chosen": "y", "rejected": "n"} for index in range(5)]
FLIPPED = {"chosen": "n", "rejected": "y"}
VOTE = {"prompt": "q", "a": "y", "b": "n", "winner": "a"}


@pytest.fixture
def path():
    write_rows(Path("a.jsonl"), ROWS)
    return "a.jsonl"


def test_decisions_and_earlier_reviews_win_over_threshold(path):
    write_rows(Path(path), [ROWS[0] | {"reviewed": "yes"}, *ROWS[1:]])
    audit = write_audit(path, [0.9, 0.9, 0.9, 0.8, 0.1])
    decisions = write_decisions(path, [None, "keep", None, None, "drop"])
    summary = clean_labels(path, "b.jsonl", decisions, audit, action="flip")
    reviewed = [row | {"reviewed": "yes"} for row in ROWS[:2]]
    assert read_train_records("b.jsonl") == [*reviewed, ROWS[2] | FLIPPED, ROWS[3]]
    assert (summary.decision_counts, summary.threshold_counts) == ({"keep": 1, "drop": 1}, {"flip": 1})
    clean_labels(path, "b.jsonl", audit=audit, threshold=0.5)
    assert read_train_records("b.jsonl") == [reviewed[0], ROWS[4]]


def test_threshold_never_removes_reviewed_pair_of_ranked_row():
    rows = [{"prompt": "q", "responses": ["x", "y", "z"], "reviewed": "[[0, 1]]"}]
    path = write_rows(Path("a.jsonl"), rows)
    summary = clean_labels(path, "b.jsonl", audit=write_audit(path, [0, 1, 0]), on_conflict="drop")
    assert read_train_records("b.jsonl") == rows and summary.conflict_count == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audit": None}, "needs --decisions, --audit or both"),
        ({"audit": None, "decisions": "d.jsonl", "threshold": 0.5}, "need --audit"),
        ({"audit": "missing"}, "missing/pairs.jsonl is missing"),
        ({"decisions": "missing.jsonl"}, "no such file: missing.jsonl"),
        ({"threshold": 80}, "between 0 and 1, got 80"),
        ({"threshold": 0}, "none of the 5 rows"),
        ({"output": "a.jsonl"}, "would overwrite the data file"),
        ({"output": "notes.jsonl"}, "did not write"),
        ({"output": "b.csv"}, "same extension"),
        ({"path": "audit"}, "must be the one data file"),
    ],
)
def test_bad_options_are_refused(path, options, message):
    Path("notes.jsonl").write_text("mine")
    with pytest.raises(InputError, match=message):
        clean_labels(**{"path": path, "output": "b.jsonl", "audit": write_audit(path, [0.5] * 5)} | options)
    assert read_train_records(path) == ROWS and not Path("b.jsonl").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decision": "swap"}, "'decision' must be one of keep, flip, drop"),
        ({"decision": "drop"}, "contradicts d.jsonl, line 1"),
        ({"row": 1}, "pair_hash does not match a.jsonl, line 2"),
        ({"row": 5}, "is about row 5, but a.jsonl has 5 rows"),
        ({"row": -1}, "'row' must be a row index"),
        ({"responses": [0, 2]}, "pair_hash does not match"),
        ({"responses": 0}, "'responses' must be two indices"),
        ({"pair_hash": None}, "'pair_hash' must be"),
    ],
)
def test_bad_decision_is_refused_by_line(path, change, message):
    decision = list_pairs(path)[0] | {"decision": "keep"}
    with pytest.raises(InputError, match=f"d.jsonl, line 2.*{message}"):
        clean_labels(path, "b.jsonl", write_rows(Path("d.jsonl"), [decision, decision | change]))


def test_decisions_are_not_applied_twice():
    output = apply_decisions(write_rows(Path("a.jsonl"), [VOTE]), ["flip"])
    with pytest.raises(InputError, match="no longer preferred"):
        clean_labels(output, "b.jsonl", "decisions.jsonl")


def test_uninformative_or_unrelated_audit_is_refused(path):
    with pytest.raises(InputError, match="uninformative"):
        clean_labels(path, "b.jsonl", audit=write_audit(path, [None] * 5))
    audit = write_audit(path, [0.1] * 5)
    with pytest.raises(InputError, match="pair_hash does not match"):
        clean_labels(write_rows(Path("other.jsonl"), ROWS[::-1]), "b.jsonl", audit=audit)


def test_reviewed_column_with_another_meaning_is_kept():
    path = write_rows(Path("a.jsonl"), [VOTE | {"reviewed": "2026-01-01"}])
    with pytest.raises(InputError, match="has another meaning"):
        apply_decisions(path, ["keep"])
    output = apply_decisions(path, ["keep"], Columns(reviewed="checked", ignore="reviewed"))
    assert read_train_records(output) == [VOTE | {"reviewed": "2026-01-01", "checked": True}]


def test_source_selects_decisions_of_mixture(path):
    line = list_pairs(path)[1] | {"decision": "drop", "row": 11, "source_row": 1}
    decisions = write_rows(
        Path("d.jsonl"), [line | {"source": "a"}, line | {"source": "b", "pair_hash": "0"}]
    )
    with pytest.raises(InputError, match="--source must be a or b for d.jsonl, got none"):
        clean_labels(path, "b.jsonl", decisions)
    clean_labels(path, "b.jsonl", decisions, source="a")
    assert read_train_records("b.jsonl") == ROWS[:1] + ROWS[2:]


def test_command_prints_counts_and_next_command(capsys):
    path = write_rows(Path("a.jsonl"), [VOTE | {"winner": 1}] * 3)
    columns = Columns(winner="winner", labels=[1, 2])
    write_audit(path, [0.9, 0.9, 0], columns)
    write_decisions(path, ["flip", None, None], columns)
    main(
        [
            "clean",
            "--data.path",
            "a.jsonl",
            "--data.columns.winner",
            "winner",
            "--data.columns.labels",
            "[1,2]",
            "--output",
            "b.jsonl",
            "--audit",
            "audit",
            "--decisions",
            "decisions.jsonl",
        ]
    )
    text = capsys.readouterr().out
    assert "by decision: 1 flipped\nPairs by threshold: 1 dropped\nWrote 2 of 3 rows to b.jsonl" in text
    assert "--data.path b.jsonl --data.columns.winner winner --data.columns.labels '[1, 2]'" in text
    assert [json.loads(line)["winner"] for line in Path("b.jsonl").read_text().splitlines()] == [2, 1]

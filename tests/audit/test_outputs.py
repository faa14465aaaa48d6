"""`pairs.jsonl` and `summary.json`."""

import json
from pathlib import Path

import pytest
from support.audits import make_audit
from support.rows import make_rows, write_rows


def read_strict_json_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_text().splitlines()]


def test_pairs_have_full_text_rater_and_exact_id(policy):
    rows = make_rows(3)
    rows[0] |= {"id": 2**63 + 1, "rater": "ann", "chosen": " cat" * 3000}
    rows[1] |= {"id": None, "rater": None}
    rows[2] |= {"id": "007", "rater": "bo"}
    audit = make_audit(policy, write_rows(Path("votes.jsonl"), rows))
    audit.write("out")
    lines = read_strict_json_lines("out/pairs.jsonl")
    assert [{key: line[key] for key in rows[0]} for line in lines] == rows[::-1]
    assert lines[0].keys() == {*audit.pairs.columns, "id", "prompt", "chosen", "rejected", "pair_hash"}
    assert lines[0]["pair_hash"] == audit.data.read_rows({2}, "train")[2].hash_pair(0, 1)
    (summary,) = read_strict_json_lines("out/summary.json")
    assert (summary["error_rate"], summary["error_interval"]) == (0.16, [0.12, 0.2])
    assert summary["raters"] == audit.raters.to_dict("records") != []
    assert summary["styles"][:2] == audit.styles[:2].to_dict("records")
    assert summary["styles"][2]["effect"] is None


def test_uninformative_audit_writes_and_plots_no_probability(policy, data_path):
    audit = make_audit(policy, data_path, informative=False)
    audit.write("out")
    lines = read_strict_json_lines("out/pairs.jsonl")
    assert {(line["p_wrong"], line["review_value"]) for line in lines} == {(None, None)}
    (summary,) = read_strict_json_lines("out/summary.json")
    assert {summary[key] for key in ("error_rate", "error_interval", "noise_rate", "noise_interval")} == {
        None
    }
    histogram, agreement = audit.plot().axes
    assert histogram.get_xlabel() == "uncertainty (κ)"
    assert agreement.get_legend_handles_labels()[1] == ["random guess"]

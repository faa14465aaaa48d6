"""`rdpo inspect`."""

import json
import re
from pathlib import Path

import pytest
from support.models import make_model, make_tokenizer
from support.rows import write_rows

from rdpo_lightning.cli import main

DATA_PATH = Path("data.jsonl")


def test_inspect_summarizes_without_model_parameters(capsys):
    make_model().config.save_pretrained("config_only")
    make_tokenizer().save_pretrained("config_only")
    rows = [
        {"prompt": "a\x1b[2J", "responses": [" yes yes", " no", " no", " cat"], "scores": [3, 2, 1, 1]},
        {"prompt": "a\x1b[2J", "responses": [" no", " yes yes"], "scores": [1, 0]},
        {"prompt": "b", "responses": [" no"], "scores": [1]},
    ]
    arguments = ["inspect", "--model.policy", "config_only", "--data.path", write_rows(DATA_PATH, rows)]
    main([*arguments, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["rows"], summary["pairs"], summary["duplicates"], summary["contradictions"]) == (
        3,
        5,
        1,
        3,
    )
    assert summary["dropped"] == {"tie": 1, "identical answers": 1, "one response or none": 1}
    assert summary["longer_wins"] == pytest.approx(0.7)
    assert (summary["graphs"]["most_answers"], summary["graphs"]["prompts_with_a_cycle"]) == (3, 1)
    main([*arguments, "--config", "configs/quickstart.yaml", *arguments[1:]])
    text = capsys.readouterr().out
    assert "⟦ yes yes</s>⟧" in text and "\x1b" not in text


def test_inspect_escapes_column_names_in_output_and_errors(policy, capsys):
    Path("a.csv").write_text("\x1b[2Jid,batch,prompt,chosen,rejected\n1,r,q,a,b\n")
    arguments = ["inspect", "--model.policy", policy, "--data.path", "a.csv"]
    main(arguments)
    assert re.search(r"unused columns +\\x1b\[2jid, batch\n", capsys.readouterr().out)
    with pytest.raises(SystemExit, match=r"has no 'p' field, only \\x1b"):
        main([*arguments, "--data.columns.prompt", "p"])

"""`audit_labels` and `rdpo audit`."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
import transformers
from support.estimator_inputs import save_encoder
from support.rows import make_rows, make_topic_rows, write_rows

from rdpo_lightning import (
    Columns,
    Corruption,
    InputError,
    LabelNoise,
    PreferenceDataModule,
    PreferenceModule,
    audit_labels,
)
from rdpo_lightning.cli import main
from rdpo_lightning.models.scorer import Scorer
from rdpo_lightning.storage.outputs import MANIFEST_FILE


class ParsedPage(HTMLParser):
    """The tag names and the text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def run_audit(policy, data_path, encoder="null"):
    """Run `rdpo audit` into the directory `out`, and return the rows of its pairs.jsonl."""
    main(
        ["audit", "--model.policy", policy, "--data.path", data_path, "--output", "out", "--encoder", encoder]
    )
    return pd.read_json("out/pairs.jsonl", lines=True)


def test_flipped_rows_rank_first_and_report_escapes_markup(policy, tmp_path, capsys):
    rows, flipped_indices = make_topic_rows(200), set(range(3, 200, 5))
    for index in flipped_indices:
        rows[index]["chosen"], rows[index]["rejected"] = rows[index]["rejected"], rows[index]["chosen"]
    rows[1]["chosen"] = rows[1]["rejected"]  # Dropping this row must not change the later rows' indices.
    markup = rows[8]["prompt"] = "</div><script>alert('é')</script>{{ 1 + 1 }}"
    pairs = run_audit(policy, write_rows(Path("topic.jsonl"), rows), save_encoder(tmp_path / "encoder"))
    assert len(pairs) == 199
    assert pairs.p_wrong.is_monotonic_decreasing
    assert len(set(pairs.row[:40]) & flipped_indices) >= 38
    assert json.loads(Path("out/summary.json").read_text())["noise_rate"] == pytest.approx(0.2, abs=0.03)
    assert markup not in Path("out/report.html").read_text("utf-8")
    assert markup in pairs.prompt.tolist()
    assert "look flipped" in capsys.readouterr().out


def test_export_audit_uses_reference_and_matches_training_probabilities(fit_module):
    rows = make_topic_rows(60)
    data = {"path": write_rows(Path("topic.jsonl"), rows), "corruption": Corruption(flip_rate=0.2)}
    module = fit_module({"uncertainty": LabelNoise(None)}, data)
    audit = audit_labels(
        PreferenceModule(module.export_dir), PreferenceDataModule(**data), None, "cpu", "32-true"
    )
    assert audit.pairs.sort_index().p_wrong.tolist() == module.uncertainty.labels.p_wrong.tolist()
    assert audit.auroc > 0.9
    flipped_pair = audit.with_texts(audit.pairs[audit.pairs.flipped]).iloc[0]
    assert flipped_pair.chosen == rows[flipped_pair.row]["rejected"]


def test_each_distinct_completion_is_scored_once(policy, tmp_path, monkeypatch):
    # The 10 pairs have 20 completions, of which 7 are distinct: 5 after "Say" and 2 after "please".
    rows = [
        {"prompt": "Say", "responses": [" a", " cat", " dog", " red"]},
        {"prompt": "please", "responses": [" a", " cat"]},
        {"prompt": "Say", "responses": [" red", " far", " a"]},
    ]
    reference_counts, encoder_counts = [], []
    scorer_forward, encoder_forward = Scorer.forward, transformers.BertModel.forward

    def count_reference_completions(self, batch, **options):
        reference_counts.append(batch.example_completions.numel())
        return scorer_forward(self, batch, **options)

    def count_encoder_completions(self, input_ids, **options):
        encoder_counts.append(len(input_ids))
        return encoder_forward(self, input_ids, **options)

    monkeypatch.setattr(Scorer, "forward", count_reference_completions)
    monkeypatch.setattr(transformers.BertModel, "forward", count_encoder_completions)
    # The token budget is small enough that one prompt's completions are in several batches.
    data = PreferenceDataModule(
        write_rows(Path("ranked.jsonl"), rows), columns=Columns(responses="responses"), token_budget=8
    )
    audit = audit_labels(PreferenceModule(policy), data, save_encoder(tmp_path / "encoder"), "cpu", "32-true")
    assert len(audit.pairs) == 10
    assert len(reference_counts) > 2
    assert sum(reference_counts) == sum(encoder_counts) == 7


def test_single_conversation_is_reported_as_uninformative(policy):
    row = {"prompt": [{"role": "user", "content": "the cat"}], "chosen": "yes", "rejected": "no"}
    assert len(run_audit(policy, write_rows(Path("single.jsonl"), [row]))) == 1
    text = ParsedPage("out/report.html").text
    assert "cannot be predicted" in text
    assert "user: the cat" in text


def test_only_previous_audit_output_is_overwritten(policy, data_path):
    Path("out").mkdir()
    existing_path = write_rows(Path("out/pairs.jsonl"), make_rows(3))
    with pytest.raises(SystemExit, match="would overwrite the data"):
        run_audit(policy, existing_path)
    with pytest.raises(SystemExit, match="`rdpo audit` did not write"):
        run_audit(policy, data_path)
    Path(existing_path).unlink()
    assert run_audit(policy, data_path).equals(run_audit(policy, data_path))


def test_write_keeps_edited_file_and_files_of_earlier_version(policy, data_path):
    audit = audit_labels(PreferenceModule(policy), PreferenceDataModule(data_path), None, "cpu", "32-true")
    audit.write("out")
    Path("out/pairs.jsonl").write_text("edited")
    with pytest.raises(InputError, match="would overwrite out/pairs.jsonl"):
        audit.write("out")
    Path("out", MANIFEST_FILE).unlink()  # As version 0.5.0 left the directory.
    audit.write("out")
    assert Path("out/pairs-old.jsonl").read_text() == "edited"
    assert len(Path("out/pairs.jsonl").read_text().splitlines()) == 23

"""The guide's examples of an objective, an estimator and a file layout do what it says."""

import re

import pytest
import torch
from support.pages import read_code_blocks
from support.rows import make_rows, write_rows
from support.training import tokenize_dataset

from rdpo_lightning import Columns
from rdpo_lightning.data import formats


def load_example(definition_name):
    """Execute the guide's code block that defines this name, and return the definition."""
    blocks = read_code_blocks("docs/guides/extend.md")
    (source,) = [
        block.source for block in blocks if re.search(f"(class|def) {definition_name}", block.source)
    ]
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return namespace[definition_name]


def test_objective_example_trains_without_reference(fit_module, tmp_path):
    objective = load_example("MeanLogpMargin")(margin=0.25)
    module = fit_module({"objective": objective, "beta": 1.0}, {"batch_size": 23})
    assert module.trainer.callback_metrics["train/loss"].isfinite()
    assert not module.training_context.reference_logps.any()
    assert list(tmp_path.glob("cache/*/pairs-*")) and not list(tmp_path.glob("cache/*/reference-*"))


def test_estimator_example_equals_weight_column(record_steps, tmp_path):
    estimator = load_example("ReferenceGap")(temperature=0.5)
    data_options = {"batch_size": 23}
    actual = record_steps({"objective": "dpo", "uncertainty": estimator}, data_options)
    assert estimator.loss_weights.mean() == pytest.approx(1) and estimator.loss_weights.std() > 0.1

    loss_weights = estimator.loss_weights.tolist()
    rows = [row | {"weight": weight} for row, weight in zip(make_rows(23), loss_weights, strict=True)]
    data_options |= {
        "path": write_rows(tmp_path / "weighted.jsonl", rows),
        "columns": Columns(weight="weight"),
    }
    expected = record_steps({"objective": "dpo"}, data_options)
    torch.testing.assert_close(actual.gradients, expected.gradients)


def test_layout_example_is_detected(policy, monkeypatch):
    detector = load_example("detect_support_tickets")
    monkeypatch.setattr(formats, "FORMAT_DETECTORS", [*formats.FORMAT_DETECTORS, detector])
    actual = tokenize_dataset(policy, [{"Ticket": "the cat?", "Sent reply": "yes", "Discarded reply": "no"}])
    expected = tokenize_dataset(policy, [{"question": "the cat?", "chosen": "yes", "rejected": "no"}])
    assert actual.format_name == "support tickets"
    assert actual.split.content_hash == expected.split.content_hash

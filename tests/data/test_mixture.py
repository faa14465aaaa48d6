"""Several sources in one run."""

import json
import math
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from support.command_line import parse_export_directory, run_on_cpu
from support.rows import make_rows, write_rows
from support.training import make_trainer, tokenize_dataset

from rdpo_lightning import (
    Columns,
    Corruption,
    InputError,
    PreferenceDataModule,
    PreferenceModule,
    SFTModule,
    Source,
)
from rdpo_lightning.audit.audit import audit_labels
from rdpo_lightning.cli import main

ROWS = make_rows(30)
DPO = {"objective": "dpo"}
COLUMNS = Columns(prompt="ticket", chosen="good", rejected="bad")


def rename_columns(rows):
    return [{"ticket": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in rows]


def convert_to_messages(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {name: [{"role": roles[name], "content": text.strip()}] for name, text in row.items()} for row in rows
    ]


def make_mixture(first=(), second=()):
    """Return sources with 20 and 10 of `ROWS`."""
    return {
        "path": None,
        "mixture": [
            Source(write_rows(Path("first.jsonl"), ROWS[:20]), **dict(first)),
            Source(pd.DataFrame(rename_columns(ROWS[20:])), "second", columns=COLUMNS, **dict(second)),
        ],
    }


def test_mixture_trains_like_concatenated_file(record_steps):
    actual = record_steps(DPO, make_mixture() | {"batch_size": 15})
    expected = record_steps(DPO, {"path": ROWS, "batch_size": 15})
    torch.testing.assert_close(actual.gradients, expected.gradients, atol=0, rtol=0)
    data = actual.module.data
    assert [row.prompt for row in data.read_split_rows("train").values()] == [row["prompt"] for row in ROWS]
    assert data.frame().loc[23, ["row", "source", "source_row"]].tolist() == [23, "second", 3]


def test_metrics_by_source_average_to_total(record_steps):
    recorder = record_steps(DPO, make_mixture(second={"count": 2}) | {"val_fraction": 0.4})
    module = recorder.module
    sources = module.data.frame().source
    steps = module.data.sampler.list_global_batches(0)
    assert {"second" in sources[indices].values for indices in steps} == {False, True}
    for indices, metrics in zip(steps, recorder.metrics, strict=True):
        fractions = sources[indices].value_counts(normalize=True)
        for name in ("loss", "logps/chosen"):
            mean = sum(fraction * metrics[f"train/{source}/{name}"] for source, fraction in fractions.items())
            assert mean == pytest.approx(metrics[f"train/{name}"], rel=1e-5)
        assert math.isnan(metrics["train/second/loss"]) == ("second" not in fractions)

    is_second = torch.tensor(module.report.rows) >= 20
    for source, selection in {"first": ~is_second, "second": is_second}.items():
        expected = module.report.figures["loss"][selection].mean()
        assert module.trainer.callback_metrics[f"eval/{source}/loss"] == pytest.approx(expected)


def test_fraction_and_count_select_training_pairs(fit_module):
    def fit_frames(first, second, **options):
        data = fit_module(
            DPO, make_mixture(first, second) | {"val_fraction": 0.4} | options, {"max_steps": 1}
        ).data
        return data.frame("train"), data.frame("val")

    whole, whole_validation = fit_frames({}, {})
    train, validation = fit_frames({"fraction": 0.5}, {"count": 3})
    assert train.source.value_counts().to_dict() == {
        "first": round((whole.source == "first").sum() / 2),
        "second": 3,
    }
    assert set(train.row) < set(whole.row) and set(validation.row) < set(whole_validation.row)
    assert (validation.source == "first").sum() == round((whole_validation.source == "first").sum() / 2)
    assert set(fit_frames({}, {}, max_pairs=3)[0].source) == {"first", "second"}
    with pytest.raises(InputError, match="second: count must be at most its . training pairs, got 10"):
        fit_frames({}, {"count": 10})


def test_prompt_is_held_out_in_every_layout(fit_module, tmp_path):
    messages = convert_to_messages(ROWS)
    mixture = {"path": None, "mixture": [ROWS, messages], "val_fraction": 0.2}
    module = fit_module(DPO, mixture, {"max_steps": 1})
    train, validation = module.data.frame("train"), module.data.frame("val")
    assert (len(train), len(validation)) == (48, 12)
    assert not set(train.source_row) & set(validation.source_row)
    assert [part.formatting.template for part in module.data.datasets["train"].parts] == ["chat", "chat"]

    # The export leaves the trained prompts out of one source alone, and formats it as it was trained.
    exported = PreferenceModule(module.export_dir)
    make_trainer(tmp_path).test(exported, PreferenceDataModule(ROWS), verbose=False)
    assert exported.report.rows == sorted(set(validation.source_row))
    expected = module.report.figures["logps/chosen"][:6]
    torch.testing.assert_close(exported.report.figures["logps/chosen"], expected, atol=1e-3, rtol=1e-4)


def test_validation_prompts_are_removed_from_every_source(fit_module):
    options = {"path": None, "mixture": [ROWS[:6], convert_to_messages(ROWS[:6])], "val_path": ROWS[:2]}
    data = fit_module(DPO, options, {"max_steps": 1}).data
    assert data.frame("train").source_row.tolist() == [2, 3, 4, 5] * 2
    assert len(data.splits["val"]) == 2


@pytest.mark.parametrize(("second_split", "roles"), [("validation", ["train", "val"]), ("test", ["train"])])
def test_split_is_used_only_if_every_source_has_it(second_split, roles):
    rows = datasets.Dataset.from_list(ROWS)
    mixture = [datasets.DatasetDict({"train": rows, name: rows}) for name in ("validation", second_split)]
    assert list(PreferenceDataModule(mixture=mixture).sources) == roles


def test_resume_continues_exactly_and_refuses_other_count(fit_module):
    def fit(count, step_count, ckpt_path=None):
        mixture = [ROWS[:20], Source(convert_to_messages(ROWS[20:]), count=count)]
        return fit_module(
            DPO, {"path": None, "mixture": mixture}, {"max_steps": step_count}, ckpt_path=ckpt_path
        )

    fit(4, 2).trainer.save_checkpoint("run.ckpt")
    torch.testing.assert_close(fit(4, 4, "run.ckpt").state_dict(), fit(4, 4).state_dict(), atol=0, rtol=0)
    with pytest.raises(InputError, match="the training data differs"):
        fit(5, 4, "run.ckpt")


def test_sft_mixes_pairs_with_single_completions(policy):
    singles = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    actual = tokenize_dataset(SFTModule(policy), mixture=[ROWS[:20], singles[20:]]).split
    assert actual.content_hash == tokenize_dataset(SFTModule(policy), singles).split.content_hash


def test_groups_ids_and_votes_follow_their_source(fit_module):
    shp_row = {
        "history": "cat",
        "human_ref_A": "no",
        "human_ref_B": "yes",
        "labels": 0,
        "score_A": 2,
        "score_B": 6,
    }
    shp_row |= {"domain": "pets_train", "post_id": "p", "c_root_id_A": "a", "c_root_id_B": "b"}
    voted = Source([ROWS[0] | {"v": [5, 1], "topic": "art"}], columns=Columns(votes="v", group="topic"))
    data = fit_module({"objective": "vote_vpo"}, {"path": None, "mixture": [voted, [shp_row]]}).data
    assert data.get_votes("train").tolist() == [[5, 1], [6, 2]]
    assert data.frame().group.tolist() == ["art", "pets"]
    assert data.frame().id_chosen.fillna("").tolist() == ["", "b"]
    with pytest.raises(InputError, match="needs votes"):
        fit_module({"objective": "vote_vpo"}, {"path": None, "mixture": [voted, ROWS[1:3]]})


def test_audit_shows_text_of_each_source(policy):
    data = PreferenceDataModule(**make_mixture(), corruption=Corruption(flip_rate=1))
    audit = audit_labels(PreferenceModule(policy), data, encoder=None, device="cpu")
    pairs = audit.with_texts(audit.pairs).sort_values("row")
    assert pairs.rejected.tolist() == [row["chosen"] for row in ROWS]
    assert pairs.iloc[-1][["source", "source_row"]].tolist() == ["second", 9]
    assert data.changes[-1] == {
        "row": 29,
        "source": "second",
        "source_row": 9,
        "responses": [0, 1],
        "change": "flipped",
    }


def test_commands_take_mixture(policy, capsys):
    write_rows(Path("first.jsonl"), ROWS[:20])
    pd.DataFrame(rename_columns(ROWS[20:])).to_csv("tickets.csv", index=False)
    entry = {"path": "tickets.csv", "count": 5, "columns": COLUMNS.get_options()}
    mixture = f"--data.mixture+=first.jsonl --data.mixture+={json.dumps(entry, separators=(',', ':'))}"
    objective = "--model.objective mix --model.objective.objectives [dpo,ld_dpo]"
    run_on_cpu(f"fit --model.policy {policy} {objective} {mixture} --data.val_fraction 0.3")
    output = capsys.readouterr()
    export_directory = parse_export_directory(output.out + output.err)
    config = f"--config {export_directory.parent / 'config.yaml'} --model.policy {export_directory}"

    run_on_cpu(f"predict {config} --output scores.jsonl")
    scores = pd.read_json("scores.jsonl", lines=True)
    assert len(scores) == 30 and scores.loc[21, ["row", "source", "source_row"]].tolist() == [
        21,
        "tickets",
        1,
    ]

    capsys.readouterr()
    main(f"inspect {config} --json".split())
    summary = json.loads(capsys.readouterr().out)
    assert [(source["source"], source["pairs"]) for source in summary["sources"]] == [
        ("first", 20),
        ("tickets", 10),
    ]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[{path: first.jsonl, weight: 0.5}]", "'weight' is not accepted"),
        ("[{path: first.jsonl, split: dev}]", "first: its split must be one of train, got 'dev'"),
        ("first.jsonl", "a list such as"),
    ],
)
def test_invalid_command_line_mixture_names_cause(policy, value, message):
    write_rows(Path("first.jsonl"), ROWS[:2])
    with pytest.raises(SystemExit, match=message):
        main(["inspect", "--model.policy", policy, "--data.mixture", value])


@pytest.mark.parametrize(
    ("build_options", "message"),
    [
        (lambda: {"mixture": [Source(ROWS, fraction=0.5, count=3)]}, "fraction or count, not both"),
        (lambda: {"mixture": [Source(ROWS, fraction=2)]}, "fraction must be above 0 and at most 1, got 2"),
        (lambda: {"mixture": [Source(ROWS, "a/b")]}, "name must have only"),
        (lambda: {"mixture": [Source(ROWS, "a"), Source(ROWS, "a")]}, "2 sources named 'a'"),
        (lambda: {"mixture": [ROWS], "path": ROWS}, "--data.path or --data.mixture, not both"),
        (lambda: {"mixture": [ROWS], "columns": COLUMNS}, "set columns in each source"),
        (
            lambda: {"mixture": [ROWS, rename_columns(ROWS)]},
            "source_1: the list, row 0: .* its columns.chosen",
        ),
        (lambda: {"mixture": [ROWS, [ROWS[0] | {"chosen": ""}]]}, "no pairs are left of source_1"),
    ],
)
def test_invalid_mixture_raises_input_error(policy, build_options, message):
    with pytest.raises(InputError, match=message):
        tokenize_dataset(policy, **build_options())

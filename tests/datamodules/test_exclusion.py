"""No evaluation includes a prompt that the model or one of its ancestors was trained on."""

import logging
import shutil
from pathlib import Path

import peft
import pytest
from support.models import load_export, make_tokenizer
from support.pipeline_stages import fit_stage
from support.rows import make_rows, write_rows
from support.training import make_trainer

from rdpo_lightning import (
    InputError,
    Judging,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
    SFTModule,
)

ROWS = make_rows(24)


def write_row_range(start, stop):
    return write_rows(Path(f"rows-{start}-{stop}.jsonl"), ROWS[start:stop])


def evaluate(module, stage="test", ckpt_path=None, **data_options):
    """Return the evaluated rows and the report's title."""
    getattr(make_trainer("."), stage)(module, PreferenceDataModule(**data_options), ckpt_path, verbose=False)
    return module.report.rows, module.report.table.splitlines()[0]


@pytest.fixture(scope="module")
def sft_export(policy, tmp_path_factory):
    """An SFT model that was trained on the first 12 rows."""
    directory = tmp_path_factory.mktemp("sft")
    module = SFTModule(policy, cache_dir=directory)
    data = PreferenceDataModule(write_rows(directory / "rows.jsonl", ROWS[:12]), val_fraction=0)
    make_trainer(directory).fit(module, data)
    return module.export_dir


@pytest.mark.parametrize("stage", ["test", "validate"])
def test_edited_training_file_yields_only_held_out_pairs(policy, stage, caplog):
    caplog.set_level(logging.INFO, "rdpo_lightning")
    trained = fit_stage(PreferenceModule(policy, "dpo"), write_row_range(0, 24), split_seed=3)
    trained.trainer.save_checkpoint("run.ckpt")
    expected = [row for row in trained.report.rows if row < 23]
    for module, ckpt_path in [
        (PreferenceModule(trained.export_dir), None),
        (PreferenceModule(policy), "run.ckpt"),
    ]:
        rows, title = evaluate(module, stage, ckpt_path, path=write_row_range(0, 23))
        assert (rows, title) == (expected, f"{len(expected)} held-out pairs")
    assert f"{23 - len(expected)} of 23 pairs have prompts that were used to train the policy" in caplog.text


def test_overlapping_test_split_is_filtered_before_sampling(sft_export):
    Path("data").mkdir()
    write_rows(Path("data/train.jsonl"), ROWS[:12])
    write_rows(Path("data/test.jsonl"), ROWS[4:16])
    module = PreferenceModule(sft_export)
    assert evaluate(module, path="data") == ([8, 9, 10, 11], "4 held-out pairs")
    rows, _ = evaluate(module, path="data", max_test_pairs=3)
    assert len(rows) == 3 and min(rows) >= 8
    rows, title = evaluate(module, path="data", keep_trained_prompts=True)
    assert (len(rows), title) == (12, "12 pairs (8 with prompts that were trained on)")


def test_training_file_as_test_path_is_refused_but_predicted(sft_export):
    module, path = PreferenceModule(sft_export), write_row_range(0, 12)
    with pytest.raises(InputError, match="12 of 12 pairs .* train the policy; .*--data.keep_trained_prompts"):
        evaluate(module, test_path=path)
    assert sum(map(len, make_trainer(".").predict(module, PreferenceDataModule(path)))) == 12


@pytest.mark.parametrize("option", ["policy", "reference"])
def test_prompts_of_ancestor_are_left_out_and_inherited(policy, sft_export, option):
    module = PreferenceModule(**{"policy": policy, option: sft_export}, objective="dpo", lora=Lora())
    data = PreferenceDataModule(write_row_range(20, 24), val_path=write_row_range(8, 16))
    make_trainer(".").fit(module, data)
    assert module.report.rows == [4, 5, 6, 7]
    tested = evaluate(PreferenceModule(module.export_dir), test_path=write_row_range(0, 24))
    assert tested == (list(range(12, 20)), "8 held-out pairs")


def test_adapter_from_another_trainer_has_record_of_its_base(sft_export):
    peft.get_peft_model(load_export(sft_export), peft.LoraConfig()).save_pretrained("adapter")
    make_tokenizer().save_pretrained("adapter")
    rows, title = evaluate(PreferenceModule("adapter"), test_path=write_row_range(8, 16))
    assert (rows, title) == ([4, 5, 6, 7], "4 pairs (the model has no record of its training prompts)")


def test_fit_runs_without_validation_if_sft_saw_every_prompt(sft_export, caplog):
    module = fit_stage(PreferenceModule(sft_export, "dpo"), write_row_range(0, 12))
    assert module.global_step == 3 and module.export_dir and not module.report.table
    assert "This run has no validation: 3 of 3 pairs have prompts that were used to train" in caplog.text
    module = fit_stage(PreferenceModule(sft_export, "dpo"), write_row_range(0, 12), keep_trained_prompts=True)
    assert module.report.table.startswith("3 pairs (3 with prompts that were trained on) at step 3")


def test_validation_omits_training_prompts_in_another_format(policy):
    rows = [row | {"prompt": f" {row['prompt']}"} for row in ROWS[2:6]]
    data = PreferenceDataModule(write_row_range(0, 4), val_path=write_rows(Path("val.jsonl"), rows))
    module = PreferenceModule(policy, "dpo")
    make_trainer(".").fit(module, data)
    assert module.report.rows == [2, 3]


def test_prompts_of_reward_model_are_not_judged(policy, sft_export):
    reward_export = fit_stage(RewardModule(policy), write_row_range(12, 20), val_fraction=0).export_dir
    path = write_row_range(0, 24)
    assert evaluate(RewardModule(reward_export), test_path=path)[0] == [*range(12), *range(20, 24)]
    module = PreferenceModule(sft_export, reward_model=reward_export, judging=Judging(new_tokens=2))
    assert evaluate(module, test_path=path)[0] == [20, 21, 22, 23]
    assert {sample["row"] for sample in module.evaluation.samples} == {20, 21, 22, 23}
    module.detach_evaluation()
    with pytest.raises(InputError, match="used to train the policy and the reward model"):
        evaluate(module, test_path=write_row_range(8, 16))


def test_export_without_record_claims_only_what_it_knows(policy):
    path = write_row_range(0, 24)
    trained = fit_stage(PreferenceModule(policy, "dpo", Lora()), path)
    shutil.rmtree(trained.export_dir / ".cache")
    module = PreferenceModule(trained.export_dir, "dpo")
    caveat = "held-out pairs (the policy has an incomplete record of its training prompts)"
    assert evaluate(module, path=path) == (trained.report.rows, f"6 {caveat}")
    _, title = evaluate(module, path=write_row_range(0, 23))
    assert title == "23 pairs (the model has no record of its training prompts)"
    descendant = PreferenceModule(
        fit_stage(module, write_row_range(0, 8), val_fraction=0).export_dir, reference=policy
    )
    assert evaluate(descendant, test_path=path)[1] == f"16 {caveat}"


def test_resumed_run_keeps_record_that_its_ancestor_lost(sft_export):
    shutil.copytree(sft_export, "sft")

    def fit(max_epochs, ckpt_path=None):
        module = PreferenceModule("sft", "dpo")
        data = PreferenceDataModule(write_row_range(20, 24), val_path=write_row_range(8, 16))
        make_trainer(".", max_epochs=max_epochs).fit(module, data, ckpt_path=ckpt_path)
        return module

    fit(1).trainer.save_checkpoint("run.ckpt")
    shutil.rmtree("sft/.cache")
    resumed = fit(2, "run.ckpt")
    assert resumed.report.table.startswith("4 held-out pairs at step 2\n")
    assert len(resumed.metadata.trained_prompts.hashes) == 16

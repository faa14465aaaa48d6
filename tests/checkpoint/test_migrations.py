"""Files from earlier releases still load. The last release of format N wrote `stored/formatN`."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.training import make_trainer

from rdpo_lightning import (
    FeatureUncertainty,
    GridworldDataModule,
    InputError,
    LabelNoise,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
    RobustGenerator,
    TabularModule,
    export_checkpoint,
)
from rdpo_lightning.checkpoint.metadata import TrainingMetadata
from rdpo_lightning.checkpoint.schema import RunRecord, list_differences
from rdpo_lightning.cli import main
from rdpo_lightning.modules.components import serialize_config
from rdpo_lightning.objectives import DPO

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_LORA = Lora(r=1, targets=["q_proj", "v_proj"])
# The objective and the data options of each stored run.
FORMAT_2_RUNS = {
    "lora": ("rdpo", {"path": "questions.jsonl"}),
    "full": ("dpo", {"path": "conversations.jsonl"}),
    "inst": ("dpo", {"path": "questions.jsonl", "template": "inst"}),
    "implicit": ("dpo", {"path": "implicit.jsonl"}),
    "truncated": ("rdpo", {"path": "conversations.jsonl", "max_length": 44}),
}
STUDY_COMMAND = ["study", "compare", "study.yaml", "--output", "study"]


@pytest.fixture
def format_1_results(tmp_path):
    """The held-out margins and the table's probabilities that the release computed at the end of each run."""
    shutil.copytree(STORED_DIRECTORY / "format1", tmp_path, dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def format_2_results(tmp_path):
    """The held-out rows and margins that version 0.4.0 computed at the end of each run."""
    shutil.copytree(STORED_DIRECTORY / "format2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED_DIRECTORY / "format1/policy", tmp_path / "policy")
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def format_3_results(tmp_path):
    """The held-out rows and margins that version 0.5.0 computed, on the data and options of format 2."""
    shutil.copytree(STORED_DIRECTORY / "format3", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED_DIRECTORY / "format1/policy", tmp_path / "policy")
    for name in ("questions.jsonl", "conversations.jsonl"):
        shutil.copy(STORED_DIRECTORY / "format2" / name, tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def format_4_results(tmp_path):
    """The held-out rows and margins, and the κ of two completions, that version 0.6.0 computed."""
    shutil.copytree(STORED_DIRECTORY / "format4", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED_DIRECTORY / "format1/policy", tmp_path / "policy")
    shutil.copy(STORED_DIRECTORY / "format2/questions.jsonl", tmp_path)
    return json.loads(Path("expected.json").read_text())


def resume_format_1(name, objective, **model_options):
    module = PreferenceModule("policy", objective, STORED_LORA, learning_rate=1e-2, beta=0.3, **model_options)
    data = PreferenceDataModule("pairs.jsonl", val_fraction=0.25, batch_size=2)
    make_trainer("runs").fit(module, data, ckpt_path=f"{name}.ckpt")
    return module


def resume_stored_run(name, **data_options):
    objective, stored_options = FORMAT_2_RUNS[name]
    lora = None if name == "full" else STORED_LORA
    module = PreferenceModule("policy", objective, lora, learning_rate=1e-2, beta=0.3)
    data = PreferenceDataModule(val_fraction=0.25, batch_size=2, **stored_options | data_options)
    make_trainer("runs").fit(module, data, ckpt_path=f"{name}.ckpt")
    return module


def resume_format_4(name, **model_options):
    module = PreferenceModule("policy", lora=STORED_LORA, learning_rate=1e-2, beta=0.3, **model_options)
    data = PreferenceDataModule("questions.jsonl", val_fraction=0.25, batch_size=2)
    make_trainer("runs").fit(module, data, ckpt_path=f"{name}.ckpt")
    return module


def evaluate_export(export_directory, data_path, module_class=PreferenceModule):
    module = module_class(export_directory)
    make_trainer("runs").test(module, PreferenceDataModule(data_path), verbose=False)
    return module


def get_margins(module):
    return module.report.figures["rewards/margins"].tolist()


def assert_same_result(module, expected):
    assert module.report.rows == expected["rows"]
    assert get_margins(module) == pytest.approx(expected["margins"], abs=1e-4)


@pytest.mark.parametrize("name", ["dpo", "rdpo", "fsdp-full", "fsdp-sharded"])
def test_format_1_checkpoint_resumes(format_1_results, name):
    objective = "dpo" if name == "dpo" else "rdpo"
    module = resume_format_1(name, objective)
    assert get_margins(module) == pytest.approx(format_1_results[objective], abs=1e-5)
    with pytest.raises(InputError, match="uncertainty is .* in the checkpoint and features in this run"):
        resume_format_1(name, objective, uncertainty="features")


def test_format_1_checkpoints_export(format_1_results):
    for name in ("rdpo", "fsdp-full", "fsdp-sharded", "table"):
        export_checkpoint(f"{name}.ckpt", f"out/{name}")
    expected = load_file("out/rdpo/adapter_model.safetensors")
    for name in ("fsdp-full", "fsdp-sharded"):
        torch.testing.assert_close(load_file(f"out/{name}/adapter_model.safetensors"), expected)
    torch.testing.assert_close(
        TabularModule("out/table").probabilities, torch.load("table.ckpt")["state_dict"]["logits"].softmax(1)
    )


def test_format_1_export_is_evaluated_as_trained(format_1_results):
    module = evaluate_export("export", "pairs.jsonl")
    assert get_margins(module) == pytest.approx(format_1_results["rdpo"], abs=1e-5)


def test_format_1_table_checkpoint_and_export_load(format_1_results):
    resumed = TabularModule()
    make_trainer("runs", max_epochs=4).fit(resumed, GridworldDataModule(), ckpt_path="table.ckpt")
    for module in (resumed, TabularModule("table")):
        assert module.probabilities[0].tolist() == pytest.approx(format_1_results["table"], abs=1e-5)


def test_format_2_holdout_of_trained_implicit_questions_is_not_evaluated(format_2_results):
    module = resume_stored_run("implicit", keep_trained_prompts=True)
    assert_same_result(module, format_2_results["implicit"])
    assert module.report.table.startswith("3 pairs (3 with prompts that were trained on)")
    with pytest.raises(InputError, match="nothing is left to evaluate"):
        evaluate_export(module.export_dir, "implicit.jsonl")


@pytest.mark.parametrize("name", ["lora", "full", "inst"])
def test_format_2_checkpoint_resumes(format_2_results, name):
    module = resume_stored_run(name)
    assert_same_result(module, format_2_results[name])
    exported = evaluate_export(module.export_dir, FORMAT_2_RUNS[name][1]["path"])
    assert_same_result(exported, format_2_results[name])


def test_format_2_checkpoint_resumes_with_corrected_truncation(format_2_results, caplog):
    module = resume_stored_run("truncated")
    assert module.global_step == 5
    assert module.report.rows == format_2_results["truncated"]["rows"]
    assert "Training continues on the new tokens" in caplog.text


@pytest.mark.parametrize("options", [{"template": "chat"}, {"path": "implicit.jsonl"}, {"split_seed": 1}])
def test_format_2_checkpoint_rejects_other_data(format_2_results, options):
    with pytest.raises(InputError, match="cannot resume from lora.ckpt: .*the training data"):
        resume_stored_run("lora", **options)


@pytest.mark.parametrize(
    ("name", "file_stem"), [("features", "questions"), ("inst", "questions"), ("implicit", "implicit")]
)
def test_format_2_export_is_evaluated_as_trained(format_2_results, name, file_stem):
    assert_same_result(evaluate_export(f"{name}-export", f"{file_stem}.jsonl"), format_2_results[name])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("name", "file_stem"), [("lora", "adapter_model"), ("full", "model")])
def test_stored_checkpoint_exports(request, version, name, file_stem):
    request.getfixturevalue(f"format_{version}_results")
    export_checkpoint(f"{name}.ckpt", "out")
    exported = load_file(f"out/{file_stem}.safetensors").values()
    stored = torch.load(f"{name}.ckpt")["state_dict"].values()
    assert {tensor.sum().item() for tensor in exported} == {tensor.sum().item() for tensor in stored}


@pytest.mark.parametrize(("version", "name"), [(2, "features"), (4, "recommended")])
def test_stored_kappa_file_loads(request, version, name):
    expected = request.getfixturevalue(f"format_{version}_results")["kappa"]
    generator = RobustGenerator(f"{name}-export", precision="32-true")
    kappa = generator.kappa("the cat:", ["a dog thanks", "river never"])
    assert kappa.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_format_3_checkpoint_resumes(format_3_results, name):
    module = resume_stored_run(name)
    assert_same_result(module, format_3_results[name])
    assert module.report.table.startswith("3 held-out pairs at step 5\n")
    assert len(TrainingMetadata.read(module.export_dir).trained_prompts.hashes) == 9


def test_format_3_checkpoint_rejects_other_tokens_of_the_same_file(format_3_results):
    with pytest.raises(InputError, match="cannot resume from full.ckpt: the training data differs"):
        resume_stored_run("full", max_length=44)


@pytest.mark.parametrize(("name", "module_class"), [("lora", PreferenceModule), ("reward", RewardModule)])
def test_format_3_export_is_evaluated_as_trained(format_3_results, name, module_class):
    module = evaluate_export(f"{name}-export", "questions.jsonl", module_class)
    assert_same_result(module, format_3_results[name])


@pytest.mark.parametrize("name", ["lora", "sharded"])
def test_format_4_checkpoint_of_the_default_objective_resumes_as_rdpo(format_4_results, name):
    assert_same_result(resume_format_4(name, objective="rdpo"), format_4_results[name])


def test_format_4_checkpoint_of_the_recommended_config_resumes(format_4_results):
    uncertainty = LabelNoise(encoder=None, source=FeatureUncertainty())
    module = resume_format_4("recommended", objective="dpo", uncertainty=uncertainty)
    assert_same_result(module, format_4_results["recommended"])


def test_format_4_checkpoints_export(format_4_results):
    for name in ("lora", "sharded", "recommended"):
        export_checkpoint(f"{name}.ckpt", f"out/{name}")
    file_name = "adapter_model.safetensors"
    torch.testing.assert_close(load_file(f"out/sharded/{file_name}"), load_file(f"out/lora/{file_name}"))
    kappa_files = [
        load_file(f"{name}/kappa.safetensors") for name in ("out/recommended", "recommended-export")
    ]
    torch.testing.assert_close(*kappa_files, atol=0, rtol=0)


def test_format_4_export_is_evaluated_as_trained(format_4_results):
    module = evaluate_export("recommended-export", "questions.jsonl")
    assert_same_result(module, format_4_results["recommended"])
    assert len(module.metadata.trained_prompts.hashes) == 9  # From the private file.


def test_finished_study_is_reported_without_new_runs(format_2_results):
    stored_results = Path("study/results.jsonl").read_bytes()
    main(STUDY_COMMAND)
    assert Path("study/results.jsonl").read_bytes() == stored_results
    assert Path("study/table.csv").read_text().count("dpo") == 2


def test_unfinished_study_continues_with_its_template(format_2_results):
    results_path = Path("study/results.jsonl")
    first_line, second_line = results_path.read_text().splitlines()
    results_path.write_text(first_line + "\n")
    main(STUDY_COMMAND)
    actual = json.loads(results_path.read_text().splitlines()[1])["figures"]
    expected = json.loads(second_line)["figures"]
    assert actual["logps/chosen"] == pytest.approx(expected["logps/chosen"], abs=0.1)


@dataclass(kw_only=True)
class ScaledDPO(DPO):
    scale: float = 1.0
    table: dict | None = None
    table_path: Path | None = None


def test_format_2_custom_objective_resumes_without_values_it_did_not_store(format_2_results):
    checkpoint = torch.load("full.ckpt", weights_only=True)
    checkpoint["rdpo"]["settings"]["--model.objective"] = (
        "ScaledDPO(scale=2.0, table=dict, table_path=PosixPath)"
    )
    stored = RunRecord.read(checkpoint).training["objective"]

    def list_objective_differences(scale):
        current = serialize_config(ScaledDPO(scale=scale, table={"a": 1}, table_path=Path("table.csv")))
        return list(list_differences({"objective": stored}, {"objective": current}))

    assert list_objective_differences(2.0) == []
    assert list_objective_differences(3.0) == ["objective.scale is 2.0 in the checkpoint and 3.0 in this run"]

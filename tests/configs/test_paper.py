"""Each method and task of `configs/paper/`, with a tiny model of its architecture and local data."""

from itertools import cycle
from pathlib import Path

import pytest
import transformers
import yaml
from support.command_line import parse_export_directory
from support.models import make_model, make_tokenizer, save_model
from support.rows import WORDS, make_rows, write_rows

from rdpo_lightning.cli import main
from rdpo_lightning.studies.design import Design

TABLES = ["table1", "table2", "table3", "beta_ablation"]
DESIGNS = {table: Design.read(f"configs/paper/{table}.yaml", [], []) for table in TABLES}
# One run for each row. The seed does not change a row's configs.
RUNS = {(table, run.condition, run.method): run for table in TABLES for run in DESIGNS[table].runs}
# A row joins a task's configs to a method's, so each of a table's methods trains on one of its tasks.
TRAINED_ROWS = [
    (table, task, method)
    for table, design in DESIGNS.items()
    for method, task in zip(design.methods, cycle(design.conditions))
]
MODEL_TYPES = {"pythia": "gpt_neox", "llama": "llama", "qwen": "qwen2", "gpt2": "gpt2"}
TABLE_BETAS = {"table1": 0.5, "table2": 0.1, "table3": 0.1}


def make_dataset_rows(dataset_name):
    """Return 24 rows with the columns of this data set."""
    if dataset_name == "hh":
        return [
            {
                column: f"\n\nHuman: {row['prompt']}\n\nAssistant:{row[column]}"
                for column in ("chosen", "rejected")
            }
            for row in make_rows(24)
        ]
    if dataset_name == "shp":
        return [
            {
                "history": row["prompt"],
                "human_ref_A": row["chosen"],
                "human_ref_B": row["rejected"],
                "labels": 1,
            }
            for row in make_rows(24)
        ]
    return [{"text": " ".join(WORDS[index % 12 :][: 3 + index // 12])} for index in range(24)]


def prepare_local_args(task):
    """Write local substitutes for a task's model, data and classifier, and return their options."""
    dataset_name, model_name = task.split("_")
    args = ["--model.policy", save_model(Path(model_name), MODEL_TYPES[model_name])]
    if dataset_name in ("imdb", "toxicity"):
        config = make_model(id2label={0: "toxic", 1: "positive"}, pad_token_id=1).config
        transformers.LlamaForSequenceClassification(config).save_pretrained("classifier")
        make_tokenizer().save_pretrained("classifier")
        args += ["--data.classifier", "classifier"]
        args += ["--data.sampling.samples", "3", "--data.sampling.new_tokens", "24"]
    data_path = write_rows(Path("rows.jsonl"), make_dataset_rows(dataset_name))
    return [*args, "--data.path", data_path, "--trainer.accelerator", "cpu"]


@pytest.fixture(scope="module")
def shared_cache_directory(tmp_path_factory):
    """A task's rows share their sampled pairs, which take most of a row's time."""
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(("table", "task", "method"), TRAINED_ROWS)
def test_table_row_trains(table, task, method, shared_cache_directory, capsys):
    config_args = [
        f"--config={write_rows(Path(f'{index}.json'), [config])}"
        for index, config in enumerate(RUNS[table, task, method].configs)
    ]
    main(["fit", *config_args, *prepare_local_args(task), f"--model.cache_dir={shared_cache_directory}"])
    run_directory = parse_export_directory(capsys.readouterr().out).parent
    model_config = yaml.safe_load((run_directory / "config.yaml").read_text())["model"]["init_args"]
    if table == "beta_ablation":  # Each method is RDPO, and is named after its β.
        assert model_config["uncertainty"]
        assert model_config["beta"] == float(method)
    else:
        assert bool(model_config["uncertainty"]) == method.startswith(("rdpo", "weighted", "shift"))
        assert model_config["beta"] == TABLE_BETAS[table]


def test_trained_rows_cover_every_task():
    assert {row[:2] for row in TRAINED_ROWS} == {row[:2] for row in RUNS}


def test_table_runs_as_study():
    args = ["study", "compare", "configs/paper/table1.yaml", "--output", "out", "--workers", "2"]
    args += ["--conditions", "hh_pythia", "--methods", "dpo", "rdpo", "--seeds", "0"]
    main([*args, *prepare_local_args("hh_pythia")])
    assert "2 of 30 runs are done" in Path("out/report.html").read_text()
    (config_path,) = Path("out/runs/hh_pythia/rdpo").rglob("config.yaml")
    assert "/_sft/" in yaml.safe_load(config_path.read_text())["model"]["init_args"]["policy"]


def test_sft_reward_rdpo_and_test_stages(capsys):
    local_args = prepare_local_args("hh_pythia")

    def run_stage(subcommand, config_names, *args):
        config_args = [f"--config=configs/paper/{name}.yaml" for name in ["tasks/hh_pythia", *config_names]]
        main([subcommand, *config_args, *local_args, *map(str, args)])
        return capsys.readouterr().out

    sft_export = parse_export_directory(run_stage("fit", ["stages/sft"]))
    reward_export = parse_export_directory(run_stage("fit", ["stages/reward"], "--model.policy", sft_export))
    rdpo_export = parse_export_directory(
        run_stage("fit", ["b2", "methods/rdpo"], "--model.policy", sft_export)
    )
    reward_args = ["--model.reward_model", reward_export, "--model.judging.new_tokens", "4"]
    output = run_stage("test", [], "--model.policy", rdpo_export, *reward_args)
    for name in ("reward_model/margins", "logps/accuracies", "logps/gap", "samples/kl"):
        assert name in output

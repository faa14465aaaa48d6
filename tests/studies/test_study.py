"""`rdpo study compare`, from the study file to the report."""

import json
import os
import re
import signal
import threading
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
import yaml
from filelock import FileLock
from support.pipeline_stages import evaluate_stage
from support.rows import make_rows, write_rows

from rdpo_lightning import GradientVariance, LabelNoise, Lora, PreferenceModule
from rdpo_lightning.cli import main
from rdpo_lightning.parsing.arguments import build_component_parser, instantiate_components
from rdpo_lightning.studies.design import Design
from rdpo_lightning.studies.study import Study
from rdpo_lightning.studies.trial import TRIAL_FILE

DPO_CONFIG = {"model": {"objective": "dpo"}}
FLIP_CONFIG = {"data": {"corruption": {"flip_rate": 0.3, "seed": "$seed"}}}


def test_study_continues_shares_reference_cache_and_reports(
    write_study, read_study_results, classifier, capsys
):
    conditions = {"clean": None, "flips": FLIP_CONFIG}
    args = write_study(conditions=conditions, seeds=[0, 1], title="<b>Mine</b>", kl=1.0)
    args += ["--workers", "2", "--model.reward_model", classifier]
    args += ["--model.judging.new_tokens", "8", "--model.judging.samples", "32"]
    main([*args, "--methods", "dpo", "--seeds", "1"])
    first_records = read_study_results()
    assert [(record["method"], record["seed"]) for record in first_records] == [("dpo", 1)] * 2
    main(args)
    records = read_study_results()
    assert len(records) == 8
    assert records[:2] == first_records
    assert len(list(Path("cache/rdpo_lightning").glob("reference-*"))) == 2  # Training and held-out pairs.
    corruption_logs = {path.read_text() for path in Path("out/runs/flips").rglob("corruption.jsonl")}
    assert len(corruption_logs) == 2  # The flips depend on the seed, and not on the method.

    table, html = pd.read_csv("out/table.csv"), Path("out/report.html").read_text()
    assert list(table.method) == ["dpo", "cdpo"] * 2
    assert table["reward at equal KL ±"].notna().all()
    assert "over the baseline" in capsys.readouterr().out
    assert "&lt;b&gt;Mine" in html
    assert html.count('src="data:image/png') == html.count("src=") == 2


def test_run_equals_fit_and_reruns_after_data_change(write_study, read_study_results, data_path):
    args = write_study(methods={"dpo": DPO_CONFIG})
    main(args)
    (run_directory,) = Path("out/runs").glob("*/*/*")
    (config_path,) = run_directory.rglob("config.yaml")
    main(["fit", "--config", str(config_path), "--trainer.default_root_dir", "standalone"])
    (study_adapter,) = run_directory.rglob("adapter_model.safetensors")
    (standalone_adapter,) = Path("standalone").rglob("adapter_model.safetensors")
    assert study_adapter.read_bytes() == standalone_adapter.read_bytes()

    write_rows(Path(data_path), make_rows(23, seed=1))
    main(args)
    records = read_study_results()
    assert len(records) == 2
    assert pd.read_csv("out/table.csv").margin.item() == pytest.approx(
        records[1]["figures"]["rewards/margins"]
    )


def test_sft_runs_first_and_last_checkpoints_are_averaged(write_study, read_study_results, data_path):
    callback = {"class_path": "ModelCheckpoint", "init_args": {"every_n_train_steps": 1, "save_top_k": -1}}
    configs = [DPO_CONFIG, {"trainer": {"callbacks": [callback]}}]
    main(write_study(methods={"dpo": configs}, sft={"model": {"class_path": "sft"}}, checkpoints=3))
    (sft_export,) = Path("out/runs").glob("*/_sft/*/*/*/export")
    margins = []
    for checkpoint_path in sorted(Path("out/runs").glob("*/dpo/**/*.ckpt"))[-3:]:
        config = yaml.safe_load((checkpoint_path.parents[1] / "config.yaml").read_text())
        module = PreferenceModule(sft_export, "dpo", Lora(r=4))
        metrics = evaluate_stage(module, data_path, checkpoint_path, precision=config["trainer"]["precision"])
        margins.append(metrics["test/rewards/margins"])
    assert len(set(margins)) == 3
    assert read_study_results()[-1]["figures"]["rewards/margins"] == pytest.approx(fmean(margins), abs=1e-4)


def test_diverged_run_is_reported_and_other_runs_continue(write_study):
    diverging_config = {"model": {"objective": "dpo", "learning_rate": 1e30}}
    main(write_study(methods={"diverging": diverging_config, "dpo": DPO_CONFIG}))
    assert list(pd.read_csv("out/table.csv").method) == ["dpo"]
    html = Path("out/report.html").read_text()
    assert re.search("Left out: as labelled / diverging / seed 0.*not finite", html)


def test_run_on_two_ranks_writes_one_result(write_study, read_study_results):
    main(write_study(methods={"dpo": [DPO_CONFIG, {"trainer": {"devices": 2, "strategy": "ddp"}}]}))
    (log_path,) = Path("out").rglob("log.txt")
    assert "2 × CPU with DDP" in log_path.read_text()
    (record,) = read_study_results()
    assert record["figures"]["rewards/margins"] > 0


def test_terminated_run_resumes(write_study, read_study_results):
    args = write_study(methods={"dpo": [DPO_CONFIG, {"trainer": {"max_epochs": 4}}]})
    has_returned = threading.Event()

    def terminate_after_first_checkpoint():
        while not has_returned.wait(0.02):
            if any(Path("out").glob("runs/**/checkpoints/epoch*.ckpt")):
                os.kill(os.getpid(), signal.SIGTERM)
                return

    # The study replaces this handler. Without it, a failure to do so would end the test process.
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    thread = threading.Thread(target=terminate_after_first_checkpoint)
    thread.start()
    try:
        with pytest.raises(SystemExit, match=f"^{128 + signal.SIGTERM}$"):
            main(args)
    finally:
        has_returned.set()
        thread.join()
        signal.signal(signal.SIGTERM, previous_handler)
    assert not Path("out/results.jsonl").exists()
    main(args)
    (log_path,) = Path("out").rglob("log.txt")
    assert re.search(r"Using .*version_0/checkpoints/latest.ckpt, from step \d+", log_path.read_text())
    assert read_study_results()[0]["figures"]["rewards/accuracies"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": {}}, "each key must be one of .*, got 'method'"),
        ({"methods": {"../up": None}}, "a name in methods .*, got '../up'"),
        ({"methods": {"=1+1": None}}, r"a name in methods .*, got '=1\+1'"),
        ({"methods": {"a": "missing.yaml"}}, "no such file: missing.yaml"),
        ({"methods": {"dpo": DPO_CONFIG, "late": {"model": {"betta": 1}}}}, "as labelled / late:.*betta"),
        (
            {"conditions": {"a": None, "b": {"data": {"corruption": {"flip_rate": 2}}}}},
            "b / dpo:.*between 0 and 1",
        ),
        ({"baseline": "ipo"}, "baseline must be one of dpo, cdpo"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"seeds": list(range(6000))}, "at most 10,000 runs, got 12,000"),
        ({"kl": "far"}, "kl must be"),
    ],
)
def test_invalid_study_fails_before_any_run(write_study, overrides, message):
    with pytest.raises(SystemExit, match=message):
        main(write_study(**overrides))
    assert not Path("out/runs").exists()


def test_locked_output_directory_is_rejected(write_study):
    with FileLock("out/.rdpo-study.lock"), pytest.raises(SystemExit, match="another study"):
        main(write_study())


def test_corrupt_results_file_is_not_overwritten(write_study):
    results_path = Path("out/results.jsonl")
    results_path.parent.mkdir()
    results_path.write_text('{"key": ')
    with pytest.raises(SystemExit, match="line 1"):
        main(write_study())
    assert results_path.read_text() == '{"key": '


@pytest.mark.parametrize("is_earlier_study", [False, True])
def test_unnamed_method_keeps_default_of_release_that_began_it(
    write_study, policy, data_path, is_earlier_study
):
    write_study(methods={"unnamed": None, "reward": {"model": {"class_path": "reward"}}}, seeds=[0, 1])
    design = Design.read("study.yaml", [], ["--model.policy", policy, "--data.path", data_path])
    study = Study(design, Path("out"), "unused")
    marker = {} if is_earlier_study else {"keeps_rdpo_default": False}
    study.results = {run.key: {"key": run.key} | marker for run in design.runs[:2]}
    modules = []
    for run in design.runs[2:]:
        study._prepare_trial(run, Path(run.method))
        *args, _ = json.loads(Path(run.method, TRIAL_FILE).read_text())["args"]
        modules.append(instantiate_components(build_component_parser("fit"), args).model)
    assert isinstance(modules[0].uncertainty, GradientVariance if is_earlier_study else LabelNoise)
    assert modules[1].task == "reward"

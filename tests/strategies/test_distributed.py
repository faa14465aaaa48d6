"""Two ranks equal one process, under every strategy."""

import re
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import distributed_runs
from support.distributed_runs import (
    CASES,
    CHECKPOINT_NAME,
    DDP_CHECKPOINT,
    HALF_PRECISION_CASES,
    METHODS,
    SHARDED_STRATEGIES,
    SIGNALS,
    export_in_fp32,
    fit_and_test,
    make_datamodule,
)
from support.models import load_export, make_model, make_tokenizer, save_model
from support.process_groups import join_process_group
from support.processes import run_on_two_ranks, start_command
from support.rows import make_rows, write_rows
from support.scoring import compute_unpacked_logps
from support.training import make_trainer, tokenize_dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from rdpo_lightning import PreferenceModule, export_checkpoint
from rdpo_lightning.checkpoint.files import read_checkpoint
from rdpo_lightning.checkpoint.shards import read_local_shard
from rdpo_lightning.distributed.collectives import ITEMS_PER_MESSAGE


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """A model with a tied head, stored in bf16, which sharded ranks upcast one block at a time."""
    directory = tmp_path_factory.mktemp("bf16")
    make_model(tie_word_embeddings=True, vocab_size=385).bfloat16().save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    save_model(directory / "reference", "mixtral", num_local_experts=4, vocab_size=385)
    return str(directory)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", make_rows(23))


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def results_by_rank(policy, data_path, root_directory):
    """Each rank's results of `distributed_runs.run_all_cases`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(root_directory))
        run_on_two_ranks(distributed_runs.run_all_cases, policy, data_path, root_directory)
    return [torch.load(root_directory / f"rank-{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def expected_results(policy, data_path, root_directory):
    """Each method's result in a single process."""
    return {
        method: fit_and_test(method, policy, data_path, root_directory / f"single-{method}")
        for method in METHODS
    }


def flatten_exported_parameters(export_directory):
    (path,) = Path(export_directory).glob("*model.safetensors")
    return torch.cat([parameter.flatten() for _, parameter in sorted(load_file(path).items())])


def assert_same_run(actual, expected):
    assert actual["rows"] == expected["rows"] and len(expected["rows"]) == 5
    assert actual["metrics"] == pytest.approx(expected["metrics"], rel=2e-3, abs=1e-5)
    assert actual["kappa"] == pytest.approx(expected["kappa"], rel=2e-3)
    # The tolerance is relative to the update of the last five steps, which is smaller than the whole run's.
    earlier_export = Path(expected["export_directory"]).with_name("earlier-export")
    if not earlier_export.exists():
        with export_in_fp32():
            export_checkpoint(earlier_export.with_name(CHECKPOINT_NAME), earlier_export)
    expected_parameters = flatten_exported_parameters(expected["export_directory"])
    update_norm = (flatten_exported_parameters(earlier_export) - expected_parameters).norm()
    error_norm = (flatten_exported_parameters(actual["export_directory"]) - expected_parameters).norm()
    assert error_norm < 1e-3 * update_norm


@pytest.mark.parametrize(("strategy", "method"), CASES)
def test_two_ranks_equal_single_process(results_by_rank, expected_results, strategy, method):
    assert_same_run(results_by_rank[0][strategy, method], expected_results[method])


@pytest.mark.usefixtures("results_by_rank")
@pytest.mark.parametrize(
    ("is_sharded", "method"), [(False, "rdpo-full"), (True, "rdpo-lora"), (True, "rdpo-full")]
)
def test_two_rank_checkpoint_resumes_on_single_device(
    expected_results, root_directory, policy, data_path, tmp_path, is_sharded, method
):
    strategy = SHARDED_STRATEGIES[method] if is_sharded else "ddp"
    ckpt_path = root_directory / f"{strategy}-{method}" / CHECKPOINT_NAME
    assert ckpt_path.is_dir() == is_sharded
    assert all("lora_" in name for name in read_checkpoint(ckpt_path)["state_dict"]) == ("lora" in method)
    assert_same_run(fit_and_test(method, policy, data_path, tmp_path, ckpt_path), expected_results[method])


@pytest.mark.usefixtures("results_by_rank")
@pytest.mark.parametrize("method", ["reward", "rdpo-full"])
def test_three_ranks_read_their_rows_of_two_rank_checkpoint(root_directory, method):
    """The reward head has fewer rows than there are ranks, and the embedding's rows do not divide evenly."""
    directory = root_directory / f"{SHARDED_STRATEGIES[method]}-{method}"
    stored = read_checkpoint(directory / CHECKPOINT_NAME)["state_dict"]
    for rank in range(3):
        with join_process_group(rank, world_size=3):
            mesh = init_device_mesh("cpu", (3,))
            for name, tensor in stored.items():
                expected = distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
                assert torch.equal(read_local_shard(stored, name, expected), expected.to_local())


@pytest.mark.parametrize("method", distributed_runs.DDP_METHODS)
def test_step_has_no_pickled_collective(results_by_rank, method):
    for strategy in ("ddp", SHARDED_STRATEGIES[method]):
        assert results_by_rank[0][strategy, method]["pickled_counts"] == [0, 0, 0]


def test_collectives_give_every_rank_same_result(results_by_rank):
    for results in results_by_rank:
        assert results["collectives"]["list"] == [0] + [1] * (ITEMS_PER_MESSAGE + 1)
        torch.testing.assert_close(results["collectives"]["tensor"], torch.ones(2, 3).bfloat16())
        assert results["collectives"]["error"] == "invalid on rank 1"


@pytest.mark.parametrize(("name", "file_count"), [("one-machine", 1), ("two-machines", 2)])
def test_each_machine_has_one_feature_file(results_by_rank, name, file_count):
    features, inodes = zip(*(results[name] for results in results_by_rank), strict=True)
    assert features == ([2, 0, 1, 2],) * 2
    assert len(set(inodes)) == file_count


@pytest.mark.parametrize("strategy", SIGNALS)
def test_interrupted_run_equals_uninterrupted_run(results_by_rank, root_directory, strategy):
    exit_codes = [results[strategy, "interrupted"]["exit_code"] for results in results_by_rank]
    assert exit_codes == [128 + SIGNALS[strategy][0]] * 2
    checkpoint = read_checkpoint(root_directory / f"signal-{strategy}/stopped/checkpoints/latest.ckpt")
    assert checkpoint["global_step"] == 6
    result = results_by_rank[0][strategy, "interrupted"]
    assert torch.equal(
        flatten_exported_parameters(result["resumed"]["export_directory"]),
        flatten_exported_parameters(result["uninterrupted"]["export_directory"]),
    )


def test_ddp_checkpoint_resumes_and_predicts_under_fsdp(
    results_by_rank, expected_results, root_directory, policy, data_path
):
    assert_same_run(results_by_rank[0]["from-ddp"]["resumed"], expected_results["rdpo-full"])
    batches = make_trainer(".").predict(
        PreferenceModule(policy), make_datamodule(data_path), ckpt_path=root_directory / DDP_CHECKPOINT
    )
    expected = {record["row"]: record["logp_chosen"] for batch in batches for record in batch}
    records = [record for results in results_by_rank for record in results["from-ddp"]["predictions"]]
    assert len(records) == 23
    assert {record["row"]: record["logp_chosen"] for record in records} == pytest.approx(expected)


@pytest.mark.parametrize(("strategy", "precision"), HALF_PRECISION_CASES)
def test_half_precision_loss_is_close_to_fp32(results_by_rank, expected_results, strategy, precision):
    actual = results_by_rank[0][strategy, precision]["metrics"]["eval/loss"]
    expected = expected_results["rdpo-full"]["metrics"]["eval/loss"]
    assert actual != expected
    assert actual == pytest.approx(expected, abs=0.3 * (0.693 - expected))  # The loss starts at ln 2.


@pytest.mark.parametrize(("strategy", "method"), [("fsdp", "rdpo-lora"), ("fsdp2", "rdpo-full")])
def test_sharded_export_reloads_to_same_logps(results_by_rank, policy, data_path, strategy, method):
    result = results_by_rank[0][strategy, method]
    split = tokenize_dataset(policy, path=data_path).split
    model = load_export(Path(result["export_directory"])).float()
    logps = compute_unpacked_logps(model, [split.get_example(row) for row in result["rows"]])
    assert logps[:, 0].mean().item() == pytest.approx(result["metrics"]["test/logps/chosen"], abs=1e-4)


def test_cli_launches_ranks_and_saves_on_sigterm(policy, data_path):
    arguments = (
        f"fit --model.policy {policy} --data.path {data_path} --trainer.accelerator cpu --trainer.devices 2"
        " --trainer.strategy fsdp --trainer.max_epochs 999 --trainer.enable_progress_bar false"
        " --trainer.callbacks+=ModelCheckpoint --trainer.callbacks.save_top_k -1"
    ).split()
    stderr_path = Path("stderr.txt")
    process = start_command(arguments, stderr_path)
    while process.is_alive() and not list(Path().glob("*/*/checkpoints/*.ckpt")):
        time.sleep(0.1)
    process.terminate()
    process.join(timeout=100)
    process.kill()
    stderr = stderr_path.read_text()
    assert process.exitcode == 143, stderr
    assert read_checkpoint(Path(re.search(r"--ckpt_path (\S+)", stderr)[1]))["global_step"] > 0

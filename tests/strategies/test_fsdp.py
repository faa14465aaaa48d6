"""The FSDP strategies on one rank, in this process."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from support.distributed_runs import CPUFSDPStrategy
from support.process_groups import join_process_group
from support.training import make_trainer

from rdpo_lightning import InputError, Lora, PreferenceDataModule, PreferenceModule

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def single_rank():
    # Lightning sets variables that would make later tests look like ranks of a launched job.
    with patch.dict(os.environ), join_process_group():
        yield


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "rdpo"), (1, "fsdp-full"), (1, "fsdp-sharded"), (2, "lora"), (3, "lora"), (4, "sharded")],
)
def test_checkpoint_of_earlier_release_resumes(version, name):
    directory = STORED_DIRECTORY / f"format{version}"
    shutil.copytree(STORED_DIRECTORY / "format1/policy", "policy")
    data_path = STORED_DIRECTORY / ("format1/pairs.jsonl" if version == 1 else "format2/questions.jsonl")
    lora = Lora(r=1, targets=["q_proj", "v_proj"])
    module = PreferenceModule("policy", "rdpo", lora, learning_rate=1e-2, beta=0.3)
    data = PreferenceDataModule(shutil.copy(data_path, "."), val_fraction=0.25, batch_size=2)
    make_trainer("runs", strategy="fsdp2", devices=1).fit(module, data, ckpt_path=directory / f"{name}.ckpt")
    results = json.loads((directory / "expected.json").read_text())
    expected, tolerance = (results["rdpo"], 1e-5) if version == 1 else (results[name]["margins"], 1e-4)
    assert module.report.figures["rewards/margins"].tolist() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("options", [{"cpu_offload": True}, {"sharding_strategy": "NO_SHARD"}])
def test_unsupported_option_is_refused(fit_module, options):
    ((name, value),) = options.items()
    with pytest.raises(InputError, match=f"got .*{name}={value}"):
        fit_module(trainer={"strategy": CPUFSDPStrategy(**options), "devices": 1})

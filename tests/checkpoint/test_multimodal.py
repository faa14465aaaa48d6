"""What version 0.5.0 wrote for Qwen3.5 and Gemma-3 still opens, and now has the released architecture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.scoring import compute_unpacked_logps
from support.training import make_trainer

from rdpo_lightning import Lora, PreferenceDataModule, PreferenceModule, export_checkpoint
from rdpo_lightning.data.packing import Completion, pack_completions
from rdpo_lightning.models.loader import ModelLoader

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
EXAMPLES = [[Completion.from_marked_ids(np.arange(3, 9, dtype=np.int32), np.arange(10, 17, dtype=np.int32))]]
METHODS = {"lora": ("rdpo", Lora(r=1, targets=["q_proj", "v_proj"])), "full": ("dpo", None)}


@pytest.fixture
def expected_logps(tmp_path):
    """The log-probability of `EXAMPLES` after each stored run's four steps. Its checkpoint is from step 2."""
    shutil.copytree(STORED_DIRECTORY / "format3/multimodal", tmp_path, dirs_exist_ok=True)
    shutil.copy(STORED_DIRECTORY / "format2/questions.jsonl", tmp_path)
    for policy in ("qwen", "gemma"):
        for path in (STORED_DIRECTORY / "format1/policy").glob("tokenizer*"):
            shutil.copy(path, policy)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("policy", ["qwen", "gemma"])
def test_checkpoint_resumes_to_same_result(expected_logps, tmp_path, policy, method):
    module = PreferenceModule(policy, *METHODS[method], learning_rate=1e-2)
    data = PreferenceDataModule("questions.jsonl", val_fraction=0, batch_size=2, template="plain")
    make_trainer(tmp_path, max_steps=4, max_epochs=-1).fit(module, data, ckpt_path=f"{policy}-{method}.ckpt")
    actual = module(pack_completions(EXAMPLES)).values.item()
    assert actual == pytest.approx(expected_logps[f"{policy}-{method}"], abs=1e-3)


def test_text_only_checkpoint_exports_as_released_class(expected_logps):
    export_checkpoint("qwen-full.ckpt", "out", policy="qwen", dtype="float32")
    model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained("out")
    stored = torch.load("qwen-full.ckpt")["state_dict"]["policy.model.model.norm.weight"]
    assert torch.equal(model.model.language_model.norm.weight, stored)


@pytest.mark.parametrize("policy", ["qwen", "gemma"])
def test_adapter_gives_same_result(expected_logps, policy):
    actual = compute_unpacked_logps(ModelLoader(f"{policy}-lora-export").load_causal_lm().float(), EXAMPLES)
    assert actual.item() == pytest.approx(expected_logps[f"{policy}-lora"], abs=1e-4)

"""Each current model family trains, and plain transformers loads its export as the released class."""

import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from support.families import FAMILIES, get_released_class, save_family
from support.scorers import score_pairs
from support.scoring import compute_unpacked_logps, make_random_pairs

from rdpo_lightning import Lora
from rdpo_lightning.models.architecture import get_text_parameters


@pytest.mark.parametrize("lora", [Lora(), None], ids=["lora", "full"])
@pytest.mark.parametrize("name", FAMILIES)
def test_export_gives_logps_of_run_as_released_class(fit_module, tmp_path, name, lora):
    policy, released_class = save_family(tmp_path / "policy", name), get_released_class(name)
    options = {"policy": policy, "lora": lora, "objective": "dpo", "learning_rate": 1e-2}
    module = fit_module(options, {"max_pairs": 4}, {"max_epochs": 2})
    scorer, directory, pairs = module.policy, module.export_dir, make_random_pairs()[2:]
    assert scorer.options.is_packed == FAMILIES[name].is_packed
    assert {parameter for parameter in scorer.parameters() if parameter.requires_grad} <= get_text_parameters(
        scorer.model
    )

    with torch.no_grad():
        model = released_class.from_pretrained(policy)
        initial_logps = compute_unpacked_logps(model, pairs)
        if lora:
            model = peft.PeftModel.from_pretrained(model, directory)
            expected_keys = peft.get_peft_model_state_dict(model).keys()
            assert load_file(directory / "adapter_model.safetensors").keys() == expected_keys
        else:
            model = released_class.from_pretrained(directory)
            expected_keys = load_file(Path(policy, "model.safetensors")).keys()
            assert load_file(directory / "model.safetensors").keys() == expected_keys
        logps = compute_unpacked_logps(model, pairs)
        torch.testing.assert_close(logps, score_pairs(scorer, pairs), atol=1e-4, rtol=1e-5)
    assert (logps - initial_logps).abs().max() > 0.05
    assert (directory / "preprocessor_config.json").exists() == bool(FAMILIES[name].other_configs)


def test_docs_list_tested_families():
    text = (Path(__file__).parents[1] / "docs/options.md").read_text()
    rows = re.findall(r"^\| (\S+) \| `(\w+)` \| (Packed|Padded)", text, re.MULTILINE)
    assert rows == [
        (name, family.class_name, "Packed" if family.is_packed else "Padded")
        for name, family in FAMILIES.items()
    ]

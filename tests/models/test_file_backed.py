"""Converted and merged parameters stay out of anonymous memory."""

import sys
from pathlib import Path

import pytest
import torch
from support.models import save_model

from rdpo_lightning import Lora
from rdpo_lightning.models import file_backed
from rdpo_lightning.models.adapters import add_adapter, merge_adapter
from rdpo_lightning.models.loader import ModelLoader


def list_anonymous_parameters(model):
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    file_ranges = [
        range(*(int(address, 16) for address in fields[0].split("-")))
        for fields in mappings
        if fields[4] != "0"
    ]
    return [
        name
        for name, parameter in model.named_parameters()
        if not any(parameter.data_ptr() in addresses for addresses in file_ranges)
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_stacked_experts_and_merged_layers_are_file_backed(monkeypatch, tmp_path):
    monkeypatch.setattr(file_backed, "MIN_FILE_BYTES", 1)
    loader = ModelLoader(save_model("experts", "mixtral"))

    def load_merged_model():
        torch.manual_seed(0)
        model = add_adapter(loader.load_causal_lm(), Lora())
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter)
        return merge_adapter(model)

    expected = load_merged_model()
    anonymous_names = " ".join(list_anonymous_parameters(expected))
    assert "experts" in anonymous_names and "q_proj" in anonymous_names
    Path("scratch").mkdir()
    with file_backed.back_parameters_with_files(Path("scratch")):
        actual = load_merged_model()
    assert list_anonymous_parameters(actual) == []
    assert list(Path("scratch").iterdir()) == []
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)

"""Length-sorted padded batches give the results of one forward pass per completion."""

import pytest
import torch
import transformers
from support.families import make_family
from support.models import LONGROPE_CONFIG, UNPACKABLE_CONFIGS, make_model
from support.scoring import compute_unpacked_logps, make_random_pairs
from torch.utils._python_dispatch import TorchDispatchMode

from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models import padded_passes
from rdpo_lightning.models.head import compute_token_values
from rdpo_lightning.models.padded_passes import PaddingMode, group_by_length, run_unpacked
from rdpo_lightning.models.probe import probe_model


def assert_padding_is_correct(model):
    """Return the mode that the probe has chosen."""
    mode, pairs = probe_model(model).padding_mode, make_random_pairs()
    batch = pack_completions(pairs)
    with torch.no_grad():
        logps, hidden_states = run_unpacked(model, batch, mode)
        logps = compute_token_values(model, hidden_states, batch.target_ids) if logps is None else logps
        expected = compute_unpacked_logps(model, pairs)
    torch.testing.assert_close(batch.sum_by_completion(logps), expected, atol=1e-4, rtol=0)
    return mode


def test_groups_are_sorted_by_length_and_limit_padding():
    lengths = [10, 100, 12, 95, 90, 11]
    assert group_by_length(lengths, 15, PaddingMode(True)) == [[1, 3, 4], [2, 5, 0]]
    assert group_by_length(lengths, 14, PaddingMode(True)) == [[1, 3], [4], [2, 5, 0]]
    assert group_by_length(lengths, 999, PaddingMode(True, length_threshold=11)) == [[1, 3, 4, 2], [5, 0]]
    assert group_by_length([3, 3], 999, PaddingMode(False)) == [[0], [1]]


@pytest.mark.parametrize("model_type", UNPACKABLE_CONFIGS)
def test_unpackable_model_is_padded_and_defers_head(monkeypatch, model_type):
    monkeypatch.setattr(padded_passes, "CPU_MAX_PADDING", 20)
    mode = assert_padding_is_correct(make_model(model_type, **UNPACKABLE_CONFIGS[model_type]))
    assert mode.allows_padding and mode.defers_head


def test_short_rows_keep_short_position_encoding():
    assert assert_padding_is_correct(make_model("phi3", **LONGROPE_CONFIG)).length_threshold == 16


def test_unknown_logit_transform_uses_head_of_model():
    model = make_model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 1.05))
    assert assert_padding_is_correct(model) == PaddingMode(allows_padding=True, defers_head=False)


def test_model_that_mixes_rows_runs_one_row_per_pass():
    model = make_model()
    model.model.norm.register_forward_hook(lambda _, __, output: output + output.mean(0))
    assert assert_padding_is_correct(model) == PaddingMode(allows_padding=False, defers_head=True)


class HostReadRecorder(TorchDispatchMode):
    """Records the operators that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            is_integer_lookup = operator is torch.ops.aten.index.Tensor and all(
                index is None or index.dtype != torch.bool for index in args[1]
            )
            if not is_integer_lookup:
                self.names.append(operator.name())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["Qwen3.5", "lfm2"])
def test_padded_passes_read_no_value(name):
    model = make_model(name, **UNPACKABLE_CONFIGS[name]) if name == "lfm2" else make_family(name)
    model.set_attn_implementation("sdpa")
    batch = pack_completions(make_random_pairs())
    with HostReadRecorder() as recorder:
        run_unpacked(model, batch, PaddingMode(True, True))
    assert not recorder.names
    with HostReadRecorder() as recorder:
        transformers.masking_utils.find_packed_sequence_indices(torch.arange(3)[None])
    assert recorder.names

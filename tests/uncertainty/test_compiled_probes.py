"""κ̂'s probes add one graph for all blocks, lengths and pair counts, and fall back if it is wrong."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support.models import flatten_trainable_parameters, save_model

from rdpo_lightning import Lora
from rdpo_lightning.models import blocks
from rdpo_lightning.models.compilation import compile_function
from rdpo_lightning.uncertainty.probe_passes import ProbePasses
from rdpo_lightning.uncertainty.sketch import sketch_margin_gradients


@pytest.mark.parametrize(("lora", "is_pruned"), [(Lora(), False), (None, True)], ids=["lora", "full"])
def test_probes_compile_once_and_match_eager(fit_module, tmp_path, graphs, lora, is_pruned):
    policy = save_model(
        tmp_path / "policy", num_hidden_layers=3, hidden_size=72 if is_pruned else 32, head_dim=8
    )
    module = fit_module({"policy": policy, "lora": lora, "objective": "dpo"}, trainer={"max_steps": 1})
    passes = ProbePasses(module.training_context)
    for pair_indices in ([0, 1, 2], [3], [4, 5], [6, 7, 8, 9, 10]):
        module.policy.configure(is_compiled=False)
        expected = sketch_margin_gradients(passes, pair_indices)
        module.policy.configure(
            is_compiled=True, prunes_last_block=is_pruned, uses_checkpointing=is_pruned, uses_cuda_graphs=True
        )
        torch.testing.assert_close(sketch_margin_gradients(passes, pair_indices), expected)
    assert sum("blocked_attention" in graph.code for graph in graphs) == 1 + is_pruned
    assert len(graphs) == 2 + is_pruned  # The other is the head's.


@pytest.mark.parametrize("is_correct", [True, False])
def test_probes_are_compiled_only_if_correct(fit_module, monkeypatch, caplog, is_correct):
    probe_steps = set()

    def enable_compilation(trainer, module):
        def run_compiled(function, token_dimension, *args, **kwargs):
            output = function(*args, **kwargs)
            if module.policy.tapped_layers[0].output_transform is None:
                return output
            probe_steps.add(trainer.global_step)
            return output if is_correct else 2 * output

        monkeypatch.setattr(blocks, "run_compiled", run_compiled)
        monkeypatch.setattr(torch, "compile", lambda function: function)
        module.policy.configure(is_compiled=True)

    expected = fit_module({"objective": "rdpo"}, trainer={"max_steps": 3})
    actual = fit_module(
        {"objective": "rdpo"},
        trainer={"max_steps": 3, "callbacks": [LambdaCallback(on_train_start=enable_compilation)]},
    )
    compile_function.cache_clear()
    assert probe_steps == ({0, 1, 2} if is_correct else {0})
    assert ("Running without compiled code for κ̂" in caplog.text) != is_correct
    assert actual.policy.options.is_compiled
    assert torch.equal(flatten_trainable_parameters(actual), flatten_trainable_parameters(expected))

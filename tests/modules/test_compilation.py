"""When a run is compiled, and that this changes no result."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support.models import flatten_trainable_parameters, make_model
from support.rows import make_rows, write_rows
from support.scorers import make_scorer

from rdpo_lightning import Lora
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.errors import InputError
from rdpo_lightning.models.compilation import compile_function
from rdpo_lightning.modules.compilation import Compilation


@pytest.fixture
def set_compile_backend(monkeypatch):
    """Return a function that replaces the default backend, whose code generation takes a minute."""

    def set_backend(backend):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))

    yield set_backend
    compile_function.cache_clear()
    torch.compiler.reset()


def test_compiled_run_matches_eager_without_recompiling(fit_module, set_compile_backend, tmp_path):
    graphs, graph_counts = [], []
    set_compile_backend(lambda graph, inputs: graphs.append(graph) or graph.forward)
    model = {"lora": Lora(), "objective": None}  # The default method's reference pass also returns features.
    data = {"path": write_rows(tmp_path / "many.jsonl", make_rows(50)), "val_fraction": 0.2}
    counter = LambdaCallback(on_train_batch_start=lambda *_: graph_counts.append(len(graphs)))
    module = fit_module(model | {"compile": True}, data, {"callbacks": [counter]})
    assert module.policy.options.is_compiled
    assert graphs and graph_counts == [len(graphs)] * 10
    # The blocks are compiled for training, for validation, and without the adapter for the reference.
    assert sum("blocked_attention" in graph.code for graph in graphs) == 3
    expected = flatten_trainable_parameters(fit_module(model, data))
    torch.testing.assert_close(flatten_trainable_parameters(module), expected, atol=1e-5, rtol=0)


def test_incorrect_compiled_gradients_fall_back_to_eager(fit_module, set_compile_backend, caplog):
    def halve_gradient(value):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            return (value + value.detach()) / 2
        return value

    def compile_incorrectly(graph, inputs):
        return lambda *arguments: tuple(map(halve_gradient, graph(*arguments)))

    set_compile_backend(compile_incorrectly)
    actual = flatten_trainable_parameters(fit_module({"objective": "dpo", "compile": True}))
    assert torch.equal(actual, flatten_trainable_parameters(fit_module({"objective": "dpo"})))
    assert caplog.text.count("without compiled code: it gives different results") == 1


@pytest.mark.parametrize(
    ("option", "device", "token_count", "expected"),
    [
        (None, "cuda", 1e13, True),
        (None, "cuda", 1e6, False),
        (None, "cpu", 1e13, False),
        (False, "cuda", 1e13, False),
        (True, "cpu", 1, True),
    ],
)
def test_only_long_cuda_work_is_compiled_by_default(option, device, token_count, expected):
    compilation = Compilation(
        option, make_scorer(make_model()), token_count, DeviceContext(torch.device(device))
    )
    assert bool(compilation.options) == expected


def test_cuda_graphs_are_refused_on_cpu(fit_module):
    with pytest.raises(InputError, match="cuda_graphs needs .* one CUDA device"):
        fit_module({"compile": "cuda_graphs", "lora": Lora()})

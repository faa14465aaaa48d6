"""The fixtures that every test can request. `conftest.py` registers this module."""

import json
import logging
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from lightning.pytorch import seed_everything

from rdpo_lightning import PreferenceDataModule, PreferenceModule
from rdpo_lightning.models.compilation import compile_function

from .library_overhead import remove_library_overhead
from .models import make_model, make_tokenizer, save_model
from .processes import extend_preloaded_modules
from .rows import make_rows, write_rows
from .training import StepRecorder, make_trainer

extend_preloaded_modules()
remove_library_overhead()


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.chdir(tmp_path)
    # The command installs a handler on the stream that pytest captures for one test only.
    monkeypatch.setattr(logging.getLogger("rdpo_lightning"), "handlers", [])


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    """The directory of a tiny Llama."""
    return save_model(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """The directory of a tiny sequence classifier with the labels "negative" and "positive"."""
    directory = tmp_path_factory.mktemp("classifier")
    config = make_model(id2label={0: "negative", 1: "positive"}, pad_token_id=1).config
    transformers.LlamaForSequenceClassification(config).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture
def data_path(tmp_path):
    """A file of 23 pairs."""
    return write_rows(tmp_path / "pairs.jsonl", make_rows(23))


@pytest.fixture
def fit_module(policy, data_path, tmp_path):
    """Return a function that runs a small DPO fit and returns the module. Its arguments override options."""

    def fit(model=(), data=(), trainer=(), seed=0, ckpt_path=None):
        seed_everything(seed, verbose=False)
        module = PreferenceModule(
            **{"policy": policy, "objective": "dpo", "learning_rate": 1e-3} | dict(model)
        )
        data_options = {"path": data_path, "batch_size": 4, "val_fraction": 0} | dict(data)
        datamodule = PreferenceDataModule(**data_options)
        make_trainer(tmp_path, **dict(trainer)).fit(module, datamodule, ckpt_path=ckpt_path)
        return module

    return fit


@pytest.fixture
def record_steps(fit_module):
    """Return a function like `fit_module`'s that returns a `StepRecorder`, with the module as `module`."""

    def record(model=(), data=(), trainer=()):
        recorder = StepRecorder()
        recorder.module = fit_module(model, data, dict(trainer) | {"callbacks": [recorder]})
        return recorder

    return record


@pytest.fixture
def record_graphs(monkeypatch):
    """Return a function that makes a graph break an error, and returns the list that graphs are added to."""

    def record(backend=lambda graph, inputs: graph.forward):
        graphs = []

        def compile_graph(graph, inputs):
            graphs.append(graph)
            return backend(graph, inputs)

        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_graph, fullgraph=True))
        return graphs

    yield record
    compile_function.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def graphs(record_graphs):
    """The graphs that have been compiled. A graph break is an error."""
    return record_graphs()


@pytest.fixture
def write_study(policy, data_path):
    """Return a function that writes study.yaml, and returns the arguments that run it into `out`."""

    def write(**overrides):
        base = {
            "model": {"learning_rate": 1e-2, "lora": {"r": 4}},
            "trainer": {"accelerator": "cpu"},
            "data": {"val_fraction": 0.3, "batch_size": 4},
        }
        methods = {name: {"model": {"objective": name}} for name in ("dpo", "cdpo")}
        study = {"base": base, "methods": methods, "seeds": [0]} | overrides
        Path("study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
        return (
            f"study compare study.yaml --output out --model.policy {policy} --data.path {data_path}".split()
        )

    return write


@pytest.fixture
def read_study_results():
    """Return a function that reads the results of the study that `write_study` describes."""
    return lambda: [json.loads(line) for line in Path("out/results.jsonl").read_text().splitlines()]

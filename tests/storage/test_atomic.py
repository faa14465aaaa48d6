"""Full storage gives one line with the path, and leaves no partial output."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import save_file
from support.command_line import run_on_cpu
from support.models import make_tokenizer

from rdpo_lightning.errors import WriteError
from rdpo_lightning.storage.atomic import write_atomically
from rdpo_lightning.storage.outputs import Outputs


@contextmanager
def limit_file_size(byte_count):
    """Make writes fail in native code too, as they do on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def save_with_torch(path):
    with path.open("wb") as file:
        torch.save(torch.ones(100_000), file)


WRITERS = {
    "torch": save_with_torch,
    "safetensors": lambda path: save_file({"ones": torch.ones(1000)}, path),
    "tokenizers": lambda path: make_tokenizer().backend_tokenizer.save(str(path)),
    "pandas": lambda path: pd.DataFrame({"index": range(1000)}).to_csv(path),
    "matplotlib": lambda path: Figure().savefig(path, format="png"),
}


@pytest.mark.parametrize("library", WRITERS)
def test_failed_write_names_path_and_keeps_earlier_file(library):
    path = Path("out/result")
    path.parent.mkdir()
    path.write_text("earlier")
    with (
        pytest.raises(WriteError, match="^cannot write out/result: File too large$"),
        limit_file_size(1000),
        write_atomically(path) as temporary_path,
    ):
        WRITERS[library](temporary_path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_no_output_is_replaced_if_one_cannot_be_written():
    outputs = Outputs("audit", [Path("out/small"), Path("out/large")])
    outputs.write({"small": b"first", "large": b"first"})
    with pytest.raises(WriteError, match="out/large: File too large$"), limit_file_size(1000):
        outputs.write({"small": b"second", "large": bytes(2000)})
    assert Path("out/small").read_bytes() == Path("out/large").read_bytes() == b"first"
    assert len(list(Path("out").iterdir())) == 3  # With the manifest.


def test_full_cache_gives_one_line(policy, data_path):
    message = r"^rdpo: error: cannot write \S+/cache/rdpo_lightning/pairs-\w+: File too large$"
    with pytest.raises(SystemExit, match=message), limit_file_size(1000):
        run_on_cpu(f"predict --model.policy {policy} --data.path {data_path} --output scores.jsonl")
    assert not list(Path("cache/rdpo_lightning").glob("pairs-*"))


def test_full_tensorboard_log_gives_one_line(policy, data_path, capsys):
    command = (
        f"fit --model.policy {policy} --model.objective dpo --data.path {data_path} --data.batch_size 1 "
        "--trainer.default_root_dir runs --trainer.max_epochs 5 --trainer.enable_checkpointing false "
        "--trainer.enable_progress_bar false"
    )
    with (
        pytest.raises(SystemExit, match="^rdpo: error: cannot write runs: File too large$"),
        limit_file_size(8000),
    ):
        run_on_cpu(command)
    assert "Traceback" not in capsys.readouterr().err

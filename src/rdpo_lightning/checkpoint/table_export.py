"""A tabular policy's export."""

import json
import re
from pathlib import Path

import torch
from torch import Tensor

from ..errors import InputError, require, require_supported_format

FILE_NAME = "policy.json"
TABLE_FORMAT = 1


def write_table(directory: Path, logits: Tensor, beta: float) -> None:
    fields = {"format": TABLE_FORMAT, "beta": beta, "logps": logits.log_softmax(1).tolist()}
    directory.mkdir()
    (directory / FILE_NAME).write_text(json.dumps(fields) + "\n")


def read_table(directory: str | Path) -> tuple[Tensor, float]:
    """Return [states, actions] log-probabilities, and the β that they were trained with."""
    path = Path(directory).expanduser() / FILE_NAME
    require(path.is_file(), f"{directory} is not a tabular policy's export: it has no {FILE_NAME}")
    try:
        fields = json.loads(path.read_bytes())
        version = int(fields["format"])
        logps, beta = torch.tensor(fields["logps"], dtype=torch.float32), float(fields["beta"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    require_supported_format(path, version, TABLE_FORMAT)
    require(logps.ndim == 2 and logps.isfinite().all(), f"{path} is damaged: logps is not a finite table")
    return logps, beta


def find_newest_table(root: str | Path) -> Path:
    """Return the directory of the last table that `fit` exported under this root directory."""
    patterns = (f"export*/{FILE_NAME}", f"*/*/export*/{FILE_NAME}")
    paths = [path for pattern in patterns for path in Path(root).glob(pattern)]
    require(
        paths, f"no trained policy is under {root}; run `rdpo fit`, or pass --model.policy or --ckpt_path"
    )
    # Copying changes modification times, but not the numbers in `version_10/export-2`.
    return max(
        paths, key=lambda path: [int(text) for text in re.findall(r"\d+", str(path.relative_to(root)))]
    ).parent

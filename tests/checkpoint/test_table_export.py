"""Finding a tabular policy's export."""

from pathlib import Path

import torch

from rdpo_lightning.checkpoint.table_export import find_newest_table, write_table


def test_newest_table_has_highest_version_whatever_its_modification_time():
    directories = [
        Path("logs", name) for name in ("version_10/export-1", "version_10/export", "version_9/export-2")
    ]
    for directory in directories:
        directory.parent.mkdir(parents=True, exist_ok=True)
        write_table(directory, torch.zeros(2, 2), 0.1)
    assert find_newest_table(".") == directories[0]

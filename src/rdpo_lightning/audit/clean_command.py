"""The `rdpo clean` command that applies a review's decisions to an audited source."""

import json
import shlex
from pathlib import Path

from ..data.mixture import SourcePart

# Stands for a source that is not one file: a hub data set, a directory of shards, or rows in memory.
PLACEHOLDER_PATH = Path("data.jsonl")


def get_data_file(part: SourcePart) -> Path | None:
    """Return the absolute path of the file that has all of a source's rows, if there is one."""
    shards = part.source.shards
    return shards[0].absolute() if len(shards) == 1 and isinstance(shards[0], Path) else None


def build_clean_command(part: SourcePart) -> str:
    """Return a POSIX shell command, to be run in the directory that has `decisions.jsonl`."""
    path = get_data_file(part) or PLACEHOLDER_PATH
    args = ["rdpo", "clean", "--data.path", str(path)]
    if columns := part.columns.get_options():
        args += ["--data.columns", json.dumps(columns, ensure_ascii=False)]
    if part.source.sections:
        args += ["--data.subset", json.dumps(list(part.source.sections), ensure_ascii=False)]
    if part.name:
        args.append(f"--source={part.name}")  # A name may start with a hyphen.
    output_name = "-".join(filter(None, ["cleaned", part.name, path.name]))
    return shlex.join([*args, "--decisions", "decisions.jsonl", "--output", output_name])

"""Selecting among the checkpoints in a run's directory."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from ..errors import InputError, prefix_errors, require
from ..storage.atomic import TEMPORARY_PREFIX
from .files import read_checkpoint_summary
from .migrations import SHARDED_METADATA_FILE
from .schema import Checkpoint, RunRecord

log = logging.getLogger(__name__)
# The checkpoint's entries for the id that resumed runs share, and for whether its step was validated.
RUN_ID_KEY = "run_id"
VALIDATION_KEY = "validation_status"
Selector = Literal["best", "last"]
# `pathlib` reduces "s3://" to "s3:/". A scheme of one letter is a Windows drive.
_URL_PREFIX = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:[:/]")


@dataclass(frozen=True)
class _Candidate:
    path: Path
    summary: Checkpoint

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, read_checkpoint_summary(path))

    @property
    def run_id(self) -> str | None:
        """None if the checkpoint holds only parameters, or is from version 0.5.0 or earlier."""
        return self.summary.get(RUN_ID_KEY)

    def get_sort_key(self) -> tuple[int, bool, bool, int]:
        """Of the checkpoints of one step, that with the most recent callback state sorts last."""
        return (
            self.summary["global_step"],
            "callbacks" in self.summary,
            self.summary.get(VALIDATION_KEY) == "complete",
            self.path.stat().st_mtime_ns,
        )

    def read_record(self) -> RunRecord:
        with prefix_errors(str(self.path)):
            return RunRecord.read(self.summary | {"state_dict": {}})


def require_local_path(option: str, path: str | Path | None) -> None:
    require(not _URL_PREFIX.match(str(path)), f"{option} must be a local or mounted path, got the URL {path}")


def is_quality_metric(monitor: str | None) -> bool:
    """`monitor="step"` is Lightning's idiom for keeping the last k checkpoints, and selects no best one."""
    return monitor not in (None, "step", "epoch")


def find_checkpoint(
    path: str | Path, default: Selector = "best", root: str | Path = ".", run_directory: Path | None = None
) -> Path:
    """Resolve a `--ckpt_path`: a checkpoint, a directory, `DIRECTORY/best`, `DIRECTORY/last`, or either word.

    "best" is the checkpoint that `fit` exports, which is the last one unless the run monitors a metric.

    Args:
        default: The selector for a directory alone.
        root: The directory to search for a selector alone.
        run_directory: Restricts that search to the run that logged to this directory, and its continuations.
    """
    require_local_path("--ckpt_path", path)
    directory, selector = Path(path).expanduser(), str(default)
    if str(path) in ("best", "last") and not directory.exists():
        directory, selector = Path(root).expanduser(), str(path)
    else:
        run_directory = None
        if directory.name in ("best", "last") and not directory.exists():
            directory, selector = directory.parent, directory.name
    if run_directory and not directory.exists():  # The config's root is relative to another directory.
        directory = run_directory
    require(directory.exists(), f"no such checkpoint: {path}")
    if not directory.is_dir() or directory.suffix == ".ckpt" or (directory / SHARDED_METADATA_FILE).is_file():
        return directory
    candidates = _read_run(directory, run_directory)
    selected = _select_best(candidates) if selector == "best" else candidates[-1]
    log.info("Using %s, from step %d", selected.path, selected.summary["global_step"])
    return selected.path


def find_newest_checkpoint(path: str | Path) -> Path:
    """Like `find_checkpoint`, but a directory gives the checkpoint with the highest step."""
    return find_checkpoint(path, "last")


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the complete checkpoints under a directory, in the order of their steps."""
    return [candidate.path for candidate in _read_candidates(directory)]


def relocate_checkpoint(stored_path: str, stored_directory: str, current_directory: Path) -> Path:
    """Return the present location of a path that a checkpoint names, in case the run was moved or copied.

    That checkpoint was written to `stored_directory`, and is now in `current_directory`.
    """
    path = Path(os.path.normpath(current_directory / os.path.relpath(stored_path, stored_directory)))
    return path if path.exists() else Path(stored_path)


def _read_candidates(directory: Path) -> list[_Candidate]:
    candidates = [
        _Candidate.read(path)
        for path in directory.rglob("*.ckpt")
        if path.exists() and TEMPORARY_PREFIX not in str(path.relative_to(directory))
    ]
    for candidate in candidates:
        require("global_step" in candidate.summary, f"{candidate.path} was not written by rdpo_lightning")
    return sorted(candidates, key=_Candidate.get_sort_key)


def _read_run(directory: Path, run_directory: Path | None) -> list[_Candidate]:
    """Return the checkpoints of one run in the order of their steps, or raise if there are several runs."""
    candidates = _read_candidates(run_directory or directory)
    require(candidates, f"there is no checkpoint under {run_directory or directory}")
    if run_directory and (run_ids := {candidate.run_id for candidate in candidates} - {None}):
        continuations = [other for other in _read_candidates(directory) if other.run_id in run_ids]
        candidates = sorted([*candidates, *continuations], key=_Candidate.get_sort_key)
    # A record of an older format has fewer fields, so each is compared with one of the newest format.
    records = [candidate.read_record() for candidate in candidates]
    reference = max(records, key=lambda record: record.source_format)
    if len({candidate.run_id for candidate in candidates} - {None}) > 1 or any(
        record.list_training_differences(reference) for record in records
    ):
        newest = {candidate.run_id or candidate.path.parent: str(candidate.path) for candidate in candidates}
        raise InputError(
            f"{directory} holds the checkpoints of several runs; pass one run's directory or one checkpoint "
            f"as --ckpt_path: {', '.join(sorted(newest.values()))}"
        )
    return candidates


def _select_best(candidates: list[_Candidate]) -> _Candidate:
    """Follow the `best_model_path` of the first monitoring `ModelCheckpoint` in the newest callback state."""
    newest = next((other for other in reversed(candidates) if "callbacks" in other.summary), candidates[-1])
    states = newest.summary.get("callbacks", {}).values()
    state: Checkpoint = next((state for state in states if is_quality_metric(state.get("monitor"))), {})
    if not state.get("best_model_path"):
        return candidates[-1]
    path = relocate_checkpoint(state["best_model_path"], state["dirpath"], newest.path.parent)
    require(
        path.exists(),
        f"the checkpoint with the best {state['monitor']}, {path}, no longer exists; "
        f"the last one is {candidates[-1].path}",
    )
    return _Candidate.read(path)

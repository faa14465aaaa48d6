"""One run of a study: train or resume, test, and record the metrics."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd

from ..checkpoint.discovery import list_checkpoints
from ..checkpoint.files import read_checkpoint_summary
from ..errors import DivergedError
from ..modules.preference import PreferenceModule
from ..parsing.error_messages import format_user_error
from ..parsing.lightning_cli import RdpoCLI
from ..storage.atomic import write_json_lines
from .equal_kl import EqualKLEvaluation
from .pair_metrics import build_pair_index, hash_pair_index, write_pair_metrics

TRIAL_FILE = "trial.json"
OUTCOME_FILE = "outcome.json"


class _TrialCLI(RdpoCLI):
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.settings = json.loads((directory / TRIAL_FILE).read_bytes())
        self.outcome: dict[str, Any] = {}
        self._evaluation: EqualKLEvaluation | None = None
        resume_args = ["--ckpt_path", str(directory)] if list_checkpoints(directory) else []
        super().__init__(["fit", *self.settings["args"], *resume_args])

    def before_fit(self) -> None:
        self._start_time = time.perf_counter()
        if isinstance(self.model, PreferenceModule) and self.model.evaluation:
            self._evaluation = EqualKLEvaluation(self.model.detach_evaluation(), self.settings["kl"])
            self.trainer.callbacks.append(self._evaluation)  # type: ignore[attr-defined]

    def after_fit(self) -> None:
        seconds = round(time.perf_counter() - self._start_time, 1)
        self.outcome = {"export": str(self.model.export_dir.relative_to(self.directory)), "seconds": seconds}
        if not (checkpoint_count := self.settings["checkpoints"]):
            return
        paths = self._list_averaged_checkpoints()
        pair_tables, sample_metrics = [], []
        for path in paths[-checkpoint_count:] if paths and checkpoint_count > 1 else [None]:
            self.trainer.test(self.model, datamodule=self.datamodule, ckpt_path=path, verbose=False)
            columns = {name: values.double().numpy() for name, values in self.model.report.figures.items()}
            pair_tables.append(pd.DataFrame(columns))
            sample_metrics.append(self._evaluation.metrics if self._evaluation else {})
        pair_metrics = pd.concat(pair_tables).groupby(level=0).mean()
        pair_metrics.index = build_pair_index(self.datamodule, self.model.report.rows)
        if self.trainer.is_global_zero:
            write_pair_metrics(pair_metrics, self.directory)
        self.outcome |= {
            "figures": pair_metrics.mean().to_dict() | pd.DataFrame(sample_metrics).mean().to_dict(),
            "checkpoints": len(pair_tables),
            "test_hash": hash_pair_index(pair_metrics.index),
            "curve": self._evaluation.curve if self._evaluation else [],
        }

    def _list_averaged_checkpoints(self) -> list[Path]:
        """Return one checkpoint for each step. An earlier `latest.ckpt` only marks an interruption."""
        paths = list_checkpoints(self.directory)
        path_by_step = {
            read_checkpoint_summary(path)["global_step"]: path
            for path in paths
            if path == paths[-1] or not path.name.startswith("latest")
        }
        return list(path_by_step.values())


def run_trial(directory: Path) -> None:
    """Write an outcome unless the run is interrupted. Divergence is a result; other errors are not."""
    try:
        trial = _TrialCLI(directory)
        if trial.trainer.is_global_zero:
            write_json_lines(directory / OUTCOME_FILE, [trial.outcome])
    except Exception as error:
        if not (message := format_user_error(error)):
            raise
        write_json_lines(
            directory / OUTCOME_FILE, [{"diverged" if isinstance(error, DivergedError) else "error": message}]
        )
        sys.exit(message)

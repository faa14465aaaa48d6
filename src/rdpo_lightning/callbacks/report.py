"""Metric logging, and the table of evaluation results."""

import time

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..generation.evaluation import MetricSection
from ..metrics import Metrics
from ..reports.intervals import Estimate, compute_intervals

_NAME_WIDTH = 24


class Report(Callback):
    """Logs training metrics once per optimizer step, and held-out metrics once per evaluation.

    Attributes:
        table: The last validation's or test's means, beside the reference's, as text.
        rows: The source row of each pair in that evaluation.
        figures: Each metric for each of those pairs.
        validated_step: The step of the current `fit`'s last validation.
    """

    def __init__(self) -> None:
        self.table = ""
        self.rows: list[int] = []
        self.figures: Metrics = {}
        self.validated_step: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.table, self.validated_step = "", None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_start_time = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_start_time = time.perf_counter()
        if not trainer.sanity_checking:
            self.validated_step = trainer.global_step

    def log_step(
        self, module: LightningModule, metrics: Metrics, pair_count: int, learning_rate: float
    ) -> None:
        start_time, self._step_start_time = self._step_start_time, time.perf_counter()
        rates = {
            "learning_rate": learning_rate,
            "pairs_per_second": pair_count / (self._step_start_time - start_time),
        }
        for name, value in ({name: values.mean() for name, values in metrics.items()} | rates).items():
            # These stay on the CPU: the progress bar reads them after every micro-batch.
            module.log(f"train/{name}", torch.as_tensor(value), prog_bar=name == "loss", batch_size=1)

    def start_evaluation(self, rows: list[int], metrics: Metrics, table: str = "") -> None:
        self.rows, self.figures, self.table = rows, metrics, table

    def add_section(
        self, module: LightningModule, section: MetricSection, estimates: dict[str, Estimate] | None = None
    ) -> None:
        """Log the section's means, and append them to `table`. A test also gets confidence intervals.

        Args:
            estimates: The policy's metrics that are not means. They follow the others.
        """
        trainer = module.trainer
        prefix = "test" if trainer.testing else "eval"
        if section.source:
            prefix += f"/{section.source}"
        intervals = compute_intervals(section.metrics, section.prompt_ids) if trainer.testing else {}
        columns = {"reference": section.reference_metrics, "policy": section.metrics}
        if not section.reference_metrics:
            columns = {"mean": section.metrics}
        header = " " * _NAME_WIDTH + "".join(f"{title:>11}" for title in columns)
        lines = [section.title, f"{header}   95% interval" if intervals else header]
        rows = {name: [column[name].mean().item() for column in columns.values()] for name in section.metrics}
        for name, estimate in (estimates or {}).items():
            rows[name], intervals[name] = [estimate.value], estimate.interval
        logged = {}
        for name, values in rows.items():
            logged[f"{prefix}/{name}"] = values[-1]
            cells = "".join(f"{value:>11.4f}" for value in values)
            lines.append(f"{name:<{_NAME_WIDTH}}{cells:>{len(header) - _NAME_WIDTH}}")
            if intervals:
                interval = intervals[name]
                lines[-1] += f"   {interval}"
                logged |= {f"{prefix}/{name}/low": interval.low, f"{prefix}/{name}/high": interval.high}
        if not trainer.sanity_checking:
            self.table = "\n\n".join(filter(None, [self.table, "\n".join(lines)]))
        # The metrics already cover every rank. `sync_dist` only suppresses Lightning's warning.
        module.log_dict(logged, sync_dist=trainer.world_size > 1)

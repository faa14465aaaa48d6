"""Executing a study's pending runs, and storing their results."""

import json
import logging
from contextlib import closing
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from jsonargparse import Namespace

from ..checkpoint.metadata import TrainingMetadata
from ..data.formatting import Formatting
from ..datamodules.preference import PreferenceDataModule
from ..errors import InputError, require, require_supported_format
from ..modules.language import LanguageModule
from ..parsing.arguments import build_component_parser, instantiate_components
from ..parsing.error_messages import format_user_error
from ..storage.atomic import write_json_lines
from ..storage.outputs import Outputs
from .design import SFT_METHOD, Design, Run, RunRecord
from .pair_metrics import describe_test_data, find_mismatched_groups, restrict_to_common_pairs
from .report import REPORT_FILES, write_report
from .tables import select_score_metric
from .trial import OUTCOME_FILE, TRIAL_FILE
from .workers import LOG_FILE, run_trials

log = logging.getLogger(__name__)
RESULTS_FORMAT = 1
LOCK_FILE = ".rdpo-study.lock"


class Study:
    """A design and its output directory.

    Args:
        design: The runs to compare.
        output: The directory for the runs, results.jsonl and the report.
        worker_module: The name of the module that runs one trial as `__main__`, from the trial's directory.

    Attributes:
        results: Each finished run's record by its key, including those of earlier designs.
    """

    def __init__(self, design: Design, output: Path, worker_module: str) -> None:
        self.design = design
        self.output_directory = output.expanduser().resolve()
        self.worker_module = worker_module
        self.results: dict[str, RunRecord] = {}
        self._parser = build_component_parser("study compare")
        self._results_path = self.output_directory / "results.jsonl"

    def run(self, runs: list[Run], worker_count: int) -> str:
        """Execute those of `runs` that have no result, and return the report's tables as Markdown.

        The report covers every finished run of the design, and is written even if a run fails.
        """
        self._read_results()
        report_paths = [self.output_directory / name for name in REPORT_FILES]
        outputs = Outputs("study compare", report_paths, self.design.list_input_paths(), bool(self.results))
        try:
            lock = FileLock(self.output_directory / LOCK_FILE, timeout=0).acquire()
        except Timeout:
            raise InputError(f"another study is running in {self.output_directory}") from None
        with lock:
            self._read_results()  # Another study may have ended since.
            pending_runs = [run for run in runs if not self._is_finished(run)]
            self._validate_runs(pending_runs)
            self._require_same_test_data()
            log.info("%d of %d runs are done.", len(runs) - len(pending_runs), len(runs))
            sft_runs = {run.sft_run.key: run.sft_run for run in pending_runs if run.sft_run}
            try:
                pending_sft_runs = [run for run in sft_runs.values() if self._find_export(run) is None]
                self._execute_runs(pending_sft_runs, worker_count)
                self._execute_runs(pending_runs, worker_count)
            finally:
                directories = {run.key: self.output_directory / run.directory for run in self.design.runs}
                records, pair_metrics = restrict_to_common_pairs(self._list_records(), directories)
                markdown = write_report(self.design, records, pair_metrics, outputs) if records else ""
        return markdown

    def _is_finished(self, run: Run) -> bool:
        """A result with no `test_hash` may include another method's training pairs if their data differ."""
        record = self.results.get(run.key)
        if record is None:
            return False
        return "test_hash" in record or "diverged" in record or not self.design.varies_data_by_method

    def _list_records(self) -> list[RunRecord]:
        return [self.results[run.key] for run in self.design.runs if self._is_finished(run)]

    def _read_results(self) -> None:
        if not self._results_path.exists():
            return
        for line_number, line in enumerate(self._results_path.read_bytes().splitlines(), start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                # The file is rewritten, so it must not be another program's.
                missing_keys = sorted(RunRecord.__required_keys__ - set(record))
                require(not missing_keys, f"it lacks {', '.join(missing_keys)}")
                self.results[record["key"]] = record
                require_supported_format("it", record["format"], RESULTS_FORMAT)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"{self._results_path}, line {line_number}, is not a valid study result: {error}"
                ) from None

    def _validate_runs(self, runs: list[Run]) -> None:
        """Instantiate each method and each condition once, so that a config error precedes any training."""
        validated_methods: set[str] = set()
        validated_conditions: set[str] = set()
        for run in runs:
            if run.method in validated_methods and run.condition in validated_conditions:
                continue
            validated_methods.add(run.method)
            validated_conditions.add(run.condition)
            self._instantiate_run(run)

    def _require_same_test_data(self) -> None:
        """Raise if a condition's methods would be tested on other files, labels or held-out prompts."""
        design = self.design
        if not design.varies_data_by_method:
            return
        descriptions = {
            (run.condition, run.method): describe_test_data(self._instantiate_run(run).data)
            for run in design.runs
            if run.seed == design.seeds[0]
        }
        for (condition, method), actual in descriptions.items():
            expected = descriptions[condition, design.baseline]
            differences = [name for name in actual | expected if actual.get(name) != expected.get(name)]
            require(
                not differences,
                f"{condition}: {method} and {design.baseline} would be tested on different labels, since "
                f"they differ in {', '.join(differences)}; set data.test_path in base, and read it with "
                "the same options in every method",
            )

    def _instantiate_run(self, run: Run) -> Namespace:
        """Return the run's `model` and `data`. No parameters are loaded."""
        try:
            with TemporaryDirectory() as directory:
                components = instantiate_components(
                    self._parser, self._prepare_fit_args(run, Path(directory))
                )
            require(
                isinstance(components.model, LanguageModule),
                f"model must be a module that tunes a language model, got {type(components.model).__name__}",
            )
            require(
                isinstance(components.data, PreferenceDataModule),
                f"data must be a PreferenceDataModule, got {type(components.data).__name__}",
            )
        except Exception as error:
            if message := format_user_error(error):
                raise InputError(f"{run.condition} / {run.method}: {message}") from None
            raise
        return components

    def _prepare_fit_args(self, run: Run, directory: Path) -> list[str]:
        """Write the run's configs in `directory`, and return the arguments of `rdpo fit`."""
        args = []
        for index, config in enumerate(run.configs):
            config_path = directory / f"layer-{index}.json"
            write_json_lines(config_path, [config])
            args.append(f"--config={config_path}")
        return [*args, *self.design.options, f"--seed_everything={run.seed}"]

    def _find_export(self, run: Run) -> Path | None:
        """Return the run's export directory, or None if it has none on disk."""
        record = self.results.get(run.key)
        if record is None or not record.get("export"):
            return None
        export_directory = self.output_directory / run.directory / record["export"]
        return export_directory if export_directory.is_dir() else None

    def _execute_runs(self, runs: list[Run], worker_count: int) -> None:
        run_by_directory = {self.output_directory / run.directory: run for run in runs}
        for directory, run in run_by_directory.items():
            self._prepare_trial(run, directory)
        with closing(
            run_trials(list(run_by_directory), worker_count, self.worker_module)
        ) as finished_directories:
            for finished_count, directory in enumerate(finished_directories, start=1):
                run = run_by_directory[directory]
                record = self._record_outcome(run, directory)
                log.info("[%d/%d] %s: %s", finished_count, len(runs), run, _summarize_record(record))
                find_mismatched_groups(self._list_records())  # Raises before more runs are wasted.

    def _prepare_trial(self, run: Run, directory: Path) -> None:
        """Write the worker's input files, and remove the outcome of any earlier attempt."""
        keeps_rdpo_default = run.method in self._methods_with_rdpo_default
        args = [
            *self._get_template_args(run.condition),
            *(["--model.objective=rdpo"] if keeps_rdpo_default else []),
            *self._prepare_fit_args(run, directory),
            f"--trainer.default_root_dir={directory}",
        ]
        if run.sft_run:
            args.append(f"--model.policy={self._find_export(run.sft_run)}")
        checkpoint_count = 0 if run.method == SFT_METHOD else self.design.checkpoints
        trial = {"args": args, "kl": self.design.kl, "checkpoints": checkpoint_count}
        write_json_lines(directory / TRIAL_FILE, [trial | {"keeps_rdpo_default": keeps_rdpo_default}])
        (directory / OUTCOME_FILE).unlink(missing_ok=True)

    def _get_template_args(self, condition: str) -> list[str]:
        """Keep the plain template in a condition that version 0.4.0 began with it, for comparability."""
        for run in self.design.runs:
            if run.condition != condition:
                continue
            export_directory = self._find_export(run)
            if export_directory is None:
                continue
            metadata = TrainingMetadata.read(str(export_directory))
            if metadata and metadata.formatting == Formatting("plain"):
                return ["--data.template=plain"]
        return []

    @cached_property
    def _methods_with_rdpo_default(self) -> set[str]:
        """The methods that a version up to 0.6.0 began. If they name no objective, all their runs use κ̂."""
        methods = set()
        for run in self.design.runs:
            trial_path = self.output_directory / run.directory / TRIAL_FILE
            trial = json.loads(trial_path.read_bytes()) if trial_path.exists() else None
            stored = self.results.get(run.key) or trial
            if stored and stored.get("keeps_rdpo_default", True):
                methods.add(run.method)
        return methods

    def _record_outcome(self, run: Run, directory: Path) -> RunRecord:
        """Add the outcome in `directory` to results.jsonl, or raise `InputError` if the run failed."""
        outcome_path = directory / OUTCOME_FILE
        if not outcome_path.exists():
            # If a full disk is why the worker wrote no outcome and no log, this raises with that cause.
            write_json_lines(
                outcome_path, [{"error": f"stopped before it finished; see {directory / LOG_FILE}"}]
            )
        outcome = json.loads(outcome_path.read_bytes())
        error = outcome.get("error")
        # Divergence is a valid result for a method, but the other runs need the SFT run's export.
        if not error and run.method == SFT_METHOD:
            error = outcome.get("diverged")
        require(not error, f"{run}: {error}")
        outcome["keeps_rdpo_default"] = run.method in self._methods_with_rdpo_default
        identity = {"condition": run.condition, "method": run.method, "seed": run.seed}
        self.results[run.key] = identity | outcome | {"key": run.key, "format": RESULTS_FORMAT}
        write_json_lines(self._results_path, self.results.values())
        return self.results[run.key]


def _summarize_record(record: RunRecord) -> str:
    """Return the score, the divergence message or "done", for the progress log."""
    if metrics := record.get("figures"):
        score_metric = select_score_metric(metrics)
        return f"{score_metric} {metrics[score_metric]:.3f}"
    return record.get("diverged", "done")

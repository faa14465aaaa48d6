"""LightningCLI with this project's classes and defaults."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins.environments import SLURMEnvironment

from ..callbacks.predictions import PredictionWriter
from ..callbacks.tensorboard import RunLogger
from ..checkpoint.discovery import find_checkpoint, require_local_path
from ..checkpoint.files import read_checkpoint
from ..checkpoint.schema import RunRecord
from ..datamodules.preference import PreferenceDataModule
from ..distributed.device import select_precision
from ..errors import InputError, require
from ..internals.lightning import ExtensibleCLI, disable_requeue_checkpoint
from ..modules.base import PairModule
from ..modules.components import get_class_path
from ..modules.default_method import UnnamedObjective, has_earlier_default_method
from ..objectives import RDPO
from ..storage.atomic import name_write_errors
from ..strategies.fsdp import BlockFSDPStrategy
from .aliases import accept_short_names
from .arguments import expand_arguments
from .next_commands import format_next_commands
from .saved_config import ResolvedConfigWriter


class _MetricsPrinter(Callback):
    """The Trainer's own callbacks run before the module's, so the table precedes the export's messages."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PairModule)
        if pl_module.report.table and trainer.is_global_zero:
            print(f"\n{pl_module.report.table}\n")


def _is_run_directory(directory: Path) -> bool:
    return (directory / "config.yaml").is_file() and any(directory.glob("checkpoints/*.ckpt"))


def _name_earlier_default_method(model_options: Namespace) -> None:
    """Name the "rdpo" objective unless the options name a method. The saved config then names it too."""
    if "objective" not in model_options or model_options.uncertainty:
        return
    objective = model_options.objective
    if objective is None:
        model_options.objective = "rdpo"
    elif isinstance(objective, Namespace) and objective.class_path == get_class_path(UnnamedObjective):
        objective.class_path = get_class_path(RDPO)


class RdpoCLI(ExtensibleCLI):
    """Preference tuning with Robust DPO."""

    def __init__(self, args: list[str]) -> None:
        self._command, *options = args
        parser_options = {"exit_on_error": False}
        with accept_short_names(), ExitStack() as self._exit_stack:
            super().__init__(
                PairModule,
                LightningDataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                args=[self._command, *expand_arguments(options)],
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                save_config_callback=ResolvedConfigWriter,
                save_config_kwargs={"save_to_log_dir": False},
                parser_kwargs={"prog": "rdpo", **parser_options, self._command: dict(parser_options)},
                trainer_defaults={
                    "log_every_n_steps": 1,
                    "num_sanity_val_steps": 0,
                    "inference_mode": False,
                    "enable_model_summary": False,
                },
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Return only the command that runs, because building each command's parser is slow."""
        return {self._command: ExtensibleCLI.subcommands()[self._command]}

    def extend_subcommand_parser(self, parser: LightningArgumentParser, subcommand: str) -> None:
        if subcommand == "predict":
            parser.add_argument(
                "--output", type=Path, required=True, help="Write each pair's scores to this JSON Lines file."
            )
        if subcommand in ("validate", "test"):
            parser.set_defaults(verbose=False)

    def resolve_checkpoint_path(self) -> None:
        config = self.config[self.config.subcommand]
        # The Trainer's default logger would already open the URL's file system.
        require_local_path("--trainer.default_root_dir", config.trainer.default_root_dir)
        if not config.ckpt_path:
            return
        # A saved config names its run, among the others under the same root.
        config_directories = [Path(path.absolute).parent for path in config.config or []]
        path = find_checkpoint(
            config.ckpt_path,
            "last" if self.config.subcommand == "fit" else "best",
            config.trainer.default_root_dir or ".",
            next((parent for parent in config_directories if _is_run_directory(parent)), None),
        )
        # A damaged file is reported before the model is loaded.
        checkpoint = read_checkpoint(path, config.get("weights_only") is not False)
        if has_earlier_default_method(RunRecord.read(checkpoint)):
            _name_earlier_default_method(config.model.init_args)
        config.ckpt_path = str(path)

    def before_instantiate_classes(self) -> None:
        trainer = self.config[self.config.subcommand].trainer
        # Loggers write in the run's directory, and their errors have no path.
        self._exit_stack.enter_context(name_write_errors(trainer.default_root_dir or Path.cwd()))
        if trainer.precision is None and not trainer.plugins:
            trainer.precision = select_precision(trainer.accelerator)
        if trainer.max_epochs is None and trainer.max_steps == -1 and trainer.max_time is None:
            trainer.max_epochs = 1
        if self.subcommand != "fit" and trainer.logger is None:
            trainer.logger = False
        if self.subcommand != "fit":
            self.save_config_callback = None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer_config = self.config_init[self.config.subcommand].trainer
        if trainer_config.strategy == "fsdp":  # Lightning refuses its own class on a CPU.
            kwargs["strategy"] = BlockFSDPStrategy()
        try:
            trainer = super().instantiate_trainer(**kwargs)
        except ValueError as error:
            raise InputError(str(error)) from error
        if trainer_config.logger in (None, True) and not trainer_config.fast_dev_run:
            trainer.logger = RunLogger(trainer.default_root_dir, version=SLURMEnvironment.job_id())
        trainer.callbacks.append(_MetricsPrinter())  # type: ignore[attr-defined]
        if self.subcommand != "fit" and not self.config[self.config.subcommand].ckpt_path:
            disable_requeue_checkpoint(trainer)
        return trainer

    def before_predict(self) -> None:
        require(
            isinstance(self.datamodule, PreferenceDataModule),
            f"predict needs a PreferenceDataModule, got {type(self.datamodule).__name__}; "
            "for the gridworld, use `rdpo test`",
        )
        writer = PredictionWriter(self.config.predict.output, self.datamodule.input_paths)
        self.trainer.callbacks.append(writer)  # type: ignore[attr-defined]

    def after_test(self) -> None:
        if self.model.report.table and self.trainer.is_global_zero:
            print(self.model.report.table)

    after_validate = after_test

    def after_fit(self) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ResolvedConfigWriter) and self.trainer.is_global_zero:
                print(f"\n{format_next_commands(self.model, callback.path)}")

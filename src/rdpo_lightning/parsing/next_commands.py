"""The commands that `rdpo fit` suggests when it ends."""

import shlex
from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger

from ..callbacks.best_checkpoint import is_checkpointing_enabled
from ..checkpoint.feature_kappa import FILE_NAME as KAPPA_FILE_NAME
from ..modules.base import PairModule
from ..modules.language import LanguageModule


def format_next_commands(module: PairModule, config_path: Path) -> str:
    """Return a comment and a shell command for each thing that can be done with the finished run."""
    commands: dict[str, list[object]] = {}
    run_options = _list_run_options(module, config_path)
    if not isinstance(module, LanguageModule) or "val" in module.data.splits or "test" in module.data.sources:
        commands["Test it"] = ["rdpo", "test", *run_options]
    if isinstance(module, LanguageModule) and module.task == "reward":
        commands["Score pairs"] = [
            "rdpo",
            "predict",
            *run_options,
            "--output",
            config_path.with_name("scores.jsonl"),
        ]
    elif isinstance(module, LanguageModule):
        commands["Prompt it"] = ["rdpo", "generate", *_list_generation_options(module)]
    if isinstance(logger := module.trainer.logger, TensorBoardLogger):
        commands["See the curves"] = ["tensorboard", "--logdir", logger.root_dir]
    return "\n".join(f"{title}:\n  {shlex.join(map(str, command))}" for title, command in commands.items())


def _list_run_options(module: PairModule, config_path: Path) -> list[object]:
    """The config has the data's options. Without a logger, "best" could be another run's checkpoint."""
    if (
        module.trainer.logger
        and is_checkpointing_enabled(module.trainer)
        and config_path.name == "config.yaml"
    ):
        return ["--config", config_path, "--ckpt_path", "best"]
    options: list[object] = ["--config", config_path, "--model.policy", module.export_dir]
    if isinstance(module, LanguageModule) and module.spec.lora:  # The export replaces both.
        options += ["--model.lora", "null"]
        if module.loader.quantization:
            options += ["--model.quantization", "null"]
    return options


def _list_generation_options(module: LanguageModule) -> list[object]:
    assert module.export_dir
    options: list[object] = ["--model.policy", module.export_dir]
    if module.loader.trust_remote_code:
        options += ["--model.trust_remote_code", "true"]
    if not (module.export_dir / KAPPA_FILE_NAME).is_file():
        options += ["--strength", 0]
    return [*options, "--prompt", "Hello!"]

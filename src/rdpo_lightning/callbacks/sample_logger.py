"""Logging the policy's completions to TensorBoard."""

import re
from dataclasses import replace
from typing import Protocol, runtime_checkable

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from ..data.messages import format_content
from ..distributed.collectives import all_gather_list
from ..errors import InputError, require, require_minimum
from ..generation.prompt_set import PromptSet, SamplingContext


@runtime_checkable
class SamplingModule(Protocol):
    """A LightningModule whose policy can generate text."""

    def check_can_sample(self, max_new_tokens: int, option: str) -> None: ...

    def build_sampling_context(self) -> SamplingContext: ...


class SampleLogger(Callback):
    """Writes the policy's completions of a few fixed prompts to TensorBoard, at the start and at validations.

    Args:
        prompts: The number of validation prompts to complete; training prompts if there are none.
        new_tokens: The maximum number of tokens in a completion.
        seed: Selects the prompts. Every call uses the same random numbers, so only the policy changes.
    """

    def __init__(self, prompts: int = 4, new_tokens: int = 64, seed: int = 0) -> None:
        require_minimum("SampleLogger's prompts", prompts, 1)
        require_minimum("SampleLogger's new_tokens", new_tokens, 1)
        require_minimum("SampleLogger's seed", seed, 0)
        self.prompts = prompts
        self.new_tokens = new_tokens
        self.seed = seed

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, SamplingModule):
            raise InputError(f"SampleLogger needs a language model, got {type(pl_module).__name__}")
        self._loggers = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        require(self._loggers or stage != "fit", "SampleLogger needs a TensorBoard logger")
        pl_module.check_can_sample(self.new_tokens, "SampleLogger")
        self._prompt_set: PromptSet | None = None  # A resumed run with no step left only validates.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, SamplingModule)
        context = pl_module.build_sampling_context()
        context = replace(context, device_context=replace(context.device_context, is_quiet=True))
        self._prompt_set = PromptSet(context, self.prompts, self.new_tokens, self.seed)
        self._logged_step = -1
        self._log_samples(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_samples(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_samples(trainer)

    def _log_samples(self, trainer: Trainer) -> None:
        if self._prompt_set is None or trainer.global_step == self._logged_step:
            return
        self._logged_step, prompt_set = trainer.global_step, self._prompt_set
        samples = prompt_set.sample(prompt_set.context.policy, 1, stream=0)
        entries = [
            (row.index, _format_sample(format_content(row.prompt), text))
            for row, (text,) in zip(prompt_set.rows, samples.texts, strict=True)
        ]
        for row_index, markdown in all_gather_list(entries):
            for logger in self._loggers:
                logger.experiment.add_text(f"samples/row {row_index}", markdown, trainer.global_step)


def _format_sample(prompt: str, completion: str) -> str:
    return f"Prompt\n\n{_format_code_block(prompt)}\n\nResponse\n\n{_format_code_block(completion)}"


def _format_code_block(text: str) -> str:
    """Return a Markdown code block that no text can end, since every line is indented."""
    return "    " + re.sub(r"\r\n|\r|\n", "\n    ", text)

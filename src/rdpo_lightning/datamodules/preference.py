"""The DataModule behind `--data.path`."""

import logging
from dataclasses import fields, replace
from functools import cached_property, partial, reduce
from operator import or_
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
lazy import pandas as pd

from ..checkpoint.metadata import Holdout
from ..data.chat.template import load_template_source
from ..data.columns import Columns
from ..data.corruption import Change, Corruption
from ..data.dataset import TokenizedDataset
from ..data.formatting import (
    Formatting,
    FormattingOptions,
    SourceProfile,
    Template,
    choose_mixture_formattings,
)
from ..data.loaders import (
    EvaluationLoader,
    batch_distinct_completions,
    batch_examples,
    collate_distinct_completions,
)
from ..data.mixture import (
    CombinedSource,
    MixtureEntry,
    Source,
    combine_sources,
    find_evaluation_source,
    name_sources,
)
from ..data.rows import Pairing, Row
from ..data.sampler import TokenBudget
from ..data.sources import DataInput, check_data_path, describe_input
from ..data.split import Split
from ..data.trained_prompts import TrainedPrompts
from ..data.truncation import Limits
from ..errors import InputError, escape_control_characters, require, require_choice, require_minimum
from ..storage.atomic import find_unused_path, write_json_lines
from ..trainer_state import get_device_context, get_run_directory
from .base import PairDataModule
from .context import DataContext
from .exclusion import Exclusion
from .selection import SelectionOptions, StageSelection
from .step_schedule import build_train_sampler
from .tokenization import SourceTokenizer, read_rows

log = logging.getLogger(__name__)
# The sources that can provide each stage's held-out pairs, in order of preference.
_HELD_OUT_ROLES = {"fit": ["val"], "validate": ["val"], "test": ["test", "val"], "predict": []}


def _check_mixture_options(paths: dict[str, DataInput], **source_options: object) -> None:
    require(
        "train" not in paths,
        "pass --data.path or --data.mixture, not both; --data.mixture null removes a config's mixture",
    )
    for name, value in source_options.items():
        applies_to_evaluation_path = name == "columns" and paths
        require(
            not value or applies_to_evaluation_path,
            f"--data.{name} does not apply to --data.mixture; set {name} in each source that needs it",
        )


class PreferenceDataModule(PairDataModule):
    """Preference pairs from a file, a directory, the hub or memory, in any of the common formats.

    Args:
        path: Read the pairs from this JSONL, JSON, CSV, TSV, xlsx or Parquet file, directory, or hub data
            set. In Python it may be a `Dataset`, a `DatasetDict`, a DataFrame or a list of rows.
        val_path: Validate on these pairs. Without them or a validation split, a fraction of the prompts is
            held out.
        test_path: Test on these pairs. The default is the test split, or else the validation pairs, or else
            the pairs of `path` that were not trained on.
        val_fraction: Hold out this fraction of the prompts for validation. The default is 0.05, and 0 holds
            out none.
        batch_size: Train on this many pairs in each optimizer step, over all devices.
        max_length: Limit a prompt plus one completion to this many tokens.
        token_budget: Limit a forward pass to this many tokens, which saves memory and does not change the
            gradient. The default is what a GPU's memory allows, and 1,024 elsewhere.
        max_pairs: Train on only this many pairs, from the start of the data.
        split_seed: Select the held-out prompts with this seed. The order of training follows
            `seed_everything`.
        columns: Name the columns that are not recognized automatically.
        template: Format the rows in this way. "auto" applies the chat template to messages and to
            question-and-answer text, and leaves continuations as they are. "chat" and "inst" ("[INST] prompt
            [RESP] response") apply to all rows. "plain" leaves text as it is, and joins messages with blank
            lines.
        pairing: From a row with ranked completions, take "all" pairs, the "adjacent" ones, or only the
            "extremes".
        subset: Read only these configurations of a hub data set, subdirectories of a directory, or sheets of
            a workbook.
        split: Read only the split of `path` that has this name.
        max_prompt_length: Limit a prompt to this many tokens.
        overlong: Either "truncate" or "drop" a pair that is over a length limit.
        max_test_pairs: Test on a sample of this many pairs.
        corruption: Flip or thin the training pairs, for an experiment.
        chat_template: Replace the policy's chat template with this Jinja file, or with this model's template.
        chat_template_kwargs: Pass these variables to the chat template, such as {enable_thinking: false}.
        on_bad_row: Either "stop" at a row that cannot be used, or "skip", count and list it.
        keep_trained_prompts: Also evaluate on prompts that the model or an ancestor was trained on.
        mixture: Read these sources instead of `path`. Each has its own layout, and a fraction or a count.

    Attributes:
        datasets: Each source that has been tokenized, by its role: "train", "val" or "test".
        splits: The current stage's examples, under "train", "val", "test" or "predict".
        roles: The role of the source that each of those splits comes from.
        changes: The pairs that `corruption` flipped or removed.
        holdout: Which prompts of the training source are held out.
        exclusion: Which of the stage's validation or test examples were trained on.
    """

    default_path: str | None = None
    hub_subset_option = "name"
    # Sampled rows are continuations whatever their whitespace, and an empty one is a real sample.
    has_sampled_rows = False

    def __init__(
        self,
        path: DataInput | None = None,
        val_path: DataInput | None = None,
        test_path: DataInput | None = None,
        val_fraction: float | None = None,
        batch_size: int = 16,
        max_length: int = 1024,
        token_budget: int | None = None,
        max_pairs: int | None = None,
        split_seed: int = 0,
        columns: Columns | None = None,
        template: Template = "auto",
        pairing: Pairing = "all",
        subset: list[str] | str | None = None,
        split: str | None = None,
        max_prompt_length: int | None = None,
        overlong: Literal["truncate", "drop"] = "truncate",
        max_test_pairs: int | None = None,
        corruption: Corruption | None = None,
        chat_template: str | Path | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        on_bad_row: Literal["stop", "skip"] = "stop",
        keep_trained_prompts: bool = False,
        mixture: list[MixtureEntry] | None = None,
    ) -> None:
        super().__init__()
        require(
            0 <= (val_fraction or 0) < 1,
            f"--data.val_fraction must be at least 0 and below 1, got {val_fraction}",
        )
        require_minimum("--data.max_length", max_length, 8)
        require_minimum("--data.max_prompt_length", max_prompt_length, 2)
        require_minimum("--data.batch_size", batch_size, 1)
        require_minimum("--data.token_budget", token_budget, 1)
        require_minimum("--data.max_pairs", max_pairs, 1)
        require_minimum("--data.max_test_pairs", max_test_pairs, 1)
        require_minimum("--data.split_seed", split_seed, 0)
        require_choice("--data.template", template, get_args(Template))
        require_choice("--data.pairing", pairing, get_args(Pairing))
        require_choice("--data.overlong", overlong, ("truncate", "drop"))
        require_choice("--data.on_bad_row", on_bad_row, ("stop", "skip"))
        paths = {"train": path, "val": val_path, "test": test_path}
        self.paths = {
            role: value for role, value in paths.items() if not isinstance(value, NoneType | str) or value
        }
        self.mixture = name_sources(mixture or [])
        if self.mixture:
            _check_mixture_options(self.paths, columns=columns, subset=subset, split=split)
        elif self.default_path:
            self.paths.setdefault("train", self.default_path)
        require(self.paths or self.mixture, "--data.path is required")
        if val_fraction and "val" in self.paths:
            raise InputError(
                "pass --data.val_path or --data.val_fraction, not both; "
                f"got {describe_input(self.paths['val'])} and {val_fraction}"
            )
        for role_path in self.paths.values():
            check_data_path(role_path)
        self.val_fraction = val_fraction
        self.batch_size = batch_size
        self.max_length = max_length
        self.token_budget = token_budget
        self.max_pairs = max_pairs
        self.split_seed = split_seed
        self.columns = columns or Columns()
        self.pairing = pairing
        self.subsets = [subset] if isinstance(subset, str) else subset or []
        self.split = split
        self.max_prompt_length = max_prompt_length
        self.overlong = overlong
        self.max_test_pairs = max_test_pairs
        self.corruption = corruption
        self.on_bad_row = on_bad_row
        self.keep_trained_prompts = keep_trained_prompts
        self.formatting_options = FormattingOptions(template, None, chat_template_kwargs or {})
        self._chat_template_name = chat_template
        self.datasets: dict[str, TokenizedDataset] = {}
        self.changes: list[Change] = []
        self.context: DataContext
        self._stage: str | None = None
        self.roles: dict[str, str] = {}

    def connect(self, context: DataContext) -> None:
        """Provide the tokenizer and the model's limits. A module does this when a Trainer starts a stage."""
        self.context, self._stage = context, None
        self._default_train_tokens: int | None = None
        if self._chat_template_name:
            source = load_template_source(self._chat_template_name, context.model_loader.trust_remote_code)
            self.formatting_options = replace(self.formatting_options, chat_template=source)

    @property
    def limits(self) -> Limits:
        return Limits(min(self.max_length, self.context.model_loader.max_positions), self.max_prompt_length)

    def get_token_budget(self, device: torch.device) -> TokenBudget:
        return TokenBudget.resolve(self.token_budget, self.max_length, device)

    @cached_property
    def sources(self) -> dict[str, CombinedSource]:
        """The sources for "train", "val" and "test"."""
        configured = self.mixture
        if "train" in self.paths:
            configured = [
                Source(self.paths["train"], subset=self.subsets, split=self.split, columns=self.columns)
            ]
        sources = combine_sources(configured, self.hub_subset_option)
        if self.val_fraction is not None:
            sources.pop("val", None)
        return sources | {
            role: find_evaluation_source(path, role, self.columns, self.hub_subset_option)
            for role, path in self.paths.items()
            if role != "train"
        }

    @property
    def input_paths(self) -> list[Path]:
        return [path for source in self.sources.values() for path in source.file_paths]

    def get_preference_source(self, role: str) -> CombinedSource:
        """Return the preference records for a role. A subclass may derive them from `sources`."""
        return self.sources[role]

    def get_drop_reason(self, row: Row) -> str | None:
        """Return the reason to drop this row, if there is one. Override `get_filter_settings` with it."""
        return None

    def get_filter_settings(self) -> object:
        """Return everything that `get_drop_reason` depends on, for the cache's key."""
        return None

    def load_dataset(self, role: str) -> TokenizedDataset:
        """Return a role's whole source, tokenized, from the cache if possible."""
        require(role in self.sources, "--data.path is required, and must have training pairs")
        tokenizer = SourceTokenizer(
            self.context,
            self.limits,
            self.pairing,
            self.formatting_options.chat_template,
            drops_long_pairs=self.overlong == "drop",
            skips_bad_rows=self.on_bad_row == "skip",
            has_sampled_rows=self.has_sampled_rows,
            get_drop_reason=self.get_drop_reason,
            filter_key=[type(self).__qualname__, self.get_filter_settings()],
        )
        dataset = tokenizer.load_dataset(
            self.get_preference_source(role), partial(self._choose_formattings, role)
        )
        self.datasets[role] = dataset
        for warning in dataset.list_warnings(self.limits, self.context.model_loader.max_positions):
            self._log(warning, logging.WARNING)
        return dataset

    def _choose_formattings(self, role: str, profiles: list[SourceProfile]) -> list[Formatting]:
        """A source is formatted as the policy's training data was, and validation data as this run's is."""
        context = self.context
        recorded = context.metadata.formatting if context.metadata else None
        starts_new_run = context.starts_new_run
        if self._stage == "fit" and role != "train":
            recorded, starts_new_run = self.datasets["train"].formatting, False
        row_kinds = [profile.row_kind for profile in profiles]
        formattings = [
            replace(formatting, reward_pad_token_id=context.reward_pad_token_id)
            for formatting in choose_mixture_formattings(
                self.formatting_options, row_kinds, context.tokenizer, recorded, starts_new_run
            )
        ]
        if self._stage and any(formatting.date for formatting in formattings):
            return self.get_trainer().strategy.broadcast(formattings)  # The ranks' dates may differ.
        return formattings

    def setup(self, stage: str) -> None:
        self._stage = stage = TrainerFn(stage).value  # Lightning passes an enum, which formats as its name.
        vars(self).pop("sources", None)  # A directory's files may have changed.
        vars(self).pop("_selection", None)
        held_out_name = stage if stage in ("test", "predict") else "val"
        fallback_role = next(iter(self.sources)) if stage == "predict" else "train"
        held_out_role = next((role for role in _HELD_OUT_ROLES[stage] if role in self.sources), fallback_role)
        self.roles = ({"train": "train"} if stage == "fit" else {}) | {held_out_name: held_out_role}
        for role in dict.fromkeys(self.roles.values()):
            dataset, name = self.load_dataset(role), self.sources[role].name
            require(len(dataset.split), f"no pairs are left of {name}: {dataset}")
        if stage == "fit":
            self.plan_steps(self._default_train_tokens)
            self._write_changes()

    def plan_steps(self, default_token_budget: int | None) -> None:
        """Build `sampler`. A module calls this again once it knows how many tokens fit its device."""
        trainer, self._default_train_tokens = self.get_trainer(), default_token_budget
        device = trainer.strategy.root_device
        budget = TokenBudget.resolve(self.token_budget, self.max_length, device, default_token_budget)
        self.sampler = build_train_sampler(trainer, self.splits["train"], self.batch_size, budget)

    def reconnect(self, context: DataContext) -> bool:
        """Follow the metadata of a checkpoint, which Lightning loads only after `setup`.

        Returns whether the data had to be prepared again.
        """
        assert self._stage and context.metadata
        self.context = context
        role = next(iter(self.roles.values()))
        dataset = self.datasets[role]
        has_other_holdout = (
            self._stage == "fit"
            and not context.metadata.holdout.groups_questions
            and not np.array_equal(dataset.prompt_ids, dataset.question_ids)
        )
        has_other_exclusion = False
        if self._stage == "fit" and "val" in self.splits:  # An ancestor may have lost its private file.
            validation = self.splits["val"]
            exclusion = replace(self.exclusion, records=context.trained_prompts)
            has_other_exclusion = len(exclusion.select_examples(validation)) < len(validation)
        formattings = self._choose_formattings(role, [part.profile for part in dataset.parts])
        has_other_formatting = formattings != [part.formatting for part in dataset.parts]
        if not (has_other_formatting or has_other_holdout or has_other_exclusion):
            return False
        self._log("Preparing the data again, as the checkpoint's run did.")
        self.setup(self._stage)
        return True

    @property
    def _selection_options(self) -> SelectionOptions:
        return SelectionOptions(
            **{field.name: getattr(self, field.name) for field in fields(SelectionOptions)}
        )

    @cached_property
    def _selection(self) -> StageSelection:
        """It is made on first use, since a checkpoint may determine what is held out."""
        assert self._stage
        selection = StageSelection(
            self._stage,
            self.roles,
            self.sources,
            self.datasets,
            self.context,
            self._selection_options,
            self._log,
        )
        if self._stage == "fit":
            self.changes = selection.changes
        return selection

    @property
    def splits(self) -> dict[str, Split]:
        return self._selection.splits

    @property
    def holdout(self) -> Holdout:
        return self._selection.holdout

    @property
    def exclusion(self) -> Exclusion:
        return self._selection.exclusion

    def collect_trained_prompts(self) -> TrainedPrompts:
        """Return the prompts of the training split and of every model that this run builds on."""
        trained_prompts = self.datasets["train"].collect_prompts(self.splits["train"])
        return reduce(or_, self.context.trained_prompts.values(), trained_prompts)

    def select_training_examples(self, split: Split, role: str) -> Split:
        """Apply the mixture's fractions, `max_pairs` and `corruption` to examples of a role's source."""
        split, self.changes = self._selection_options.select_training_examples(
            split, self.datasets[role], self.context.tokenizer
        )
        return split

    def _write_changes(self) -> None:
        if not self.corruption:
            return
        trainer = self.get_trainer()
        path = find_unused_path(get_run_directory(trainer) / "corruption.jsonl")
        if trainer.is_global_zero:
            write_json_lines(path, self.changes)
        flip_count = self.splits["train"].examples["flipped"].sum()
        self._log(
            f"Flipped {flip_count} training pairs and removed {len(self.changes) - flip_count}; see {path}"
        )

    def _log(self, message: str, level: int = logging.INFO) -> None:
        if not self._stage or self.get_trainer().is_global_zero:
            log.log(level, escape_control_characters(message))

    def get_formatting(self, split_name: str) -> Formatting:
        return self.datasets[self.roles[split_name]].formatting

    def read_split_rows(self, split_name: str) -> dict[int, Row]:
        """Return the rows that one of this stage's splits came from, as text, by index."""
        return self.read_rows(set(self.splits[split_name].examples["row"].tolist()), self.roles[split_name])

    def read_rows(self, indices: set[int], role: str) -> dict[int, Row]:
        """Return these rows of a source that has been loaded."""
        return read_rows(self.get_preference_source(role), self.datasets[role], indices)

    def get_votes(self, split_name: str) -> Tensor | None:
        """The votes are a column's, or else SHP's scores. Every source must have them."""
        split, role = self.splits[split_name], self.roles[split_name]
        votes, source_indices = (
            split.examples["votes"].copy(),
            split.sources.find_sources(split.examples["row"]),
        )
        for index, (part, dataset) in enumerate(
            zip(self.sources[role].parts, self.datasets[role].parts, strict=True)
        ):
            if part.columns.votes:
                continue
            scores = split.examples["scores"][source_indices == index]
            if dataset.format_name != "SHP" or np.isnan(scores).any():
                return None
            votes[source_indices == index] = scores.clip(min=0)
        return torch.from_numpy(votes)

    def frame(self, name: str = "train") -> pd.DataFrame:
        """Return a DataFrame with a row for each pair of one of this stage's splits."""
        return self.datasets[self.roles[name]].build_frame(self.splits[name])

    def _build_evaluation_loader(self, split_name: str) -> EvaluationLoader | list[None]:
        if split_name not in self.splits:
            return []
        split, device_context = self.splits[split_name], get_device_context(self.get_trainer())
        budget = self.get_token_budget(device_context.device)
        if split_name == "predict":
            return EvaluationLoader(batch_examples(split, budget), split.collate, device_context)
        batches = batch_distinct_completions(split, budget)
        return EvaluationLoader(batches, partial(collate_distinct_completions, split), device_context)

    def val_dataloader(self) -> EvaluationLoader | list[None]:
        return self._build_evaluation_loader("val")

    def test_dataloader(self) -> EvaluationLoader | list[None]:
        return self._build_evaluation_loader("test")

    def predict_dataloader(self) -> EvaluationLoader | list[None]:
        return self._build_evaluation_loader("predict")

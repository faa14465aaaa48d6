"""Tokenizing a role's sources through the cache, and reading their rows again as text."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice, starmap
from pathlib import Path

from ..data.chat.template import TemplateSource
from ..data.dataset import TokenizedDataset
from ..data.dataset_writer import DatasetWriter
from ..data.encoder import RowEncoder
from ..data.formatting import Formatting, SourceProfile, profile_source
from ..data.mixed_dataset import MixedDataset, write_mixed_dataset
from ..data.mixture import CombinedSource, SourcePart, name_source_errors
from ..data.rows import Pairing, Row
from ..data.truncation import Limits
from ..data.word_tokenizer import hash_tokenizer
from ..errors import prefix_errors, require
from .context import DataContext


@dataclass(frozen=True)
class SourceTokenizer:
    """The options that determine a source's tokens. `DatasetWriter` describes those that it shares.

    Attributes:
        chat_template: A template that replaces the tokenizer's.
        has_sampled_rows: Whether the rows are continuations whatever their whitespace, and may be empty.
        filter_key: Everything that `get_drop_reason` depends on.
    """

    context: DataContext
    limits: Limits
    pairing: Pairing
    chat_template: TemplateSource | None
    drops_long_pairs: bool
    skips_bad_rows: bool
    has_sampled_rows: bool
    get_drop_reason: Callable[[Row], str | None]
    filter_key: object

    def load_dataset(
        self, source: CombinedSource, choose_formattings: Callable[[list[SourceProfile]], list[Formatting]]
    ) -> TokenizedDataset:
        tokenizer_hash = hash_tokenizer(self.context.tokenizer)
        keys: list[list[object]] = [
            [part.source.compute_hash(), tokenizer_hash, asdict(part.columns)] for part in source.parts
        ]
        profiles = list(starmap(self._load_profile, zip(source.parts, keys, strict=True)))
        formattings = choose_formattings(profiles)
        for key, profile, formatting in zip(keys, profiles, formattings, strict=True):
            key += [profile.completion_count, asdict(formatting), self.limits, self.pairing]
            key += [self.drops_long_pairs, self.skips_bad_rows, self.filter_key]
        parts = list(starmap(self._load_part, zip(source.parts, keys, profiles, formattings, strict=True)))
        if not source.is_mixture:
            return parts[0]
        parts_by_name = {str(part.name): dataset for part, dataset in zip(source.parts, parts, strict=True)}
        for name, dataset in parts_by_name.items():
            require(len(dataset.split), f"--data.mixture: no pairs are left of {name}: {dataset}")
        read = partial(MixedDataset, parts_by_name=parts_by_name)
        return self.context.cache.load_or_build("mixture", keys, partial(write_mixed_dataset, parts), read)

    def _load_profile(self, part: SourcePart, key: list[object]) -> SourceProfile:
        if self.has_sampled_rows:
            return SourceProfile({})
        context = self.context

        def write(directory: Path) -> None:
            encoder = RowEncoder(
                context.tokenizer, self.limits, Formatting("plain", chat_template=self.chat_template)
            )
            with name_source_errors(part.name):
                profile = profile_source(
                    part.read_records(), part.columns, encoder.is_templated, context.is_chosen_only
                )
            (directory / "profile.json").write_text(json.dumps(asdict(profile)))

        def read(directory: Path) -> SourceProfile:
            return SourceProfile(**json.loads((directory / "profile.json").read_bytes()))

        return context.cache.load_or_build(
            "profile", [*key, self.chat_template, context.is_chosen_only], write, read
        )

    def _load_part(
        self, part: SourcePart, key: list[object], profile: SourceProfile, formatting: Formatting
    ) -> TokenizedDataset:
        def write(directory: Path) -> None:
            writer = DatasetWriter(
                profile.build_parser(part.columns),
                RowEncoder(self.context.tokenizer, self.limits, formatting),
                self.pairing,
                self.get_drop_reason,
                drops_long_pairs=self.drops_long_pairs,
                skips_bad_rows=self.skips_bad_rows,
                keeps_empty_completions=self.has_sampled_rows,
                completion_count=profile.completion_count,
            )
            writer.write(part.read_records(), directory)

        read = partial(TokenizedDataset, profile=profile, formatting=formatting)
        with name_source_errors(part.name):
            dataset = self.context.cache.load_or_build("pairs", key, write, read)
            require(dataset.row_count, f"{part.source.name} has no rows")
        return dataset


def read_rows(source: CombinedSource, dataset: TokenizedDataset, indices: set[int]) -> dict[int, Row]:
    """Return these rows of the source that `dataset` was made from."""
    rows = {}
    first_rows = dataset.split.sources.first_rows
    for part, part_dataset, first_row in zip(source.parts, dataset.parts, first_rows, strict=True):
        parser = part_dataset.profile.build_parser(part.columns)
        records = islice(part.read_records(), max(max(indices) + 1 - first_row, 0))
        for index, (location, record) in enumerate(records, first_row):
            if index in indices:
                with prefix_errors(location):
                    rows[index] = parser.parse(index, location, record)
    return rows

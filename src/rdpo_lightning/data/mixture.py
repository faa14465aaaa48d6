"""The sources of a run: which records fill each role, and how many pairs each source contributes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, prefix_errors, require, require_choice, require_minimum
from ..storage.hashing import hash_json
from .columns import Columns, list_names
from .readers import get_extension
from .readers.records import Records
from .sources import DataInput, DatasetSource, assign_roles, check_data_path, describe_input, find_splits
from .split import Split

# A name is part of metric keys, so it has only characters that every logger accepts.
_INVALID_NAME_CHARACTERS = re.compile(r"[^\w.-]+")


@dataclass
class Source:
    """One data set of a mixture.

    Args:
        path: Read this file, directory or hub data set, or anything else that `--data.path` takes.
        name: Identify the source by this name in metrics and outputs. The default is the name of the file or
            the hub data set.
        fraction: Train on this fraction of its training pairs.
        count: Train on this many of its training pairs. Without `fraction` or `count`, all are used.
        subset: Read only these configurations of a hub data set, subdirectories of a directory, or sheets of
            a workbook.
        split: Read only the split of `path` that has this name.
        columns: Name the columns of this source that are not recognized automatically.
    """

    path: DataInput
    name: str | None = None
    fraction: float | None = None
    count: int | None = None
    subset: list[str] | str | None = None
    split: str | None = None
    columns: Columns | None = None

    def __post_init__(self) -> None:
        check_data_path(self.path)
        prefix = f"--data.mixture: {describe_input(self.path)}:"
        require(
            self.fraction is None or self.count is None,
            f"{prefix} set fraction or count, not both; got {self.fraction} and {self.count}",
        )
        require(
            self.fraction is None or 0 < self.fraction <= 1,
            f"{prefix} fraction must be above 0 and at most 1, got {self.fraction}",
        )
        require_minimum(f"{prefix} count", self.count, 1)
        require(
            not _INVALID_NAME_CHARACTERS.search(self.name or ""),
            f"{prefix} name must have only letters, digits and _.-, got {self.name!r}",
        )

    def find_roles(self, hub_option: str) -> dict[str, SourcePart]:
        """Return the splits that serve as "train", "val" and "test"."""
        with name_source_errors(self.name):
            splits = find_splits(self.path, list_names(self.subset), hub_option)
            if self.split:
                require_choice("--data.split", self.split, splits)
            by_role = {"train": splits[self.split]} if self.split else assign_roles(splits)
            require(
                "train" in by_role or (by_role and not self.name),
                f"{describe_input(self.path)} has the splits {list(splits)}; choose one with --data.split",
            )
        return {
            role: SourcePart(source, self.columns or Columns(), self.name) for role, source in by_role.items()
        }


if TYPE_CHECKING:
    type MixtureEntry = Source | DataInput
else:  # With `str` in this union, the argument parser would take an entry with a wrong key for a path.
    MixtureEntry = Source | Path


@dataclass(frozen=True)
class SourcePart:
    """Records with one layout and column mapping. `name` is None unless they are part of a mixture."""

    source: DatasetSource
    columns: Columns
    name: str | None = None

    def read_records(self) -> Records:
        return self.source.read_records(self.columns)


@dataclass(frozen=True)
class CombinedSource:
    """The records of one role: a single source, or those of a mixture one after another."""

    parts: list[SourcePart]

    @property
    def is_mixture(self) -> bool:
        return self.parts[0].name is not None

    @property
    def name(self) -> str:
        if self.is_mixture:
            return f"the mixture of {', '.join(str(part.name) for part in self.parts)}"
        return self.parts[0].source.name

    @property
    def file_paths(self) -> list[Path]:
        return [path for part in self.parts for path in part.source.file_paths]

    def compute_hash(self) -> str:
        hashes = [part.source.compute_hash() for part in self.parts]
        return hash_json(hashes) if self.is_mixture else hashes[0]

    def read_records(self) -> Records:
        for part in self.parts:
            yield from part.read_records()


@contextmanager
def name_source_errors(name: str | None) -> Iterator[None]:
    """Add a mixture source's `name` to an error, and refer to its options rather than to `--data`."""
    try:
        yield
    except InputError as error:
        if name is None:
            raise
        message = re.sub(r"--data\.(columns|subset|split)\b", r"its \1", str(error))
        raise type(error)(f"--data.mixture: {name}: {message}") from error


def name_sources(entries: Sequence[MixtureEntry]) -> list[Source]:
    """Return the entries of a mixture as `Source`s, each with a distinct name."""
    # The argument parser reads a single path as a file with one entry on each line.
    with prefix_errors("--data.mixture, a list such as '[a.jsonl, {path: b.jsonl}]'"):
        sources = [entry if isinstance(entry, Source) else Source(entry) for entry in entries]
    base_names = [source.name or _derive_name(source.path, index) for index, source in enumerate(sources)]
    names = []
    for source, name in zip(sources, base_names, strict=True):
        if not source.name and base_names.count(name) > 1:
            name = "-".join([name, *list_names(source.subset), *list_names(source.split)])
        names.append(_INVALID_NAME_CHARACTERS.sub("_", name))
    for name in names:
        require(
            names.count(name) == 1,
            f"--data.mixture has {names.count(name)} sources named {name!r}; give each a distinct name",
        )
    return [replace(source, name=name) for source, name in zip(sources, names, strict=True)]


def _derive_name(path: DataInput, index: int) -> str:
    if not isinstance(path, str | Path):
        return f"source_{index}"
    path = Path(path).resolve()
    has_extension = path.is_file() and get_extension(path)
    return Path(path.name.removesuffix(".gz")).stem if has_extension else path.name


def combine_sources(sources: Sequence[Source], hub_option: str) -> dict[str, CombinedSource]:
    """Return the roles that every source has a split for. Any other would omit a source from evaluation."""
    parts_by_source = [source.find_roles(hub_option) for source in sources]
    return {
        role: CombinedSource([parts[role] for parts in parts_by_source])
        for role in ("train", "val", "test")
        if sources and all(role in parts for parts in parts_by_source)
    }


def find_evaluation_source(path: DataInput, role: str, columns: Columns, hub_option: str) -> CombinedSource:
    """Return the records that `--data.val_path` or `--data.test_path` names."""
    splits = find_splits(path, [], hub_option)
    by_role = assign_roles(splits)
    require(
        role in by_role or len(splits) == 1,
        f"{describe_input(path)} has no {role} split, only {list(splits)}",
    )
    return CombinedSource([SourcePart(by_role.get(role, next(iter(splits.values()))), columns)])


def sample_training_examples(split: Split, sources: Sequence[Source], seed: int) -> Split:
    """Return each source's `fraction` or `count` of the examples in `split`."""
    selections = []
    for source, indices in _shuffle_by_source(split, sources, seed):
        require(
            (source.count or 0) <= len(indices),
            f"--data.mixture: {source.name}: count must be at most its {len(indices)} training "
            f"{split.unit_name}, got {source.count}; use fraction 1 for all of them",
        )
        selections.append(indices[: source.count or max(round((source.fraction or 1) * len(indices)), 1)])
    return split.select(np.sort(np.concatenate(selections)))


def sample_held_out_examples(split: Split, whole: Split, sources: Sequence[Source], seed: int) -> Split:
    """Return a part of `split` that has the sources in about the proportions of the training examples.

    Args:
        whole: The mixture's examples before the hold-out. A `count` is a fraction of these.
    """
    whole_indices = whole.sources.group_by_source(whole.examples["row"])
    selections = []
    for source, indices in _shuffle_by_source(split, sources, seed):
        fraction = source.count / len(whole_indices[str(source.name)]) if source.count else source.fraction
        selections.append(indices[: max(round((fraction or 1) * len(indices)), 1)])
    return split.select(np.sort(np.concatenate(selections)))


def _shuffle_by_source(
    split: Split, sources: Sequence[Source], seed: int
) -> Iterator[tuple[Source, NDArray]]:
    """Yield each source's example indices, with the prompts in a random order and their pairs adjacent."""
    indices_by_source = split.sources.group_by_source(split.examples["row"])
    for source, indices in zip(sources, indices_by_source.values(), strict=True):
        prompt_ids, prompt_indices = np.unique(split.examples["prompt_id"][indices], return_inverse=True)
        prompt_ranks = np.random.default_rng(seed).permutation(len(prompt_ids))
        yield source, indices[np.argsort(prompt_ranks[prompt_indices], kind="stable")]


def select_first_examples(split: Split, count: int | None) -> Split:
    """Return `count` examples from the start of each source, in the sources' proportions."""
    if not (count and split.sources.names):
        return split.select(slice(count))
    positions = np.empty(len(split))
    for indices in split.sources.group_by_source(split.examples["row"]).values():
        positions[indices] = np.linspace(0, 1, len(indices), endpoint=False)
    return split.select(np.sort(np.argsort(positions, kind="stable")[:count]))

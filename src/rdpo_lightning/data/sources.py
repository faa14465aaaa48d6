"""From a path, a hub name or an object in memory to the records of each of its splits."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

lazy import datasets
lazy import pandas as pd
lazy from datasets.data_files import DataFilesDict, get_data_patterns

from ..configs import locate
from ..errors import InputError, require
from ..internals.datasets import get_fingerprint
from ..storage.hashing import hash_bytes, hash_file
from .columns import Columns
from .formats import KNOWN_NAMES
from .readers import EXTENSIONS, WORKBOOK_EXTENSIONS, get_extension, read_file
from .readers.arrow import ROWS_PER_BATCH, read_column_batches
from .readers.memory import InMemoryRows
from .readers.records import NameFilter, Records
from .values import normalize_name

if TYPE_CHECKING:
    type DataInput = str | Path | datasets.Dataset | datasets.DatasetDict | pd.DataFrame | Sequence[Mapping]
else:  # The argument parser reads this annotation, and a command line can only name a path.
    DataInput = str | Path
type Shard = Path | datasets.Dataset | InMemoryRows
# A workbook beside a data set's files is usually documentation, so it is read only when it is named.
_DIRECTORY_EXTENSIONS = [extension for extension in EXTENSIONS if extension not in WORKBOOK_EXTENSIONS]
# The split names that fill each role, in order of preference.
_SPLIT_NAMES = {
    "train": ("train_prefs", "train"),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test_prefs", "test"),
}


@dataclass(frozen=True)
class DatasetSource:
    """Files, stored `datasets.Dataset`s or rows in memory, read one after another.

    Attributes:
        sections: The sheets of a workbook, or the keys of a JSON object, to read.
    """

    name: str
    shards: list[Shard]
    sections: Sequence[str] = ()

    @property
    def file_paths(self) -> list[Path]:
        return [shard for shard in self.shards if isinstance(shard, Path)]

    def compute_hash(self) -> str:
        hashes = map(_hash_shard, self.shards)
        return hash_bytes("".join([*hashes, *map(repr, self.sections)]).encode())

    def read_records(self, columns: Columns | None = None) -> Records:
        """Yield every record. The names in `columns` help to find a table's header."""
        for shard in self.shards:
            if isinstance(shard, Path):
                yield from read_file(shard, build_name_filter(columns), self.sections)
            elif isinstance(shard, InMemoryRows):
                yield from shard.read_records(self.name)
            else:
                yield from read_column_batches(self.name, shard.iter(ROWS_PER_BATCH))


def build_name_filter(columns: Columns | None) -> NameFilter:
    known_names = KNOWN_NAMES | (columns.normalize().get_top_level_names() if columns else set())
    return lambda name: normalize_name(name) in known_names


def _hash_shard(shard: Shard) -> str:
    if isinstance(shard, Path):
        return get_extension(shard) + hash_file(shard)
    return shard.compute_hash() if isinstance(shard, InMemoryRows) else get_fingerprint(shard)


def describe_input(path: DataInput) -> str:
    return str(path) if isinstance(path, str | Path) else f"the {type(path).__name__}"


def read_records(path: Path) -> Records:
    return DatasetSource(str(path), [path]).read_records()


def check_data_path(path: DataInput) -> None:
    """Raise at once if `path` is not on disk, a plausible hub name or a supported object."""
    if not isinstance(path, str | Path):
        require(
            isinstance(path, list | tuple | pd.DataFrame | datasets.Dataset | datasets.DatasetDict),
            "the data must be a path, a hub name, a list of rows, a DataFrame, a Dataset or a DatasetDict, "
            f"got {type(path).__name__}",
        )
        return
    located = locate(path)
    if located.is_dir():
        return
    extension = get_extension(located)
    if located.exists():
        require(located.is_file(), f"{path} is not a regular file")
        is_unsupported = extension in (".zip", ".pkl", ".arrow", ".numbers")
        require(
            not is_unsupported, f"{path}: {extension} is not read; save it as one of {', '.join(EXTENSIONS)}"
        )
        return
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path)) and not located.parent.is_dir()
    require(is_hub_name and extension not in EXTENSIONS, f"no such data file: {path}")


def find_splits(
    path: DataInput, subsets: Sequence[str] = (), hub_option: str = "name"
) -> dict[str, DatasetSource]:
    """Return each split by its name. A file is "train". `hub_option` is how `load_dataset` takes a subset."""
    if not isinstance(path, str | Path):
        name = describe_input(path)
        require(not subsets, f"--data.subset needs a path or a hub name, got {name}")
        if not isinstance(path, dict):
            return {"train": DatasetSource(name, [InMemoryRows(path)])}
        return {
            str(split): DatasetSource(f"{name} ({split})", [InMemoryRows(rows)])
            for split, rows in path.items()
        }
    located = locate(path)
    if located.is_file():
        require(
            not subsets or get_extension(located) in (".json", *WORKBOOK_EXTENSIONS),
            f"--data.subset needs a directory, a hub data set, a workbook or a JSON object, got {path}",
        )
        return {"train": DatasetSource(str(path), [located], subsets)}
    shards_by_split: dict[str, list[Shard]] = defaultdict(list)
    for subset in subsets or [""]:
        if located.is_dir():
            splits = _list_directory_splits(located / subset)
        else:
            splits = _load_hub_splits(str(path), {hub_option: subset or None})
        for name, shards in splits.items():
            shards_by_split[name] += shards
    return {name: DatasetSource(f"{path} ({name})", shards) for name, shards in shards_by_split.items()}


def assign_roles(splits: dict[str, DatasetSource]) -> dict[str, DatasetSource]:
    """Return the splits that serve as "train", "val" and "test"."""
    candidates = {role: [name for name in names if name in splits] for role, names in _SPLIT_NAMES.items()}
    return {role: splits[names[0]] for role, names in candidates.items() if names}


def _load_hub_splits(name: str, options: dict[str, str | None]) -> dict[str, list[Shard]]:
    try:
        return {str(split): [dataset] for split, dataset in datasets.load_dataset(name, **options).items()}
    except Exception as error:  # The hub client's errors share no base class.
        raise InputError(f"{name} is not on disk, and cannot be loaded from the hub: {error}") from error


def _is_data_file(path: Path) -> bool:
    return get_extension(path) in _DIRECTORY_EXTENSIONS


def _list_directory_splits(directory: Path) -> dict[str, list[Shard]]:
    require(directory.is_dir(), f"no such data directory: {directory}")
    root = str(directory.resolve())
    if (directory / "dataset_dict.json").exists() or (directory / "state.json").exists():
        saved = datasets.load_from_disk(root)
        return {
            name: [dataset]
            for name, dataset in (saved if isinstance(saved, dict) else {"train": saved}).items()
        }
    try:
        names_by_split = DataFilesDict.from_patterns(get_data_patterns(root), root)
    except FileNotFoundError:
        names_by_split = {}
    splits = {
        str(split): paths
        for split, names in names_by_split.items()
        if (paths := sorted(filter(_is_data_file, map(Path, names))))
    }
    require(splits, f"{directory} holds no {', '.join(_DIRECTORY_EXTENSIONS)} file")
    # Split names in some file names would hide the files beside them.
    used_paths = {path for paths in splits.values() for path in paths}
    siblings = {path for parent in {path.parent for path in used_paths} for path in parent.glob("[!.]*")}
    unassigned = sorted(
        path.name for path in siblings - used_paths if _is_data_file(path) and "dataset_info" not in path.name
    )
    require(
        not unassigned,
        f"{directory}: cannot tell which split {', '.join(unassigned)} is for; rename or move it",
    )
    return {name: list(paths) for name, paths in splits.items()}

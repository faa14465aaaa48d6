"""Records from Parquet files and `datasets.Dataset`s."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

lazy from pyarrow import ArrowException, parquet

from ...errors import InputError
from .records import Records

ROWS_PER_BATCH = 1024


def read_parquet(path: Path) -> Records:
    try:
        with parquet.ParquetFile(path) as file:
            batches = (batch.to_pydict() for batch in file.iter_batches(ROWS_PER_BATCH))
            yield from read_column_batches(str(path), batches)
    except (ArrowException, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def read_column_batches(name: str, batches: Iterable[dict[str, list[Any]]]) -> Records:
    """Yield the rows of batches that map each column name to a list of values."""
    row_index = 0
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield f"{name}, row {row_index}", dict(zip(batch, map(remove_null_fields, values), strict=True))
            row_index += 1


def remove_null_fields(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, with null values."""
    if isinstance(value, list):
        return [remove_null_fields(item) for item in value]
    if isinstance(value, dict):
        return {key: remove_null_fields(item) for key, item in value.items() if item is not None}
    return value

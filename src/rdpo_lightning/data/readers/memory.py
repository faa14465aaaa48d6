"""Records from objects in memory: a list of rows, a DataFrame or a `datasets.Dataset`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import xxhash
lazy import datasets
lazy import pandas as pd

from ...errors import require
from ..messages import decode_messages
from .arrow import ROWS_PER_BATCH, read_column_batches, remove_null_fields
from .records import Records


@dataclass(frozen=True, eq=False)
class InMemoryRows:
    rows: Sequence[Mapping[str, object]] | pd.DataFrame | datasets.Dataset

    def compute_hash(self) -> str:
        """Hash the records. A `Dataset`'s fingerprint is random after a transform that cannot be pickled."""
        digest = xxhash.xxh3_128()
        for _, record in self.read_records(""):
            digest.update(repr(record).encode())
        return digest.hexdigest()

    def read_records(self, name: str) -> Records:
        for index, row in enumerate(self._iterate_rows(name)):
            record = _convert_value(row)
            if isinstance(record, dict):
                record = {str(column): value for column, value in record.items()}
            yield f"{name}, row {index}", record

    def _iterate_rows(self, name: str) -> Iterator[object]:
        rows = self.rows
        if isinstance(rows, Sequence):
            return iter(rows)
        if isinstance(rows, pd.DataFrame):
            return _iterate_frame(rows)
        if rows.format["type"] != "custom":  # A tensor format would round the numbers.
            rows = rows.with_format(None, rows.format["columns"], rows.format["output_all_columns"])
        return (record for _, record in read_column_batches(name, rows.iter(ROWS_PER_BATCH)))


def _iterate_frame(frame: pd.DataFrame) -> Iterator[dict[str, object]]:
    index_columns = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_columns:
        frame = frame.reset_index(index_columns)
    duplicates = list(frame.columns[frame.columns.duplicated()])
    require(not duplicates, f"the DataFrame has more than one column named {duplicates}")
    for cells in frame.itertuples(index=False, name=None):
        yield dict(zip(frame.columns, map(_convert_cell, cells), strict=True))


def _convert_cell(cell: object) -> object:
    """Return what the file's own reader gives for a cell from `read_csv` or `read_parquet`."""
    if isinstance(cell, str):
        return decode_messages(cell) or cell
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    return remove_null_fields(_convert_value(cell))


def _convert_value(value: object) -> object:
    """Return a copy in JSON's types: arrays, tensors and tuples become lists, and their scalars numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_value, value))
    return value

"""Editing Parquet files. The schema is kept, and a column that is not edited is never converted."""

from collections import defaultdict
from io import BytesIO
from pathlib import Path

lazy import pyarrow as pa
lazy from pyarrow import parquet

from ...errors import InputError
from .changes import Changes


def edit_parquet(path: Path, changes: Changes) -> bytes:
    with parquet.ParquetFile(path) as file:
        table, compression = file.read(), file.metadata.row_group(0).column(0).compression
    values_by_column: dict[str, dict[int, object]] = defaultdict(dict)
    for row_index, change in changes.items():
        if change:
            for name in change.changed_columns:
                values_by_column[name][row_index] = change.new[name]
    for name, values in values_by_column.items():
        try:
            table = _replace_values(table, name, values)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"the type of the column '{name}' in {path} cannot hold its new values: {error}"
            ) from error
    is_kept = [row_index not in changes or changes[row_index] is not None for row_index in range(len(table))]
    buffer = BytesIO()
    parquet.write_table(
        table.filter(is_kept), buffer, compression="NONE" if compression == "UNCOMPRESSED" else compression
    )
    return buffer.getvalue()


def _replace_values(table: pa.Table, name: str, values: dict[int, object]) -> pa.Table:
    if name not in table.column_names:
        table = table.append_column(name, pa.nulls(len(table)))
    field = table.schema.field(name)
    items = [values.get(row_index, item) for row_index, item in enumerate(table[name].to_pylist())]
    column = pa.array(items, None if pa.types.is_null(field.type) else field.type)
    return table.set_column(table.column_names.index(name), field.with_type(column.type), column)

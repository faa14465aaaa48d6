"""Which source of a mixture each row index belongs to."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class SourceRanges:
    """The rows of a mixture are numbered consecutively, one source after another.

    Attributes:
        names: The sources' names. Empty unless the data is a mixture.
        first_rows: The index of each source's first row.
    """

    names: tuple[str, ...] = ()
    first_rows: tuple[int, ...] = (0,)

    def find_sources(self, row_indices: ArrayLike) -> NDArray:
        """Return [rows] indices into `first_rows`."""
        return np.searchsorted(self.first_rows, np.asarray(row_indices), side="right") - 1

    def group_by_source(self, row_indices: ArrayLike) -> dict[str, NDArray]:
        """Return, for each of `names`, the indices into `row_indices` of that source's rows."""
        source_indices = self.find_sources(row_indices)
        return {name: np.flatnonzero(source_indices == index) for index, name in enumerate(self.names)}

    def build_row_columns(self, row_indices: ArrayLike) -> dict[str, list]:
        """Return the output columns that identify rows: `row`, and in a mixture `source` and `source_row`."""
        rows = np.asarray(row_indices)
        if not self.names:
            return {"row": rows.tolist()}
        source_indices = self.find_sources(rows)
        return {
            "row": rows.tolist(),
            "source": [self.names[index] for index in source_indices],
            "source_row": (rows - np.take(self.first_rows, source_indices)).tolist(),
        }

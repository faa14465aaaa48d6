"""Means with confidence intervals, and their formatting as text tables."""

import math

import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor

INTERVAL_SUFFIX = " ±"


def estimate_mean(column: str, samples: Tensor) -> dict[str, float]:
    """Return two columns: the mean of [seeds] `samples`, and the half-width of its 95% t-interval.

    The half-width is NaN unless the samples differ, since equal ones do not show that there is no variance.
    """
    values = samples.double()
    half_width = math.nan
    if not torch.allclose(values, values[:1], rtol=1e-6, atol=0):  # Up to float32's rounding.
        half_width = stdtrit(len(values) - 1, 0.975) * values.std().item() / len(values) ** 0.5
    return {column: values.mean().item(), column + INTERVAL_SUFFIX: half_width}


def format_cells(table: pd.DataFrame, digits: int = 3) -> pd.DataFrame:
    """Convert cells to strings, and join each mean with its half-width. Missing values become empty."""
    formatted = table.map(lambda value: f"{value:z.{digits}f}" if isinstance(value, float) else str(value))
    formatted = formatted.where(table.notna(), "")
    for column in table.columns:
        if column + INTERVAL_SUFFIX in table:
            half_widths = formatted.pop(column + INTERVAL_SUFFIX)
            formatted[column] = (formatted[column] + " ± " + half_widths).str.removesuffix(" ± ")
    return formatted


def render_markdown(table: pd.DataFrame) -> str:
    """Render a table of strings as Markdown with aligned columns."""
    rows = [[str(column) for column in table.columns], *table.to_numpy().tolist()]
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * column_width for column_width in column_widths])
    lines = []
    for row in rows:
        cells = [cell.ljust(column_width) for cell, column_width in zip(row, column_widths, strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)

"""Writing a study's CSV table, plots and HTML page."""

import pandas as pd

from ..reports.pages import render_page, render_png
from ..reports.tables import format_cells, render_markdown
from ..storage.outputs import Outputs
from .design import Design, RunRecord
from .plots import plot_gains, plot_reward_against_kl
from .tables import build_condition_tables

REPORT_FILES = ["table.csv", "gains.png", "reward_against_kl.png", "report.html"]


def write_report(
    design: Design, records: list[RunRecord], pair_metrics: dict[str, pd.DataFrame], outputs: Outputs
) -> str:
    """Write table.csv, the plots and report.html, and return the tables as Markdown."""
    has_pair_metrics = all(record["key"] in pair_metrics for record in records if "figures" in record)
    tables = build_condition_tables(design, records, pair_metrics if has_pair_metrics else None)
    images, contents = {}, {}
    if tables:
        images["gains"] = render_png(plot_gains(design, tables))
        table = pd.concat(tables, names=["condition", "row"]).droplevel("row")
        contents["table.csv"] = table.to_csv().encode()
    if any(record.get("curve") for record in records):
        images["reward_against_kl"] = render_png(plot_reward_against_kl(design, records))
    formatted_tables = {condition: format_cells(table) for condition, table in tables.items()}
    contents["report.html"] = render_page(
        "study.html",
        design=design,
        tables=formatted_tables,
        images=images,
        has_pair_metrics=has_pair_metrics,
        finished_count=len(records),
        diverged_records=[record for record in records if "diverged" in record],
        checkpoint_counts=sorted({record["checkpoints"] for record in records if "figures" in record}),
    )
    outputs.write(contents | {f"{name}.png": image for name, image in images.items()})
    return "\n\n".join(
        f"{condition}\n{render_markdown(table)}" for condition, table in formatted_tables.items()
    )

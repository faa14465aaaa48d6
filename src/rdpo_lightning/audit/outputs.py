"""The files of an audit: `pairs.jsonl`, `summary.json` and `report.html`."""

from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.values import Record
from ..datamodules.preference import PreferenceDataModule
from ..storage.atomic import encode_json_lines
from ..storage.outputs import Outputs
from .records import build_summary, iterate_pair_records
from .review_page import rank_page_pairs, render_review_page

if TYPE_CHECKING:
    from .audit import Audit


def create_audit_outputs(directory: str | Path, data: PreferenceDataModule) -> Outputs:
    directory = Path(directory).expanduser()
    summary_path = directory / "summary.json"
    has_earlier_run = summary_path.is_file() and b'"noise_interval"' in summary_path.read_bytes()
    paths = [directory / "pairs.jsonl", directory / "report.html", summary_path]
    return Outputs("audit", paths, data.input_paths, has_earlier_run)


def write_audit(audit: Audit, directory: str | Path) -> None:
    outputs = create_audit_outputs(directory, audit.data)
    # One pass over the data serves both files, and only the page's candidates are kept as records.
    page_records: dict[int, Record] = {index: {} for index in rank_page_pairs(audit)}
    pair_lines = BytesIO()
    for index, record in enumerate(iterate_pair_records(audit)):
        pair_lines.write(encode_json_lines([record]))
        if index in page_records:
            page_records[index] = record
    outputs.write(
        {
            "summary.json": encode_json_lines([build_summary(audit)]),
            "pairs.jsonl": pair_lines.getvalue(),
            "report.html": render_review_page(audit, page_records),
        }
    )

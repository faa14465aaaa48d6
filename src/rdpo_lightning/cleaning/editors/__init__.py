"""Editing a data file's rows. Each editor counts rows as the matching module of `data.readers` does."""

import codecs
import gzip
from collections.abc import Sequence
from pathlib import Path

from ...data.readers import WORKBOOK_EXTENSIONS, detect_text_format, get_extension, is_gzipped, open_text_file
from ...data.readers.records import NameFilter
from ...errors import require
from .arrow import edit_parquet
from .changes import Changes
from .delimited import edit_delimited
from .json_files import edit_json, edit_json_lines
from .workbooks import edit_workbook


def check_output_format(path: Path, output: Path) -> None:
    extension = get_extension(path)
    require(extension not in (".xls", ".ods"), f"{extension} files cannot be written; save {path} as .xlsx")
    is_binary = extension in (".parquet", *WORKBOOK_EXTENSIONS)
    require(
        get_extension(output) == extension and not (is_binary and is_gzipped(output)),
        f"--output is written in the format of {path.name}, so it needs the same extension, got {output}",
    )


def edit_file(
    path: Path, output: Path, changes: Changes, is_known_name: NameFilter, sections: Sequence[str]
) -> bytes:
    """Return the content of `output`: that of `path` with `changes`, and gzipped if its name says so."""
    extension = get_extension(path)
    if extension == ".parquet":
        return edit_parquet(path, changes)
    if extension in WORKBOOK_EXTENSIONS:
        return edit_workbook(path, changes, is_known_name, sections)
    with open_text_file(path) as file:
        text_format = detect_text_format(file, path)
    with open_text_file(path, newline="") as file:
        is_big_endian = file.buffer.read(2) == codecs.BOM_UTF16_BE
        file.seek(0)
        if text_format == "json":
            text = edit_json(file.read(), path, changes, is_known_name, sections)
        elif text_format == "delimited":
            text = edit_delimited(file.readlines(), path, changes, is_known_name)
        else:
            text = edit_json_lines(file, changes)
        # The "utf-16" codec reads either byte order, and writes the machine's.
        content = (
            codecs.BOM_UTF16_BE + text.encode("utf-16-be") if is_big_endian else text.encode(file.encoding)
        )
    return gzip.compress(content, mtime=0) if is_gzipped(output) else content

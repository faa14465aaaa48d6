"""Records from files: JSON, JSON Lines, delimited text, workbooks and Parquet.

`datasets` would convert text that looks like a date or a number, and cannot name the line with an error.
"""

import gzip
import zlib
from collections.abc import Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Literal

lazy import chardet

from ...errors import InputError
from ..values import MAX_ROW_CHARACTERS
from .arrow import read_parquet
from .delimited import read_delimited
from .json_files import is_json_lines, read_json, read_json_lines
from .records import NameFilter, Records
from .workbooks import read_workbook

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")
EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *WORKBOOK_EXTENSIONS)
# The Cyrillic and East Asian code pages are listed so that they are not mistaken for Windows-1252.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "gb18030", "cp932", "cp949")
_ENCODING_SAMPLE_BYTES = 2**24


def get_extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def read_file(path: Path, is_known_name: NameFilter, sections: Sequence[str] = ()) -> Records:
    """Yield a file's records. A text file may be gzipped.

    Args:
        is_known_name: Recognizes column names, which distinguishes a header from a title.
        sections: The sheets of a workbook, or the keys of a JSON object, to read.
    """
    extension = get_extension(path)
    if extension == ".parquet":
        return read_parquet(path)
    if extension in WORKBOOK_EXTENSIONS:
        return read_workbook(path, is_known_name, sections)
    return _read_text_file(path, is_known_name, sections)


def open_text_file(path: Path, newline: str | None = None) -> TextIOWrapper:
    """Open a file, which may be gzipped, in the encoding that its first bytes show."""
    open_file = gzip.open if is_gzipped(path) else open
    with open_file(path, "rb") as binary_file:
        encoding = chardet.detect(
            binary_file.read(_ENCODING_SAMPLE_BYTES),
            max_bytes=_ENCODING_SAMPLE_BYTES,
            include_encodings=_ENCODINGS,
            no_match_encoding="utf-8",
        )["encoding"]
    return open_file(
        path, "rt", encoding="utf-8" if encoding in ("ascii", None) else encoding, newline=newline
    )


def detect_text_format(file: IO[str], path: Path) -> Literal["json", "json_lines", "delimited"]:
    """Return the syntax of an open file, and rewind it."""
    extension = get_extension(path)
    head = file.read(MAX_ROW_CHARACTERS if extension == ".json" else 4096).lstrip()
    file.seek(0)
    if extension == ".json":
        return "json_lines" if is_json_lines(head) else "json"
    starts_as_json = head.startswith(("{", "[", '"'))
    if extension in (".csv", ".tsv") or not (starts_as_json or extension in EXTENSIONS):
        return "delimited"
    return "json_lines"


def _read_text_file(path: Path, is_known_name: NameFilter, sections: Sequence[str]) -> Records:
    try:
        with open_text_file(path) as file:
            text_format = detect_text_format(file, path)
            if text_format == "json":
                yield from read_json(file, path, is_known_name, sections)
            elif text_format == "delimited":
                yield from read_delimited(file, path, is_known_name)
            else:
                yield from read_json_lines(file, path)
    except UnicodeError as error:
        raise InputError(f"cannot decode {path} ({error}); save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error

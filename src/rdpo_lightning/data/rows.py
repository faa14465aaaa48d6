"""From a record in any format to a prompt, its completions and how they compare."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal

import xxhash

from ..errors import InputError, prefix_errors, require
from ..storage.hashing import hash_bytes
from .columns import Columns, list_names
from .formats import DatasetFormat, add_prompt_columns, check_mapped_columns, detect_format
from .label_metadata import IndexPair, read_id, read_judge_scores, read_rater, read_review
from .messages import Message, build_turn, format_content, parse_content, parse_tools
from .prompts import separate_prompt
from .readers.records import Records
from .unused_columns import UnusedColumns
from .values import (
    MAX_ROW_CHARACTERS,
    ROW_TOO_LARGE,
    BlankCellError,
    Record,
    get_field,
    get_optional_field,
    is_blank,
    normalize_name,
    parse_list,
    parse_number,
    parse_numbers,
    parse_object,
)
from .verdicts import parse_verdict

Pairing = Literal["all", "adjacent", "extremes"]
MAX_COMPLETIONS = 256
_TEXT_KEYS = ("response", "answer", "completion", "text", "content")
SCORE_KEYS = ("score", "overall_score", "rating", "reward", "pm_score", "rank")


@dataclass(slots=True)
class Exchange:
    """A prompt and its completions, either all text or all messages.

    Attributes:
        location: The file and line, for error messages.
        tools: The tool definitions for the chat template.
        template_kwargs: The variables for the chat template.
    """

    location: str
    prompt: Any
    completions: list[Any]
    tools: list[Message] | None = field(default=None, kw_only=True)
    template_kwargs: Record | None = field(default=None, kw_only=True)

    def with_completions(self, completions: list[Any]) -> Exchange:
        """Return the same prompt with other completions. Text after messages is an assistant's turn."""
        if not isinstance(self.prompt, str):
            completions = [
                build_turn("assistant", item) if isinstance(item, str) else item for item in completions
            ]
        return Exchange(
            self.location, self.prompt, completions, tools=self.tools, template_kwargs=self.template_kwargs
        )


@dataclass(slots=True)
class Row(Exchange):
    """One parsed record.

    Attributes:
        index: Its 0-based index in the source.
        merits: For each completion, a number that is higher for a better one.
        record: The fields as read, under normalized names.
        unused_columns: The fields that were not read.
        blank_indices: The completions whose cell is blank.
        has_blank_prompt: Whether there is a prompt column, and its cell is blank.
        id: The value of the id column.
        is_reviewed: Whether all of its comparisons have been verified.
        reviewed_pairs: Otherwise, the comparisons that have been.
        judge_scores: For each completion, a judge's score or NaN.
    """

    index: int
    merits: list[float]
    format: DatasetFormat
    record: Record
    unused_columns: list[str]
    blank_indices: list[int]
    has_blank_prompt: bool
    scores: list[float] | None = None
    votes: list[float] | None = None
    kappa: list[float] | None = None
    weight: float = 1.0
    margin: float = 0.0
    group: str = ""
    rater: str | None = None
    id: str | int | None = None
    is_reviewed: bool = False
    reviewed_pairs: frozenset[IndexPair] = frozenset()
    judge_scores: list[float] | None = None

    @property
    def prompt_id(self) -> int:
        """A hash of the prompt that is the same on every machine and fits an int64."""
        return xxhash.xxh3_64_intdigest(json.dumps(self.prompt, sort_keys=True, default=str).encode()) >> 1

    def hash_pair(self, chosen_index: int, rejected_index: int) -> str:
        """Return a hexadecimal hash of the prompt and these two completions, in this order."""
        contents = [self.prompt, self.completions[chosen_index], self.completions[rejected_index]]
        return hash_bytes(json.dumps(contents, sort_keys=True, default=str).encode())

    def is_pair_reviewed(self, indices: Sequence[int]) -> bool:
        return self.is_reviewed or (min(indices), max(indices)) in self.reviewed_pairs

    def get_position(self, indices: Sequence[int]) -> int:
        """Return +1 if the first of these completions was shown first, -1 if second, and 0 if unknown."""
        columns = self.format.columns
        # A list without a `winner` may have been sorted by its verdict.
        if not (columns.winner or len(list_names(columns.responses)) > 1):
            return 0
        return 1 if indices[0] < indices[-1] else -1

    def list_comparisons(self, pairing: Pairing) -> list[tuple[int, int]]:
        """Return (better, worse) completion indices, ties included."""
        order = sorted(range(len(self.merits)), key=self.merits.__getitem__, reverse=True)
        if pairing == "adjacent":
            return list(zip(order, order[1:], strict=False))
        return list(combinations(order if pairing == "all" else order[:1] + order[1:][-1:], 2))


class RowParser:
    """Parses the records of one source.

    Args:
        repeats_prompt: Whether the source's text completions start with a copy of the prompt.
        format_name: The format that every row must have, if any.
        allows_single: Whether a row may have a single completion, as for SFT.
    """

    def __init__(
        self,
        mapping: Columns,
        repeats_prompt: bool = False,
        format_name: str | None = None,
        allows_single: bool = False,
    ) -> None:
        self.mapping = mapping.normalize()
        self.repeats_prompt = repeats_prompt
        self.format_name = format_name
        self.allows_single = allows_single
        # Detection depends on the field names, so it runs once for each distinct tuple of them.
        self._detected: dict[tuple[str, ...], tuple[list[str], DatasetFormat]] = {}
        self._completed: dict[tuple[tuple[str, ...], ...], tuple[DatasetFormat, UnusedColumns]] = {}

    def parse(self, index: int, location: str, raw_record: object) -> Row:
        """Raises `BlankCellError` if a required cell is blank, and another `InputError` for a bad row."""
        if isinstance(raw_record, InputError):
            raise raw_record
        if not isinstance(raw_record, dict):
            raise InputError(f"expected an object, got {type(raw_record).__name__}")
        try:
            record, dataset_format, unused = self._detect(raw_record)
            if self.format_name not in (None, dataset_format.name):
                raise InputError(f"has the fields {list(record)}, unlike the other rows ({self.format_name})")
            return self._parse_record(index, location, record, dataset_format, unused)
        except RecursionError as error:
            raise InputError("is nested too deeply") from error

    def _detect(self, raw_record: Record) -> tuple[Record, DatasetFormat, UnusedColumns]:
        keys = tuple(raw_record)
        if keys not in self._detected:
            names = list(map(normalize_name, keys))
            require(len(set(names)) == len(names), f"two fields differ only in case or spacing: {keys}")
            record = dict(zip(names, raw_record.values(), strict=True))
            self._detected[keys] = names, detect_format(record, self.mapping, self.allows_single)
        names, dataset_format = self._detected[keys]
        record = dict(zip(names, raw_record.values(), strict=True))
        if dataset_format.convert:
            record = dataset_format.convert(record)
        converted_keys = (keys, tuple(record))
        if converted_keys not in self._completed:
            check_mapped_columns(record, self.mapping)
            dataset_format = add_prompt_columns(dataset_format, record)
            unused = UnusedColumns(record, dataset_format.columns, self.mapping.prompt is not None)
            self._completed[converted_keys] = dataset_format, unused
        return record, *self._completed[converted_keys]

    def _parse_record(
        self, index: int, location: str, record: Record, dataset_format: DatasetFormat, unused: UnusedColumns
    ) -> Row:
        columns = dataset_format.columns
        unused.check_media(record)
        names = columns.completion_names
        cells = [get_field(record, name) for name in names] if columns.chosen else _get_cells(record, names)
        if len(cells) > MAX_COMPLETIONS:
            raise InputError(f"has {len(cells)} responses; the limit is {MAX_COMPLETIONS}")
        scores = _parse_number_columns(record, columns.scores, len(cells))
        ranks = _parse_number_columns(record, columns.ranks, len(cells))
        votes = _parse_number_columns(record, columns.votes, len(cells))
        if (
            cells
            and not columns.chosen
            and isinstance(cells[0], dict)
            and not {"role", "from"} & set(cells[0])
        ):
            cells, item_scores = _parse_scored_items(cells, columns.has_verdict)
            scores = scores or item_scores
        merits = [-rank for rank in ranks] if ranks else scores or votes
        if columns.chosen:
            unused.check_pair_is_text(record, cells)
            merits = [1.0, 0.0][: len(cells)]
        elif columns.winner:
            merits = parse_verdict(get_field(record, columns.winner), columns, cells)
        elif not self.mapping.has_verdict and len(cells) > 1:
            unused.check_verdict(record, len(cells), has_scores=bool(merits))
        merits = merits or [-float(cell_index) for cell_index in range(len(cells))]

        blank_indices = [cell_index for cell_index, cell in enumerate(cells) if is_blank(cell) or cell == []]
        completions = [
            parse_content(cell, names[cell_index] if len(names) > 1 else names[0])
            for cell_index, cell in enumerate(cells)
            if cell_index not in blank_indices
        ]
        prompt, completions = separate_prompt(record, dataset_format, completions, self.repeats_prompt)
        if len(completions) > 1 or (completions and len(cells) == 1):
            unused.check_prompt(record, prompt, completions)
        for cell_index in blank_indices:
            completions.insert(cell_index, "" if isinstance(prompt, str) else build_turn("assistant", ""))
        has_blank_prompt = bool(columns.prompt) and _is_blank_prompt(prompt)
        row = Row(
            *(location, prompt, completions, index, merits, dataset_format, record),
            *(unused.names, blank_indices, has_blank_prompt, scores, votes),
        )
        read_template_columns(row, record, columns)
        check_encodable(row)
        _read_optional_columns(row, record, columns)
        # A column that was recognized only by name may have another meaning, so its values cause no error.
        row.rater = read_rater(record, columns.rater, is_strict=bool(self.mapping.rater))
        row.id = read_id(record, columns.id)
        row.is_reviewed, row.reviewed_pairs = read_review(
            record, columns.reviewed, is_strict=bool(self.mapping.reviewed)
        )
        row.judge_scores = read_judge_scores(record, columns.judge_scores, len(cells))
        return row


def read_rows(records: Records, mapping: Columns) -> Iterator[Row]:
    """Yield every row that has no blank required cell, and raise at the first bad one."""
    parser = RowParser(mapping)
    for index, (location, record) in enumerate(records):
        with prefix_errors(location):
            try:
                row = parser.parse(index, location, record)
            except BlankCellError:
                continue
        parser.format_name = row.format.name
        yield row


def read_template_columns(exchange: Exchange, record: Record, columns: Columns) -> None:
    """Set the exchange's `tools` and `template_kwargs` from the record."""
    tools = get_optional_field(record, columns.tools)
    if kwargs := get_optional_field(record, columns.chat_template_kwargs):
        exchange.template_kwargs = dict(parse_object(kwargs, str(columns.chat_template_kwargs)))
        tools = exchange.template_kwargs.pop("tools", None) or tools
    if tools:
        exchange.tools = parse_tools(tools, columns.tools or "tools")


def _read_optional_columns(row: Row, record: Record, columns: Columns) -> None:
    row.kappa = _parse_number_columns(record, columns.kappa, len(row.completions))
    if row.votes:
        require(len(row.votes) == 2 and min(row.votes) >= 0, f"votes must be 2 counts ≥ 0, got {row.votes}")
    if columns.weight:
        row.weight = parse_number(get_field(record, columns.weight), columns.weight)
        require(row.weight >= 0, f"'{columns.weight}' must be at least 0, got {row.weight:g}")
    if columns.margin:
        row.margin = parse_number(get_field(record, columns.margin), columns.margin)
    if columns.group:
        row.group = str(get_field(record, columns.group))
    if row.format.name == "SHP":  # Its domains end in the name of the split.
        row.group = row.group.removesuffix("_train").removesuffix("_validation").removesuffix("_test")


def _is_blank_prompt(prompt: str | list[Message]) -> bool:
    if isinstance(prompt, str):
        return is_blank(prompt)
    return prompt[-1]["role"] == "user" and is_blank(prompt[-1]["content"])


def _get_cells(record: Record, names: list[str]) -> list[Any]:
    """Return one value for each completion, from a list column or from a column for each."""
    values = [get_field(record, name) for name in names]
    if len(names) > 1:
        return values
    if is_blank(values[0]):
        raise BlankCellError(f"blank '{names[0]}'")
    return parse_list(values[0], names[0])


def _parse_number_columns(record: Record, names: list[str] | str | None, count: int) -> list[float] | None:
    if not names:
        return None
    label = "' or '".join(list_names(names))
    numbers = parse_numbers(_get_cells(record, list_names(names)), label)
    require(len(numbers) == count, f"has {count} responses, but {len(numbers)} values in '{label}'")
    return numbers


def _parse_scored_items(items: list[Any], has_verdict: bool) -> tuple[list[Any], list[float] | None]:
    """Return the texts and scores of completions that are objects, each with its own score or rank."""
    text_key = next((key for key in _TEXT_KEYS if key in items[0]), None)
    score_keys = [] if has_verdict else [key for key in SCORE_KEYS if key in items[0]]
    require(
        text_key and (has_verdict or len(score_keys) == 1) and all(isinstance(item, dict) for item in items),
        f"each response needs one of {_TEXT_KEYS} and exactly one of {SCORE_KEYS}, but has {list(items[0])}",
    )
    sign = -1 if score_keys == ["rank"] else 1
    scores = [sign * parse_number(item.get(key), key) for key in score_keys for item in items]
    return [item.get(text_key) for item in items], scores or None


def check_encodable(exchange: Exchange) -> None:
    text = "".join(map(format_content, [exchange.prompt, *exchange.completions]))
    if exchange.tools or exchange.template_kwargs:
        text += json.dumps([exchange.tools, exchange.template_kwargs], ensure_ascii=False, default=str)
    require(len(text) <= MAX_ROW_CHARACTERS, ROW_TOO_LARGE)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Tokenizers crash on it.
        raise InputError("holds half of a Unicode surrogate pair") from error

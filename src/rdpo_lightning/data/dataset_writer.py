"""Tokenizing a whole source into the directory that `TokenizedDataset` reads."""

import gc
import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ..errors import ColumnError, InputError
from ..reports.progress import Progress
from .encoder import EncodedRow, RowEncoder, RowText
from .parallel import map_chunks
from .question_groups import Prefix, find_questions, hash_prefixes
from .readers.records import Records
from .rows import Pairing, Row, RowParser
from .split import COMPLETION_DTYPE, build_example_dtype
from .trained_prompts import hash_prompt
from .transcripts import ASSISTANT_MARKER
from .values import BlankCellError, get_optional_field

ROWS_PER_CHUNK = 512
Comparisons = list[tuple[int, ...]]
# (row index, (location, record)).
Chunk = tuple[tuple[int, tuple[str, Any]], ...]


@dataclass
class Statistics:
    """What a chunk, or all chunks so far, contribute to a data set besides tokens.

    Attributes:
        prompt_hashes: A prompt id and one result of `hash_prompt` for it, alternately.
        required_lengths: For each pair over the limits, the `max_length` that would keep it whole.
        prefixes: For each implicit prompt, the result of `hash_prefixes`.
        filled_columns: The mapped metadata columns that some row has a value in.
    """

    row_count: int = 0
    format_name: str = ""
    prompt_ids: array = field(default_factory=lambda: array("q"))
    prompt_hashes: array = field(default_factory=lambda: array("q"))
    required_lengths: array = field(default_factory=lambda: array("i"))
    dropped: Counter[str] = field(default_factory=Counter)
    unused_columns: dict[str, None] = field(default_factory=dict)
    skipped_rows: list[dict[str, Any]] = field(default_factory=list)
    omitted_reasoning_count: int = 0
    prefixes: dict[int, list[Prefix]] = field(default_factory=dict)
    filled_columns: set[str] = field(default_factory=set)

    def add(self, other: Statistics) -> None:
        self.row_count += other.row_count
        self.format_name = self.format_name or other.format_name
        self.prompt_ids += other.prompt_ids
        self.prompt_hashes += other.prompt_hashes
        self.required_lengths += other.required_lengths
        self.dropped += other.dropped
        self.unused_columns |= other.unused_columns
        self.skipped_rows += other.skipped_rows
        self.omitted_reasoning_count += other.omitted_reasoning_count
        self.prefixes |= other.prefixes
        self.filled_columns |= other.filled_columns


@dataclass
class EncodedChunk:
    """The examples of consecutive rows. All indices in its records refer to this chunk's lists."""

    statistics: Statistics
    token_ids: array = field(default_factory=lambda: array("i"))
    completion_records: list[tuple[object, ...]] = field(default_factory=list)
    example_records: list[tuple[object, ...]] = field(default_factory=list)
    tie_records: list[tuple[object, ...]] = field(default_factory=list)
    groups: dict[str, int] = field(default_factory=dict)
    raters: dict[str, int] = field(default_factory=dict)
    id_lines: list[str] = field(default_factory=list)


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Python's full collections, which the many small lists trigger, would take a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class DatasetWriter:
    """Tokenizes rows a chunk at a time, so that memory does not grow with their tokens.

    Attributes:
        get_drop_reason: Returns the reason to drop a row, if there is one.
        drops_long_pairs: Whether a pair over the length limits is dropped, rather than truncated.
        skips_bad_rows: Whether a bad row is recorded, rather than raised.
        keeps_empty_completions: Whether "" is a completion, rather than a blank cell.
        completion_count: 2 for pairs, or 1 for rows that have a single completion.
    """

    parser: RowParser
    encoder: RowEncoder
    pairing: Pairing
    get_drop_reason: Callable[[Row], str | None]
    drops_long_pairs: bool
    skips_bad_rows: bool
    keeps_empty_completions: bool
    completion_count: int

    def write(self, records: Records, directory: Path) -> None:
        example_dtype = build_example_dtype(self.completion_count)
        statistics = Statistics()
        groups: dict[str, int] = {}
        raters: dict[str, int] = {}
        with (
            (directory / "tokens").open("wb") as token_file,
            (directory / "completions").open("wb") as completion_file,
            (directory / "examples").open("wb") as example_file,
            (directory / "ties").open("wb") as tie_file,
            (directory / "ids").open("w") as id_file,
            _pause_garbage_collector(),
            Progress(desc="Tokenizing", unit="rows") as progress,
        ):
            chunks = batched(enumerate(records), ROWS_PER_CHUNK)  # noqa: B911 (the last chunk is shorter)
            for chunk in map_chunks(self._encode_chunk, chunks):
                # The last item maps -1 to itself.
                group_indices = [*(groups.setdefault(name, len(groups)) for name in chunk.groups), -1]
                rater_indices = [*(raters.setdefault(name, len(raters)) for name in chunk.raters), -1]
                for file, comparisons in [
                    (example_file, chunk.example_records),
                    (tie_file, chunk.tie_records),
                ]:
                    examples = np.array(comparisons, example_dtype)
                    examples["group"] = np.take(group_indices, examples["group"])
                    examples["rater"] = np.take(rater_indices, examples["rater"])
                    examples["completions"] += completion_file.tell() // COMPLETION_DTYPE.itemsize
                    file.write(examples.tobytes())
                completions = np.array(chunk.completion_records, COMPLETION_DTYPE)
                for name in ("prompt_start", "start"):
                    completions[name] += token_file.tell() // chunk.token_ids.itemsize
                token_file.write(chunk.token_ids)
                completion_file.write(completions.tobytes())
                id_file.writelines(chunk.id_lines)
                statistics.add(chunk.statistics)
                progress.update(chunk.statistics.row_count)
        empty_columns = sorted(set(self.parser.mapping.metadata_names) - statistics.filled_columns)
        names = {"groups": list(groups), "raters": list(raters), "empty_columns": empty_columns}
        _write_statistics(statistics, names, directory)

    def _encode_chunk(self, records: Chunk) -> EncodedChunk:
        chunk = EncodedChunk(Statistics(row_count=len(records)))
        statistics = chunk.statistics
        rendered: list[tuple[Row, int, Comparisons, RowText]] = []
        metadata_names = self.parser.mapping.metadata_names
        for index, (location, record) in records:
            try:
                row = self.parser.parse(index, location, record)
            except InputError as error:
                self._handle_bad_row(index, location, error, statistics)
                continue
            statistics.filled_columns.update(
                name for name in metadata_names if get_optional_field(row.record, name) is not None
            )
            comparisons: Comparisons = []
            try:
                prompt_id = _record_row(row, statistics)
                if comparisons := self._select_comparisons(row, statistics.dropped):
                    rendered.append((row, prompt_id, comparisons, self.encoder.render(row)))
            except InputError as error:
                if not _has_only_ties(row, comparisons):
                    self._handle_bad_row(index, location, error, statistics)
        tokenized = self.encoder.tokenize([text for *_, text in rendered])
        for (row, prompt_id, comparisons, text), full_row in zip(rendered, tokenized, strict=True):
            try:
                encoded = self.encoder.truncate(text, full_row)
            except InputError as error:
                if not _has_only_ties(row, comparisons):
                    self._handle_bad_row(row.index, row.location, error, statistics)
                continue
            self._add_comparisons(row, prompt_id, comparisons, encoded, chunk)
            if _has_only_ties(row, comparisons):
                continue
            statistics.omitted_reasoning_count += text.rendered.omits_prompt_reasoning
            if id_columns := row.format.id_columns:
                chunk.id_lines.append(
                    json.dumps([row.index, *map(row.record.get, id_columns)], default=str) + "\n"
                )
        gc.collect(0)
        return chunk

    def _handle_bad_row(self, index: int, location: str, error: InputError, statistics: Statistics) -> None:
        if isinstance(error, BlankCellError):
            statistics.dropped[error.reason] += 1
        elif self.skips_bad_rows and not isinstance(error, ColumnError):
            statistics.dropped["bad row"] += 1
            statistics.skipped_rows.append({"row": index, "location": location, "error": str(error)})
        else:
            raise type(error)(f"{location}: {error}") from error

    def _select_comparisons(self, row: Row, dropped: Counter[str]) -> Comparisons:
        """Return the comparisons to encode. Ties are among them, although they are counted as dropped."""
        comparisons: Comparisons = (
            [(0,)] if self.completion_count == 1 else [*row.list_comparisons(self.pairing)]
        )
        if not comparisons:
            reason: str | None = "one response or none"
        elif row.has_blank_prompt and not self.keeps_empty_completions:
            reason = "blank prompt"
        else:
            reason = self.get_drop_reason(row) or (None if row.weight else "zero weight")
        if reason:
            dropped[reason] += len(comparisons) or 1
            return []
        blank_indices = [] if self.keeps_empty_completions else row.blank_indices
        selected = []
        for indices in comparisons:
            if any(index in blank_indices for index in indices):
                dropped["blank completion"] += 1
                continue
            if _is_tie(row, indices):
                dropped["tie"] += 1
            selected.append(indices)
        return selected

    def _add_comparisons(
        self, row: Row, prompt_id: int, comparisons: Comparisons, encoded: EncodedRow, chunk: EncodedChunk
    ) -> None:
        """Append the row's completions once, and a record for each example or tie that is kept."""
        first_index = len(chunk.completion_records)
        scored_lengths = list(map(_count_scored, encoded.completions))
        _add_completions(row, encoded, scored_lengths, chunk)
        group = (
            -1 if _has_only_ties(row, comparisons) else chunk.groups.setdefault(row.group, len(chunk.groups))
        )
        rater = -1 if row.rater is None else chunk.raters.setdefault(row.rater, len(chunk.raters))
        is_prompt_truncated = len(encoded.prompt) < encoded.full_prompt_length
        for indices in comparisons:
            kept = [encoded.completions[index] for index in indices]
            full = [encoded.full_completions[index] for index in indices]
            is_truncated, is_tie = is_prompt_truncated or kept != full, _is_tie(row, indices)
            if is_truncated and not is_tie and full[1:] != full[:1]:
                required_length = encoded.full_prompt_length + max(map(len, encoded.full_completions))
                chunk.statistics.required_lengths.append(required_length)
            if full[1:] == full[:1]:
                reason = "identical answers"
            elif is_truncated and self.drops_long_pairs:
                reason = "too long"
            elif encoded.is_prompt_damaged:
                reason = "prompt too long"
            elif kept[1:] == kept[:1]:
                reason = "identical after truncation"
            elif not all(scored_lengths[index] for index in indices):
                reason = "no assistant turn to score"
            else:
                record = (
                    row.index,
                    prompt_id,
                    [first_index + index for index in indices],
                    [row.scores[index] for index in indices] if row.scores else np.nan,
                    [row.votes[index] for index in indices] if row.votes else (1, 0)[: len(indices)],
                    is_truncated,
                    -1 if is_tie else group,
                    row.weight,
                    row.margin,
                    False,
                    rater,
                    row.is_pair_reviewed(indices),
                    len(row.completions) > 2,
                    row.get_position(indices),
                )
                (chunk.tie_records if is_tie else chunk.example_records).append(record)
                continue
            if not is_tie:  # A tie has been counted already.
                chunk.statistics.dropped[reason] += 1


def _is_tie(row: Row, indices: tuple[int, ...]) -> bool:
    return len(indices) == 2 and row.merits[indices[0]] == row.merits[indices[1]]


def _has_only_ties(row: Row, comparisons: Comparisons) -> bool:
    """Such a row is not trained on, so failing to encode it is no error."""
    return bool(comparisons) and all(_is_tie(row, indices) for indices in comparisons)


def _add_completions(row: Row, encoded: EncodedRow, scored_lengths: list[int], chunk: EncodedChunk) -> None:
    """Append the tokens of a row's prompt and completions, and a record of `COMPLETION_DTYPE` for each."""
    prompt_fields = (len(chunk.token_ids), len(encoded.prompt), xxh3_64_intdigest(encoded.prompt))
    chunk.token_ids += encoded.prompt
    for index, input_ids in enumerate(encoded.completions):
        hashes = (xxh3_64_intdigest(input_ids), xxh3_64_intdigest(encoded.full_completions[index]))
        kappa = row.kappa[index] if row.kappa else 0
        chunk.completion_records.append(
            (
                *prompt_fields,
                len(chunk.token_ids),
                len(input_ids),
                *hashes,
                scored_lengths[index],
                index,
                kappa,
                row.judge_scores[index] if row.judge_scores else np.nan,
            )
        )
        chunk.token_ids += input_ids


def _count_scored(input_ids: array) -> int:
    return int(np.count_nonzero(np.frombuffer(input_ids, np.int32) >= 0))


def _record_row(row: Row, statistics: Statistics) -> int:
    """Record a parsed row, even one that is then dropped, and return its prompt id."""
    prompt_id = row.prompt_id
    statistics.prompt_ids.append(prompt_id)
    for prompt_hash in hash_prompt(row):
        statistics.prompt_hashes.extend((prompt_id, prompt_hash))
    statistics.format_name = statistics.format_name or row.format.name
    if row.unused_columns:
        statistics.unused_columns |= dict.fromkeys(row.unused_columns)
    is_implicit_text = not row.format.columns.prompt and isinstance(row.prompt, str)
    if is_implicit_text and not row.prompt.endswith(ASSISTANT_MARKER):
        statistics.prefixes[prompt_id] = hash_prefixes(row.prompt)
    return prompt_id


def _write_statistics(statistics: Statistics, names: dict[str, list[str]], directory: Path) -> None:
    prompt_ids = np.unique(statistics.prompt_ids).astype(np.int64)
    question_ids = {}
    for prompt_id, questions in find_questions(statistics.prefixes).items():
        question_ids[prompt_id] = questions[0].id
        for question in questions:
            statistics.prompt_hashes.extend((prompt_id, question.text_hash))
    (directory / "prompt_hashes").write_bytes(statistics.prompt_hashes)
    prompt_ids.tofile(directory / "prompts")
    np.array([question_ids.get(id_, id_) for id_ in prompt_ids.tolist()], np.int64).tofile(
        directory / "questions"
    )
    (directory / "required_lengths").write_bytes(statistics.required_lengths)
    summary = {
        "row_count": statistics.row_count,
        "dropped": statistics.dropped,
        "format_name": statistics.format_name,
        **names,
        "unused_columns": list(statistics.unused_columns),
        "skipped_rows": sorted(statistics.skipped_rows, key=lambda skipped: skipped["row"]),
        "omitted_reasoning_count": statistics.omitted_reasoning_count,
    }
    (directory / "summary.json").write_text(json.dumps(summary))

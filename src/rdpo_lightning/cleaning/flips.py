"""Rewriting a record so that some of its comparisons are reversed, in its layout's own terms."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import combinations
from typing import Any

from ..data.columns import Columns, list_names
from ..data.rows import SCORE_KEYS, Row, RowParser
from ..data.values import Record, get_optional_field, normalize_keys, normalize_name, parse_list
from ..errors import InputError
from .fields import get_raw_field, permute_fields, replace_field
from .winners import list_winner_values

# Two columns whose names differ only in one of these describe the two completions, and move with them.
_PAIRED_WORDS = [
    ("chosen", "rejected"),
    ("preferred", "non_preferred"),
    ("winner", "loser"),
    ("winning", "losing"),
]
# For each pair of completion hashes, +1 if the first is preferred, -1 if the second is, and 0 for a tie.
Preferences = Counter[tuple[str, int]]


def describe_preferences(row: Row, flipped: Collection[tuple[int, int]] = ()) -> Preferences:
    """Return what a row says once these (chosen, rejected) pairs are reversed, whatever its order."""
    preferences: Preferences = Counter()
    for (first, second), sign in _compare_completions(row, flipped).items():
        preferences.update([(row.hash_pair(first, second), sign), (row.hash_pair(second, first), -sign)])
    return preferences


def _compare_completions(row: Row, flipped: Collection[tuple[int, int]]) -> dict[tuple[int, int], int]:
    signs = {}
    for first, second in combinations(range(len(row.merits)), 2):
        sign = (row.merits[first] > row.merits[second]) - (row.merits[first] < row.merits[second])
        signs[first, second] = -sign if (first, second) in flipped or (second, first) in flipped else sign
    return signs


def flip_pairs(
    record: Record,
    row: Row,
    flipped: Collection[tuple[int, int]],
    parser: RowParser,
    winners: Counter[object],
) -> tuple[Record, Row] | None:
    """Return a record that differs from `row` in exactly these comparisons, and its row, if one exists.

    Args:
        record: The record that `row` was parsed from, with the file's own field names.
        winners: How often each value occurs in the file's winner column.
    """
    expected = describe_preferences(row, flipped)
    for candidate in _list_candidates(record, row, flipped, winners):
        with suppress(InputError):
            actual = parser.parse(row.index, row.location, candidate)
            has_same_context = (actual.tools, actual.template_kwargs) == (row.tools, row.template_kwargs)
            if has_same_context and describe_preferences(actual) == expected:
                return candidate, actual
    return None


def _list_candidates(
    record: Record, row: Row, flipped: Collection[tuple[int, int]], winners: Counter[object]
) -> Iterator[Record]:
    columns = row.format.columns
    if row.format.name == "Label Studio":
        yield _mirror_annotations(record)
    elif row.format.name == "ms-swift" and row.format.convert:
        yield _swap_last_message(record)
    elif columns.chosen:
        yield from _swap_completions(record, columns)
    elif columns.winner:
        for value in list_winner_values(get_raw_field(record, columns.winner), record, columns, winners):
            yield replace_field(record, columns.winner, value)
    else:
        yield _permute_verdict(record, row, _find_permutation(row, flipped))


def _find_permutation(row: Row, flipped: Collection[tuple[int, int]]) -> list[int]:
    """Return, for each completion, the one whose merit it gets when they are ranked by their new wins."""
    net_wins = [0] * len(row.merits)
    for (first, second), sign in _compare_completions(row, flipped).items():
        net_wins[first] += sign
        net_wins[second] -= sign
    indices = range(len(row.merits))
    orders = sorted(indices, key=net_wins.__getitem__), sorted(indices, key=row.merits.__getitem__)
    return [source for _, source in sorted(zip(*orders, strict=True))]


def _permute_verdict(record: Record, row: Row, sources: list[int]) -> Record:
    columns = row.format.columns
    name = columns.completion_names[0]
    if names := list_names(columns.ranks or columns.scores):
        return permute_fields(record, names, sources)
    if row.scores:  # Each completion is an object with its own score.
        cells = [get_raw_field(record, column) for column in columns.completion_names]
        first_item = cells[0] if len(cells) > 1 else parse_list(cells[0], name)[0]
        items = columns.completion_names if len(cells) > 1 else [f"{name}.{i}" for i in range(len(sources))]
        key = next(key for key in SCORE_KEYS if key in first_item)
        return permute_fields(record, [f"{item}.{key}" for item in items], sources)
    if columns.votes:
        return permute_fields(record, list_names(columns.votes), sources)
    # The list is best first, so the completions move, with the columns that describe each of them.
    order = sorted(range(len(sources)), key=sources.__getitem__)
    return _permute_columns(record, [name, "models", columns.kappa, columns.judge_scores], order)


def _permute_columns(record: Record, options: list[list[str] | str | None], sources: list[int]) -> Record:
    """Permute each option's list, or its columns, if it has a value for every completion."""
    for names in dict.fromkeys(tuple(list_names(option)) for option in options if option):
        with suppress(InputError):  # An optional column may be absent or blank.
            count = len(names) if len(names) > 1 else len(parse_list(get_raw_field(record, names[0]), ""))
            if count == len(sources):
                record = permute_fields(record, list(names), sources)
    return record


def _swap_completions(record: Record, columns: Columns) -> Iterator[Record]:
    """Yield the record with the objects around `chosen` and `rejected` swapped, and then with only them."""
    chosen, rejected = columns.completion_names
    chosen_keys, rejected_keys = chosen.split("."), rejected.split(".")
    suffix_length = 0
    while (
        len(chosen_keys) > suffix_length + 1
        and chosen_keys[~suffix_length:] == rejected_keys[~suffix_length:]
    ):
        suffix_length += 1
    for length in dict.fromkeys([suffix_length, 0]):
        names = [".".join(keys[: len(keys) - length]) for keys in (chosen_keys, rejected_keys)]
        with suppress(InputError):  # A table's column may have a dot in its name.
            yield _swap_fields(record, names, columns)


def _swap_fields(record: Record, names: list[str], columns: Columns) -> Record:
    swapped = _swap_paired_keys(record, [*_PAIRED_WORDS, (names[0], names[1])])
    outer_names = [name.partition(".")[0] for name in names]
    if outer_names[0] != outer_names[1]:  # Within these two fields, only `names` move.
        for name in set(outer_names) & normalize_keys(record).keys():
            swapped = replace_field(swapped, name, get_raw_field(record, name))
    # These are copied from the original, so that one that was swapped by name is not swapped back.
    for option in (columns.scores, columns.votes, columns.kappa, columns.judge_scores):
        permuted = _permute_columns(record, [option], [1, 0])
        for name in list_names(option) if permuted is not record else []:
            swapped = replace_field(swapped, name, get_raw_field(permuted, name))
    chosen, rejected = (get_raw_field(record, name) for name in names)
    swapped = replace_field(replace_field(swapped, names[0], rejected), names[1], chosen)
    # UltraFeedback repeats the chosen conversation for SFT.
    if columns.prompt != "messages" and get_optional_field(normalize_keys(record), "messages") == chosen:
        swapped = replace_field(swapped, "messages", rejected)
    return swapped


def _swap_paired_keys(record: Record, words: list[tuple[str, str]]) -> Record:
    """Swap fields such as `chosen_model` and `rejected_model`, in nested objects too."""
    keys = {normalize_name(key): key for key in record}
    partners: dict[str, str] = {}
    for name, key in keys.items():
        for first, second in words:
            # A short name, such as "a", is a word only between separators.
            pattern = re.escape(first) if len(first) > 5 else rf"(?<![^\W_]){re.escape(first)}(?![^\W_])"
            partner = keys.get(re.sub(pattern, second.replace("\\", r"\\"), name), key)
            if partner != key and not partners.keys() & {key, partner}:
                partners |= {key: partner, partner: key}
    swapped = {}
    for key, value in record.items():
        if key in partners:
            swapped[key] = record[partners[key]]
        else:
            swapped[key] = _swap_paired_keys(value, words) if isinstance(value, dict) else value
    return swapped


def _swap_last_message(record: Record) -> Record:
    """In ms-swift, `messages` ends with the chosen completion."""
    messages, rejected = get_raw_field(record, "messages"), get_raw_field(record, "rejected_response")
    if isinstance(rejected, str):
        key = "content" if "content" in messages[-1] else "value"
        turns, chosen = [messages[-1] | {key: rejected}], messages[-1].get(key)
    elif isinstance(rejected, list):
        turns, chosen = rejected, messages[-1:]
    else:
        turns, chosen = [rejected], messages[-1]
    record = replace_field(_swap_paired_keys(record, _PAIRED_WORDS), "messages", messages[:-1] + turns)
    return replace_field(record, "rejected_response", chosen)


def _mirror_annotations(record: Record) -> Record:
    """Exchange left and right in a Label Studio task's pairwise results."""
    annotations: list[Any] = deepcopy(get_raw_field(record, "annotations"))
    for annotation in annotations:
        for result in [] if annotation.get("was_cancelled") else annotation.get("result", []):
            if result.get("type") == "pairwise" and result["value"].get("selected") in ("left", "right"):
                result["value"]["selected"] = "right" if result["value"]["selected"] == "left" else "left"
    return replace_field(record, "annotations", annotations)

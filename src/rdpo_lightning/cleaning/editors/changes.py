"""The edits that every file format applies."""

from dataclasses import dataclass

from ...data.values import Record
from ..json_text import find_changed_keys


@dataclass(frozen=True)
class RecordChange:
    """A record as the reader yields it, before and after."""

    old: Record
    new: Record

    @property
    def changed_columns(self) -> dict[str, str | None]:
        """For each changed column, the column that held its new value, if one did."""
        return find_changed_keys(self.old, self.new)


# By row index. None removes the row.
Changes = dict[int, RecordChange | None]


def list_added_columns(changes: Changes) -> list[str]:
    kept = filter(None, changes.values())
    return list(dict.fromkeys(name for change in kept for name in change.new if name not in change.old))

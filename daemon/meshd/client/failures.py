"""Groups a job's failures by their cause."""

import re
from dataclasses import dataclass, field
from typing import Any

from meshd_protocol.results import likeness

_MAX_GROUPS, _SHOWN_GROUPS, _SHOWN_ITEMS = 1000, 5, 5
_MAX_CAUSE_CHARS = 200


@dataclass
class FailureGroup:
    example: str
    count: int = 0
    indexes: list[int] = field(default_factory=list)


class FailureSummary:
    """Groups a job's failures, so that like errors take one line."""

    def __init__(self) -> None:
        self.first_index: int | None = None
        self._groups: dict[tuple[object, str], FailureGroup] = {}
        self._count = 0

    def add(self, record: dict[str, Any]) -> int:
        """Counts the record of a failed item, whose outputs are bytes. Returns how many have failed so."""
        self._count += 1
        if self.first_index is None:
            self.first_index = record["index"]
        cause, key = cause_of(record), _kind(record)
        if key in self._groups or len(self._groups) < _MAX_GROUPS:
            group = self._groups.setdefault(key, FailureGroup(cause))
            group.count += 1
            if group.count <= _SHOWN_ITEMS:
                group.indexes.append(record["index"])
            return group.count
        return 1

    def has(self, record: dict[str, Any]) -> bool:
        return _kind(record) in self._groups

    def largest(self, most: int = _SHOWN_GROUPS) -> tuple[list[FailureGroup], int]:
        """The largest groups, and how many failures are in the others."""
        shown = sorted(self._groups.values(), key=lambda group: -group.count)[:most]
        return shown, self._count - sum(group.count for group in shown)

    def lines(self) -> list[str]:
        """A line for each of the largest groups, the largest first."""
        shown, rest = self.largest()
        lines = []
        for group in shown:
            indexes = ", ".join(map(str, group.indexes)) + (", ..." if group.count > _SHOWN_ITEMS else "")
            lines.append(f"{_items(group.count)} ({indexes}): {group.example}")
        return [*lines, f"{_items(rest)} with other errors"] if rest else lines


def _items(count: int) -> str:
    return "1 item" if count == 1 else f"{count:,} items"


def _kind(record: dict[str, Any]) -> tuple[object, str]:
    return record.get("exit_code"), _normalized(cause_of(record), record.get("input"))


def cause_of(record: dict[str, Any]) -> str:
    """An item's error. An exit code says little, so a command's last line of stderr goes with it."""
    error = str(record.get("error"))[:_MAX_CAUSE_CHARS]
    said = record.get("stderr", b"")[-4096:].decode(errors="replace").strip()
    if "exit_code" not in record or not said:
        return error
    return f"{error}: {said.splitlines()[-1].strip()[:_MAX_CAUSE_CHARS]}"


def _normalized(cause: str, given: object) -> str:
    """The cause without the item's input and other particulars, so that like errors compare equal."""
    for value in given.values() if isinstance(given, dict) else [given]:
        if isinstance(value, str) and value and value in cause:
            cause = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "0", cause)
    return likeness(cause)

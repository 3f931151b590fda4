"""A job's failures, with like errors in one line."""

import re
from dataclasses import dataclass, field
from typing import Any

_MOST_KINDS, _SHOWN_KINDS, _SHOWN_ITEMS = 1000, 5, 5
_LONGEST_CAUSE = 200
# What tells one item's message from another's: quoted text, and words that hold a digit or a slash.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|[^\s:]*[\d/][^\s:]*""")


@dataclass
class _Kind:
    example: str
    count: int = 0
    indexes: list[int] = field(default_factory=list)


class FailureSummary:
    def __init__(self) -> None:
        self.first_index: int | None = None
        self._kinds: dict[tuple[object, str], _Kind] = {}
        self._count = 0

    def add(self, record: dict[str, Any]) -> None:
        """`record` is a failed item's, with its outputs as bytes."""
        self._count += 1
        if self.first_index is None:
            self.first_index = record["index"]
        cause = _cause(record)
        key = record.get("exit_code"), _likeness(cause, record.get("input"))
        if key in self._kinds or len(self._kinds) < _MOST_KINDS:
            kind = self._kinds.setdefault(key, _Kind(cause))
            kind.count += 1
            if kind.count <= _SHOWN_ITEMS:
                kind.indexes.append(record["index"])

    def lines(self) -> list[str]:
        """The commonest first."""
        shown = sorted(self._kinds.values(), key=lambda kind: -kind.count)[:_SHOWN_KINDS]
        lines = []
        for kind in shown:
            indexes = ", ".join(map(str, kind.indexes)) + ", ..." * (kind.count > _SHOWN_ITEMS)
            lines.append(f"{_items(kind.count)} ({indexes}): {kind.example}")
        if rest := self._count - sum(kind.count for kind in shown):
            lines.append(f"{_items(rest)} with other errors")
        return lines


def _cause(record: dict[str, Any]) -> str:
    """An exit code says little, so a command's last words go with it."""
    error = str(record.get("error"))[:_LONGEST_CAUSE]
    said = record.get("stderr", b"")[-4096:].decode(errors="replace").strip()
    if "exit_code" not in record or not said:
        return error
    return f"{error}: {said.splitlines()[-1].strip()[:_LONGEST_CAUSE]}"


def _likeness(cause: str, given: object) -> str:
    for value in given.values() if isinstance(given, dict) else [given]:
        if isinstance(value, str) and value and value in cause:
            cause = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "0", cause)
    return _PARTICULARS.sub("0", cause)


def _items(count: int) -> str:
    return f"{count:,} item{'s' * (count != 1)}"

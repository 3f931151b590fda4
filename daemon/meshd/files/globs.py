"""Matches `collect` globs one name at a time, so that a folder that cannot match is never listed."""

import glob
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from meshd.runner import template
from meshd_protocol.files import expand_braces

_ANY_DEPTH = "**"
_LONGEST_PATTERN = 1024


@dataclass(frozen=True)
class Globs:
    """What is left of each pattern at some place in a tree. One that is used up takes all that is there."""

    rests: frozenset[tuple[str, ...]] = frozenset({()})

    @classmethod
    def for_item(cls, patterns: list[str], item: tuple[int, Any] | None, *, with_common: bool = True) -> Self:
        """Placeholders are filled from the item's index and input. What they hold is never a wildcard.

        The common patterns are those with no placeholder.
        """
        filled = []
        for pattern in expand_braces(patterns):
            pieces = template.parse(pattern) if item else [(pattern, None)]
            own = "".join(
                text + glob.escape(template.fill([("", name)], *(item or (0, None)))) for text, name in pieces
            )
            if with_common or own != pattern:
                filled.append(own)
        return cls._of(tuple(part for part in each.split("/") if part not in ("", ".")) for each in filled)

    @classmethod
    def _of(cls, rests: Iterable[tuple[str, ...]]) -> Self:
        """`**` may also stand for no folder at all."""
        every = set()
        for rest in rests:
            every.add(rest)
            while rest[:1] == (_ANY_DEPTH,):
                every.add(rest := rest[1:])
        return cls(frozenset(every))

    @property
    def matched(self) -> bool:
        return () in self.rests

    def enter(self, name: str) -> Self:
        if self.matched:
            return self
        # As in a shell, a leading dot has to be spelled out.
        fitting = (rest for rest in self.rests if rest[0].startswith(".") or not name.startswith("."))
        return self._of(
            rest if rest[0] == _ANY_DEPTH else rest[1:] for rest in fitting if _fits(name, rest[0])
        )


def _fits(name: str, pattern: str) -> bool:
    """fnmatch compiles and keeps every pattern, and with a placeholder each item has its own."""
    if len(pattern) > _LONGEST_PATTERN or not glob.has_magic(pattern):
        return name == pattern
    return fnmatchcase(name, pattern)

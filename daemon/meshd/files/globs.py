"""Matches `collect` globs."""

import glob
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from meshd.runner import template
from meshd_protocol.files import expand_braces

_ANY_DEPTH = "**"
_MAX_PATTERN_LENGTH = 1024


@dataclass(frozen=True)
class Globs:
    """Matches `collect` globs one name at a time, so that a folder that cannot match is never listed.

    It holds what remains of each pattern at one folder. A pattern that is used up matches everything there.
    """

    remaining: frozenset[tuple[str, ...]] = frozenset({()})

    @classmethod
    def for_item(cls, patterns: list[str], item: tuple[int, Any] | None, *, with_common: bool = True) -> Self:
        """Fill the patterns' placeholders from the item's index and input, with wildcards escaped.

        Without `with_common`, the patterns that have no placeholder are left out.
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
    def _of(cls, remaining: Iterable[tuple[str, ...]]) -> Self:
        """Add each pattern without its leading `**` too, since that may stand for no folder at all."""
        every = set()
        for rest in remaining:
            every.add(rest)
            while rest[:1] == (_ANY_DEPTH,):
                every.add(rest := rest[1:])
        return cls(frozenset(every))

    @property
    def matched(self) -> bool:
        return () in self.remaining

    def enter(self, name: str) -> Self:
        if self.matched:
            return self
        # As in a shell, a leading dot has to be spelled out.
        candidates = (rest for rest in self.remaining if rest[0].startswith(".") or not name.startswith("."))
        return self._of(
            rest if rest[0] == _ANY_DEPTH else rest[1:] for rest in candidates if _matches(name, rest[0])
        )


def _matches(name: str, pattern: str) -> bool:
    """Match a name, without fnmatch where possible: it caches every pattern, and each item has its own."""
    if len(pattern) > _MAX_PATTERN_LENGTH or not glob.has_magic(pattern):
        return name == pattern
    return fnmatchcase(name, pattern)

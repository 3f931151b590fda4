"""Lists what is in a folder, as the entries of an archive."""

import glob
import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any, Self

from meshd.files.tree import Parts
from meshd.runner import template
from meshd_protocol.errors import over_limit
from meshd_protocol.files import ARCHIVE_ENTRIES, MAX_DEPTH, expand_braces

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
        matching = (rest for rest in candidates if _matches(name, rest[0]))
        return self._of(rest if rest[0] == _ANY_DEPTH else rest[1:] for rest in matching)


def _matches(name: str, pattern: str) -> bool:
    """Match a name, without fnmatch where possible: it caches every pattern, and each item has its own."""
    if len(pattern) > _MAX_PATTERN_LENGTH or not glob.has_magic(pattern):
        return name == pattern
    return fnmatchcase(name, pattern)


_EVERYTHING = Globs()


class FileKind(Enum):
    FILE = auto()
    FOLDER = auto()
    LINK = auto()


@dataclass(frozen=True)
class FileEntry:
    """One entry of an archive. A file is read from `source`. A link's `target` starts where `parts` does."""

    parts: Parts
    kind: FileKind
    source: str = ""
    size: int = 0
    target: Parts = ()


@dataclass
class Listing:
    entries: list[FileEntry] = field(default_factory=list)
    # What cannot go into an archive, each with the reason.
    skipped: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


def listing_of(
    folder: str,
    globs: Globs = _EVERYTHING,
    *,
    keep_links: bool,
    passed_over: Callable[[Parts, os.stat_result], bool] | None = None,
    left_out: Callable[[Parts], bool] | None = None,
) -> Listing:
    """List what matches, in a fixed order. Without `keep_links`, a link to a file here counts as the file.

    A folder that is `passed_over` is still looked into, and one that is `left_out` is not.
    """
    root, found = os.path.realpath(folder), Listing()
    pending: list[tuple[Parts, Globs]] = [((), globs)]
    while pending:
        above, outer = pending.pop()
        for name in sorted(os.listdir(os.path.join(root, *above))):
            parts = (*above, name)
            if not (inner := outer.enter(name)).remaining or (left_out and left_out(parts)):
                continue
            entry = _entry(root, parts, keep_links=keep_links)
            if isinstance(entry, FileEntry) and entry.kind is FileKind.FOLDER:
                pending.append((parts, inner))
            if passed_over and passed_over(parts, os.lstat(os.path.join(root, *parts))):
                continue
            if inner.matched and isinstance(entry, FileEntry):
                found.entries.append(entry)
            elif inner.matched:
                found.skipped.append(f"{'/'.join(parts)[:200]!r} {entry}")
            if len(found.entries) + len(found.skipped) > ARCHIVE_ENTRIES:
                raise over_limit(f"there are more than the limit of {ARCHIVE_ENTRIES:,} files and folders")
    return found


def _entry(root: str, parts: Parts, *, keep_links: bool) -> FileEntry | str:
    """Return the entry for a path, or the reason why it cannot have one."""
    if len(parts) > MAX_DEPTH:
        return f"is more than {MAX_DEPTH} folders deep"
    path = os.path.join(root, *parts)
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return FileEntry(parts, FileKind.FOLDER)
    if stat.S_ISLNK(status.st_mode):
        path = os.path.realpath(path)
        if os.path.commonpath((root, path)) != root:
            return "is a link that leads outside the folder"
        if keep_links:
            inside = tuple(filter(None, path.removeprefix(root).split("/")))
            return FileEntry(parts, FileKind.LINK, target=inside)
        if not os.path.isfile(path):
            return "is a link to something other than a file"
        status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        return "is a pipe, a socket or a device"
    return FileEntry(parts, FileKind.FILE, path, status.st_size)

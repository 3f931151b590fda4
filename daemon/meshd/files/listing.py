"""Lists what is in a folder, as the entries of an archive."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from meshd.files.globs import Globs
from meshd.files.tree import Parts
from meshd_protocol.errors import over_limit
from meshd_protocol.files import ARCHIVE_ENTRIES, MAX_DEPTH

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
) -> Listing:
    """List what matches, in a fixed order. Without `keep_links`, a link to a file here counts as the file."""
    root, found = os.path.realpath(folder), Listing()
    pending: list[tuple[Parts, Globs]] = [((), globs)]
    while pending:
        above, outer = pending.pop()
        for name in sorted(os.listdir(os.path.join(root, *above))):
            if not (inner := outer.enter(name)).remaining:
                continue
            parts = (*above, name)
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
            return FileEntry(
                parts, FileKind.LINK, target=tuple(filter(None, path.removeprefix(root).split("/")))
            )
        if not os.path.isfile(path):
            return "is a link to something other than a file"
        status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        return "is a pipe, a socket or a device"
    return FileEntry(parts, FileKind.FILE, path, status.st_size)

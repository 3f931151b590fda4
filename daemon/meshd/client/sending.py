"""Turns the paths that a caller names in `send` into contents to upload."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from heapq import nlargest
from typing import TYPE_CHECKING, Any, BinaryIO

from meshd.client.upload import Content
from meshd.files import archive
from meshd.files.listing import FileEntry, FileKind
from meshd.files.tree import Parts
from meshd.runner import template
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.files import ARCHIVE_ENTRIES, PIECE_BYTES, parts_of
from meshd_protocol.limits import KIB
from meshd_protocol.units import format_size

if TYPE_CHECKING:
    from meshd.client.ignoring import FolderFilter

# More paths than this travel as one folder does, which keeps the document small.
_MAX_SEPARATE_PATHS = 64
# A large file is an object of its own, so that an edit to its neighbour does not send it again.
_LARGE_BYTES = 256 * KIB
_MAX_LARGE_FILES = 128
# The other files go in about this many archives at most, none smaller than need be.
_ARCHIVES, _MIN_ARCHIVE_BYTES = 64, 64 * KIB
_HEADER_BYTES = 2 * KIB
_MAX_NAMED = 5


class SentPaths:
    """Paths as they were named in one folder. A missing one is refused at once; contents are read later."""

    def __init__(self, folder: str, paths: Iterable[str], exclude: Sequence[str] = ()) -> None:
        self.folder = folder
        self.exclude = list(exclude)
        self.named: list[str] = []
        # Those with placeholders, which name something for each item.
        self.templates: list[str] = []
        # The real path of each of the others, by where it arrives.
        self.sources: dict[Parts, str] = {}
        # What the folders among them held, once they have been listed.
        self.summary: str | None = None
        for path in paths:
            self.add(path)

    def add(self, path: str) -> None:
        self.named.append(path)
        if template.names_in([path]) and not os.path.lexists(os.path.join(self.folder, path)):
            self.templates.append(path)
            return
        destination, source = self._locate(path)
        if (other := self.sources.setdefault(destination, source)) != source:
            raise invalid(f"send: {other!r} and {source!r} would both arrive as {'/'.join(destination)!r}")

    def contents(self) -> list[Content]:
        """Large files alone and the rest in archives, so that an edit changes little of what is stored."""
        groups = {
            destination: self._entries(destination, source) for destination, source in self.sources.items()
        }
        every = _deduplicated(entry for entries in groups.values() for entry in entries)
        if any(entries[0].kind is FileKind.FOLDER for entries in groups.values()):
            self.summary = _summary(every, self._filter.left_out)
        if len(groups) > _MAX_SEPARATE_PATHS:
            groups = {(): every}
        large = nlargest(_MAX_LARGE_FILES, (e for e in every if e.size >= _LARGE_BYTES), key=lambda e: e.size)
        separate = {entry.parts: entry for entry in large}
        separate |= {path: each[0] for path, each in groups.items() if path and each[0].kind is FileKind.FILE}
        # A power of two, so that it seldom changes.
        total = _weight(each for each in every if each.parts not in separate)
        limit, taken, contents = (
            max(_MIN_ARCHIVE_BYTES, 1 << (total // _ARCHIVES).bit_length()),
            set(separate),
            [],
        )
        for destination, entries in groups.items():
            if destination not in separate:
                rest = [each for each in entries if each.parts != destination and each.parts not in taken]
                taken.update(each.parts for each in rest)
                contents += [_archive(destination, part) for part in _split(rest, limit)]
        return [*contents, *map(file_content, separate.values())]

    def content_of(self, path: str) -> Content:
        """One item's own file or folder."""
        destination, source = self._locate(path)
        first, *inner = self._entries(destination, source)
        return file_content(first) if first.kind is FileKind.FILE else _archive(destination, inner)

    @cached_property
    def _filter(self) -> "FolderFilter":
        from meshd.client.ignoring import FolderFilter

        return FolderFilter(self.folder, self.exclude)

    def _locate(self, path: str) -> tuple[Parts, str]:
        """Where a path arrives, and its real path. One that would lead out keeps only its last name."""
        whole = os.path.join(self.folder, path) if path else path
        try:
            mode = os.stat(whole).st_mode
            outside = os.path.isabs(path) or ".." in path.split("/")
            destination = parts_of(os.path.basename(os.path.normpath(whole)) if outside else path)
        except OSError as error:
            raise invalid(f"send: {path[:200]!r}: {error.strerror}") from None
        except ValueError as error:
            raise invalid(f"send: {error}") from None
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise invalid(f"send: {path[:200]!r} is not a file or a folder")
        return destination, os.path.realpath(whole)

    def _entries(self, destination: Parts, source: str) -> list[FileEntry]:
        if not os.path.isdir(source):
            return [FileEntry(destination, FileKind.FILE, source, os.path.getsize(source))]
        try:
            found = self._filter.listing(source, destination)
        except MeshdError as error:
            if error.code != ErrorCode.LIMIT:
                raise
            raise over_limit(f"send: in {source!r}, {error}") from None
        if found.skipped:
            fix = "exclude it, or send only the paths that the job needs"
            raise invalid(f"send: in {source!r}, {found.skipped[0]}; {fix}")
        moved = (
            replace(e, parts=destination + e.parts, target=destination + e.target) for e in found.entries
        )
        return [FileEntry(destination, FileKind.FOLDER), *moved]


def _summary(entries: list[FileEntry], left_out: list[str]) -> str:
    count = sum(each.kind is FileKind.FILE for each in entries)
    size = format_size(sum(each.size for each in entries))
    sent = f"sending {count:,} file{'' if count == 1 else 's'} ({size})"
    names = sorted(
        set(left_out) - {"/".join(each.parts) for each in entries}, key=lambda name: (name.count("/"), name)
    )
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return f"{sent}; left out {', '.join(names[:_MAX_NAMED])}{more}" if names else sent


def _weight(entries: Iterable[FileEntry]) -> int:
    return sum(each.size + _HEADER_BYTES for each in entries)


def _split(entries: list[FileEntry], limit: int, bit: int = 0) -> Iterator[list[FileEntry]]:
    """Halves a list by the hashes of its paths until each part is small. So an edit moves no file."""
    if len(entries) <= 1 or _weight(entries) <= limit:
        yield entries
        return
    halves: tuple[list[FileEntry], list[FileEntry]] = [], []
    for each in entries:
        digest = hashlib.sha256(os.fsencode("/".join(each.parts))).digest()
        halves[int.from_bytes(digest) >> bit & 1].append(each)
    for half in filter(None, halves):
        yield from _split(half, limit, bit + 1)


def _deduplicated(entries: Iterable[FileEntry]) -> list[FileEntry]:
    """Sorts the entries and drops repeats: a file can be named both by itself and by its folder."""
    merged: dict[Parts, FileEntry] = {}
    for entry in entries:
        other = merged.setdefault(entry.parts, entry)
        if other.source != entry.source and FileKind.LINK not in (other.kind, entry.kind):
            raise invalid(f"send: two different files would both arrive as {'/'.join(entry.parts)!r}")
    if len(merged) > ARCHIVE_ENTRIES:
        raise over_limit(f"send: there are more than the limit of {ARCHIVE_ENTRIES:,} files and folders")
    return [merged[parts] for parts in sorted(merged)]


def _open(path: str) -> BinaryIO:
    return open(path, "rb")


def _archive(destination: Parts, entries: list[FileEntry]) -> Content:
    depth = len(destination)
    inner = [replace(each, parts=each.parts[depth:], target=each.target[depth:]) for each in entries]
    entry = {"path": "/".join(destination) or ".", "archive": True}
    return Content(entry, partial(archive.pack, inner, _open, times=True))


def file_content(entry: FileEntry) -> Content:
    def pieces() -> Iterator[bytes]:
        with _open(entry.source) as file:
            yield from iter(partial(file.read, PIECE_BYTES), b"")

    status = os.stat(entry.source)
    fields: dict[str, Any] = {
        "path": "/".join(entry.parts),
        "executable": bool(status.st_mode & stat.S_IXUSR),
    }
    return Content(fields | {"mtime": status.st_mtime_ns if 0 < status.st_mtime_ns < 2**62 else None}, pieces)

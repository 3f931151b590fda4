"""Uploads the files of a job's `send` and `stdin`, and gives the document fields that name them."""

import asyncio
import hashlib
import os
import re
import stat
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from typing import Any, BinaryIO, NamedTuple, TypeVar

from meshd.client.connection import Connection
from meshd.files import archive
from meshd.files.listing import FileEntry, FileKind, listing_of
from meshd.files.tree import Parts, explained
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.files import ARCHIVE_ENTRIES, PIECE_BYTES, FileProgress, parts_of
from meshd_protocol.limits import KIB, MIB
from meshd_protocol.models import validate
from meshd_protocol.units import format_size

T = TypeVar("T")
# More paths than this travel as one archive, which keeps the document small.
_MAX_SEPARATE_PATHS = 64
# A large file is an object of its own, so that an edit to its neighbour does not send it again.
_LARGE_BYTES = MIB
_MAX_LARGE_FILES = 128
_NOTIFY_BYTES = 100 * MIB
# How often a file is read from its start again, as it is when a new leader first checks the stored pieces.
_MAX_RESTARTS = 20
_PIECE_SECONDS, _MIN_PIECE_BYTES = 1.0, 8 * KIB


@dataclass(frozen=True)
class _Content:
    """One entry of `send`, without its hash. Its pieces can be read any number of times."""

    entry: dict[str, Any]
    pieces: Callable[[], Iterator[bytes]]


class Blob(NamedTuple):
    """Bytes to upload for a job's calls. One that is `kept` stays for as long as the job does."""

    sha256: str
    data: bytes
    kept: bool = False


async def upload_blob(connection: Connection, blob: Blob) -> None:
    await _upload(connection, _in_memory("an object", blob.data), blob.sha256, len(blob.data))


def _in_memory(name: str, data: bytes) -> _Content:
    starts = range(0, len(data), PIECE_BYTES)
    return _Content({"path": name}, lambda: (data[at : at + PIECE_BYTES] for at in starts))


class FileBundle:
    """The files that go with one job. A missing path is refused at once; `deliver` reads the contents."""

    def __init__(self, send: object, stdin: object = None, *, scratch: bool = False) -> None:
        self._stdin = _standard_input(stdin)
        if isinstance(send, str | bytes | os.PathLike | Mapping) or not isinstance(send, Iterable):
            raise invalid("send: should be a list of paths, even of one")
        # With nothing else to send, an empty archive gives the items a scratch folder.
        self._scratch = scratch
        # Entries that name content which has been uploaded already.
        self.references: list[Any] = []
        # What its pickles name, and the archive of the caller's modules.
        self.blobs: list[Blob] = []
        # The real path of each file or folder, by where it arrives.
        self._sources: dict[Parts, str] = {}
        for each in send:
            if isinstance(each, str | bytes | os.PathLike):
                self.add(os.fsdecode(each))
            else:
                self.references.append(each)

    @property
    def paths(self) -> list[str]:
        return list(self._sources.values())

    @property
    def sends(self) -> bool:
        return bool(self._sources or self.references or self._scratch)

    @property
    def placeholders(self) -> dict[str, Any]:
        """Fields for checking a document before anything has been hashed."""
        if self._stdin is None:
            return {}
        return {"stdin": self._stdin if isinstance(self._stdin, str) else "0" * 64}

    async def deliver(self, connection: Connection, request: Callable[[dict[str, Any]], Awaitable[T]]) -> T:
        """Uploads what the store lacks, then makes the request with the fields that name it."""
        try:
            return await request(await self._uploaded(connection))
        except MeshdError as error:
            has_content = self._sources or self.blobs or self._scratch or isinstance(self._stdin, _Content)
            if error.code != ErrorCode.UNKNOWN_UPLOAD or not has_content:
                raise
        # The store had it, and then the leader changed and the last job to use it was forgotten.
        return await request(await self._uploaded(connection))

    def add(self, path: str) -> None:
        try:
            mode = os.stat(path).st_mode
            destination = _destination(path)
        except OSError as error:
            raise invalid(f"send: {path[:200]!r}: {error.strerror}") from None
        except ValueError as error:
            raise invalid(f"send: {error}") from None
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise invalid(f"send: {path[:200]!r} is not a file or a folder")
        source = os.path.realpath(path)
        if (other := self._sources.setdefault(destination, source)) != source:
            raise invalid(f"send: {other!r} and {source!r} would both arrive as {'/'.join(destination)!r}")

    async def _uploaded(self, connection: Connection) -> dict[str, Any]:
        entries, stored = self.references.copy(), set()

        async def upload(content: _Content) -> str:
            sha256, size = await _hash(content)
            if sha256 not in stored:
                await _upload(connection, content, sha256, size)
                stored.add(sha256)
            return sha256

        for blob in {each.sha256: each for each in self.blobs}.values():
            await upload_blob(connection, blob)
        try:
            empty = [_archive((), [])] if self._scratch else []
            for content in await asyncio.to_thread(self._contents) if self._sources else empty:
                entries.append(content.entry | {"sha256": await upload(content)})
            stdin = await upload(self._stdin) if isinstance(self._stdin, _Content) else self._stdin
        except OSError as error:
            raise invalid(f"send: {explained(error)}") from None
        return {name: value for name, value in (("send", entries), ("stdin", stdin)) if value}

    def _contents(self) -> list[_Content]:
        """Groups the files into objects: an archive for each folder, with large files on their own."""
        groups = {destination: _entries(destination, source) for destination, source in self._sources.items()}
        every = _deduplicated(entry for entries in groups.values() for entry in entries)
        if len(groups) > _MAX_SEPARATE_PATHS:
            groups = {(): every}
        large = nlargest(_MAX_LARGE_FILES, (e for e in every if e.size >= _LARGE_BYTES), key=lambda e: e.size)
        separate = {entry.parts: entry for entry in large}
        contents = []
        for destination, entries in groups.items():
            if destination and entries[0].kind is FileKind.FILE:
                separate[destination] = entries[0]
            else:
                rest = [each for each in entries if each.parts != destination and each.parts not in separate]
                contents.append(_archive(destination, rest))
        return [*contents, *map(_file, separate.values())]


def _standard_input(given: object) -> _Content | str | None:
    """Checks the `stdin` field. Text is the hash of content that has been uploaded already."""
    if isinstance(given, bytes):
        return _in_memory("stdin", given)
    if isinstance(given, os.PathLike) and os.path.isfile(given):
        return _file(FileEntry(("stdin",), FileKind.FILE, os.fsdecode(given)))
    if given is None or (isinstance(given, str) and re.fullmatch("[0-9a-fA-F]{64}", given)):
        return given
    raise invalid("stdin: should be bytes, the Path of a file, or the SHA-256 of uploaded content")


def _destination(path: str) -> Parts:
    """Where a path arrives in the scratch folder. One that would lead out of it keeps only its last name."""
    if os.path.isabs(path) or ".." in path.split("/"):
        return parts_of(os.path.basename(os.path.abspath(path)))
    return parts_of(path)


def _entries(destination: Parts, source: str) -> list[FileEntry]:
    if not os.path.isdir(source):
        return [FileEntry(destination, FileKind.FILE, source, os.path.getsize(source))]
    try:
        found = listing_of(source, keep_links=True)
    except MeshdError as error:
        raise over_limit(f"send: in {source!r}, {error}") from None
    if found.skipped:
        raise invalid(f"send: in {source!r}, {found.skipped[0]}; send only the paths that the job needs")
    moved = (replace(e, parts=destination + e.parts, target=destination + e.target) for e in found.entries)
    return [FileEntry(destination, FileKind.FOLDER), *moved]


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


def _archive(destination: Parts, entries: list[FileEntry]) -> _Content:
    depth = len(destination)
    inner = [replace(each, parts=each.parts[depth:], target=each.target[depth:]) for each in entries]
    entry = {"path": "/".join(destination) or ".", "archive": True}
    return _Content(entry, partial(archive.pack, inner, _open))


def _file(entry: FileEntry) -> _Content:
    def pieces() -> Iterator[bytes]:
        with _open(entry.source) as file:
            yield from iter(partial(file.read, PIECE_BYTES), b"")

    executable = bool(os.stat(entry.source).st_mode & stat.S_IXUSR)
    return _Content({"path": "/".join(entry.parts), "executable": executable}, pieces)


async def _hash(content: _Content) -> tuple[str, int]:
    digest, size, pieces = hashlib.sha256(), 0, content.pieces()
    while piece := await asyncio.to_thread(next, pieces, b""):
        digest.update(piece)
        size += len(piece)
    return digest.hexdigest(), size


def _next_piece_bytes(size: int, seconds: float) -> int:
    """The next piece's size. One that takes the link much longer would be taken for a dead connection."""
    if seconds > _PIECE_SECONDS:
        return max(size // 2, _MIN_PIECE_BYTES)
    return min(4 * size, PIECE_BYTES) if seconds < _PIECE_SECONDS / 8 else size


async def _upload(connection: Connection, content: _Content, sha256: str, size: int) -> None:
    """Uploads one object. The leader says which byte it wants next, which skips what others have sent."""
    name = repr(content.entry["path"][:200])

    async def offer(**piece: object) -> FileProgress:
        try:
            request = {"sha256": sha256, "size": size, **piece}
            answer = await connection.call("upload", request, following=bool(piece))
        except MeshdError as error:
            cause = "it changed while it was being sent; " if error.code == ErrorCode.INVALID else ""
            raise MeshdError(error.code, f"send: {name}: {cause}{error}") from None
        return validate(FileProgress, answer)

    progress = await (offer() if size else offer(data=b""))
    if size - progress.offset >= _NOTIFY_BYTES:
        connection.notify(f"uploading {name} ({format_size(size)})")
    for _ in range(_MAX_RESTARTS):
        start, pieces = 0, content.pieces()
        while not progress.stored and progress.offset >= start:
            piece = await asyncio.to_thread(next, pieces, b"")
            if not piece:
                raise invalid(f"send: {name}: it changed while it was being sent")
            while not progress.stored and start <= progress.offset < start + len(piece):
                at, began = progress.offset - start, time.monotonic()
                progress = await offer(offset=progress.offset, data=piece[at : at + connection.piece_bytes])
                connection.piece_bytes = _next_piece_bytes(connection.piece_bytes, time.monotonic() - began)
            start += len(piece)
        if progress.stored:
            return
    raise MeshdError(ErrorCode.UNAVAILABLE, f"send: {name}: the upload was cut short {_MAX_RESTARTS} times")

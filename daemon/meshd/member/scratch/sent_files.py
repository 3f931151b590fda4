"""The files that jobs send: the member's cache of their content, and the copies that items work on."""

import asyncio
import contextlib
import hashlib
import io
import os
import stat
import tempfile
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from meshd.files.archive import ArchiveFile, unpack
from meshd.files.tree import Parts, Tree
from meshd.member.scratch.transfers import JobTransfers
from meshd.store import objects
from meshd_protocol.errors import invalid
from meshd_protocol.files import SentFile, parts_of
from meshd_protocol.limits import KIB
from meshd_protocol.people import content_token

# What the smallest file is taken to cost, which also bounds their number.
_MIN_FILE_BYTES = 64 * KIB
_SUFFIX = ".sha256"
# The people who may have uploaded a job's files. The leader has checked that one of them did.
Uploaders = tuple[str | None, ...]
_Signature = tuple[int, ...]
_FOLDER: _Signature = ()
# File times move in ticks, so a write right after the copy could leave them as they were.
_BACKDATED_NANOSECONDS = 2 * 10**9


class ContentCache:
    """An LRU disk cache of sent content, by SHA-256. Items never see these files: each gets a copy."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        # The least recently used first.
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        # The change time of each file when its hash was last checked.
        self._checked: dict[str, int] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for path in sorted(folder.glob("*"), key=lambda path: path.lstat().st_atime):
            if path.suffix == _SUFFIX:
                self._touch(path.stem, path.lstat().st_size)
            elif path.is_file():
                path.unlink()

    async def open(self, sha256: str, uploaders: Uploaders, transfers: JobTransfers) -> ArchiveFile:
        """Opens content, fetched if need be. It stays readable if it is evicted, or is too large to keep."""
        async with self._locks.setdefault(sha256, asyncio.Lock()):
            file = await self._open_cached(sha256) or await self._fetch(sha256, uploaders, transfers)
            status = os.fstat(file.fileno())
            self._checked[sha256] = status.st_ctime_ns
            self._touch(sha256, status.st_size)
            return file

    async def warm(self, sha256: str, uploaders: Uploaders, transfers: JobTransfers) -> int:
        """Fetches it, unless it is too large to keep. Returns the room that a copy of it will take."""
        if (
            sha256 not in self._sizes
            and (size := (await find_content(sha256, uploaders, transfers))[1]) > self._limit
        ):
            return 2 * size
        with await self.open(sha256, uploaders, transfers) as file:
            return os.fstat(file.fileno()).st_size

    async def spool(
        self, pieces: AsyncGenerator[bytes, None], sha256: str, name: Path | None = None
    ) -> ArchiveFile:
        """Writes pieces to disk and checks them. Without a `name`, the file lasts only while it is open."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=self._folder)
        try:
            digest = hashlib.sha256()
            with open(descriptor, "wb") as file:  # noqa: ASYNC230
                async for piece in pieces:
                    digest.update(piece)
                    await asyncio.to_thread(file.write, piece)
            if digest.hexdigest() != sha256:
                raise invalid("the store's copy is damaged: it does not match its SHA-256")
            if name:
                os.chmod(temporary, 0o400)
                os.replace(temporary, name)
            return ArchiveFile(io.FileIO(name or temporary))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
            await pieces.aclose()

    async def _open_cached(self, sha256: str) -> ArchiveFile | None:
        try:
            file = ArchiveFile(io.FileIO(self._path(sha256)))
        except FileNotFoundError:
            return None
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(file)
            if self._checked.get(sha256) != os.fstat(file.fileno()).st_ctime_ns:
                if (await asyncio.to_thread(hashlib.file_digest, file, "sha256")).hexdigest() != sha256:
                    return None
                file.seek(0)
            on_failure.pop_all()
        return file

    async def _fetch(self, sha256: str, uploaders: Uploaders, transfers: JobTransfers) -> ArchiveFile:
        token, size = await find_content(sha256, uploaders, transfers)

        def subject(_: int, offset: int) -> str | None:
            return objects.piece_subject(transfers.store, token, offset) if offset < size else None

        pieces = transfers.get(subject, size)
        if size > self._limit:
            return await self.spool(pieces, sha256)
        self._trim(self._limit - size)
        return await self.spool(pieces, sha256, self._path(sha256))

    def _touch(self, sha256: str, size: int) -> None:
        self._total -= self._sizes.pop(sha256, 0)
        if size <= self._limit:
            self._sizes[sha256] = max(size, _MIN_FILE_BYTES)
            self._total += self._sizes[sha256]
            self._trim(self._limit)
        else:
            self._drop(sha256)

    def _trim(self, max_bytes: int) -> None:
        while self._total > max_bytes:
            sha256, size = self._sizes.popitem(last=False)
            self._total -= size
            self._drop(sha256)

    def _drop(self, sha256: str) -> None:
        self._checked.pop(sha256, None)
        self._path(sha256).unlink(missing_ok=True)

    def _path(self, sha256: str) -> Path:
        return self._folder / (sha256 + _SUFFIX)


async def find_content(sha256: str, uploaders: Uploaders, transfers: JobTransfers) -> tuple[str, int]:
    """The token that the content is stored under, and its size."""
    for token in (content_token(person, sha256) for person in uploaders):
        if (size := await transfers.repeated(partial(objects.size_of, transfers.store, token))) is not None:
            return token, size
    raise invalid("the store no longer holds it")


class SentFolder:
    """Restores a folder to the files that a job sent, at the cost of one `stat` for each unchanged file."""

    def __init__(self, send: list[SentFile]) -> None:
        self._send = send
        # For each place, the entry of `send` that it came from and how it was left.
        self._copied: dict[Parts, tuple[int, _Signature]] = {}
        self._missing = set(range(len(send)))

    @property
    def missing(self) -> list[int]:
        """The entries to copy in, in this order: a later entry counts, and what is there is left alone."""
        return sorted(self._missing, reverse=True)

    def copy_in(self, tree: Tree, number: int, content: ArchiveFile) -> None:
        entry = self._send[number]
        parts = parts_of(entry.path)
        if entry.archive:
            for each in unpack(content, tree, links=True, under=parts, wanted=self._vacant):
                self._record(tree, each, number)
        elif self._vacant(parts):
            tree.write(parts, content, executable=entry.executable)
            self._record(tree, parts, number)
        self._missing.remove(number)

    def reset(self, tree: Tree) -> None:
        """Removes what an item has added or changed."""
        kept: dict[Parts, tuple[int, _Signature]] = {}
        self._remove_changed(tree, (), kept)
        self._missing.update(number for parts, (number, _) in self._copied.items() if parts not in kept)
        self._copied = kept

    def is_no_output(self, parts: Parts, status: os.stat_result) -> bool:
        """Whether it is as it was sent, or is only Python's cache of something that was."""
        unchanged = parts in self._copied and self._copied[parts][1] == _signature(status)
        return unchanged or "__pycache__" in parts

    def _remove_changed(self, folder: Tree, above: Parts, kept: dict[Parts, tuple[int, _Signature]]) -> None:
        for name in folder.names():
            parts = (*above, name)
            copied = self._copied.get(parts)
            if copied is None or copied[1] != _signature(folder.status(name)):
                folder.remove(name)
                continue
            kept[parts] = copied
            if copied[1] == _FOLDER:
                folder.unlock(name)
                with folder.below((name,)) as inner:
                    self._remove_changed(inner, parts, kept)

    def _vacant(self, parts: Parts) -> bool:
        return parts not in self._copied

    def _record(self, tree: Tree, parts: Parts, number: int) -> None:
        if not parts:
            return
        for depth in range(1, len(parts)):
            self._copied.setdefault(parts[:depth], (number, _FOLDER))
        with tree.below(parts[:-1]) as folder:
            then = time.time_ns() - _BACKDATED_NANOSECONDS
            os.utime(parts[-1], ns=(then, then), dir_fd=folder.descriptor, follow_symlinks=False)
            self._copied.setdefault(parts, (number, _signature(folder.status(parts[-1]))))


def _signature(status: os.stat_result) -> _Signature:
    if stat.S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

"""The member's LRU disk cache of sent files, by SHA-256. Each item gets a copy, and never sees these."""

import asyncio
import contextlib
import hashlib
import io
import os
import tempfile
from collections import OrderedDict
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from meshd.files.archive import ArchiveFile
from meshd.member.scratch.transfers import JobTransfers
from meshd.store import content
from meshd_protocol.errors import invalid
from meshd_protocol.limits import KIB

# What the smallest file is taken to cost, which also bounds their number.
_MIN_FILE_BYTES = 64 * KIB
_SUFFIX = ".sha256"


class ContentCache:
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

    async def open(self, sha256: str, transfers: JobTransfers) -> ArchiveFile:
        """Opens content, fetched if need be. It stays readable if it is evicted, or is too large to keep."""
        async with self._locks.setdefault(sha256, asyncio.Lock()):
            file = await self._open_cached(sha256) or await self._fetch(sha256, transfers)
            status = os.fstat(file.fileno())
            self._checked[sha256] = status.st_ctime_ns
            self._touch(sha256, status.st_size)
            return file

    async def warm(self, sha256: str, transfers: JobTransfers) -> int:
        """Fetches it, unless it is too large to keep. Returns the room that a copy of it will take."""
        if sha256 not in self._sizes and (size := await _size_of(sha256, transfers)) > self._limit:
            return 2 * size
        with await self.open(sha256, transfers) as file:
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

    async def _fetch(self, sha256: str, transfers: JobTransfers) -> ArchiveFile:
        size = await _size_of(sha256, transfers)

        def subject(_: int, offset: int) -> str | None:
            return content.piece_subject(transfers.store, sha256, offset) if offset < size else None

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


async def _size_of(sha256: str, transfers: JobTransfers) -> int:
    size = await transfers.repeated(partial(content.size_of, transfers.store, sha256))
    if size is None:
        raise invalid("the store no longer holds it")
    return size

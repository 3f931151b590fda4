"""A member's copies of sent content. Items never see these files: each gets a copy of its own."""

import asyncio
import contextlib
import hashlib
import io
import os
import tempfile
from collections import OrderedDict
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from meshd.files import content
from meshd.files.archive import ArchiveFile
from meshd.files.transfers import Transfers
from meshd_protocol.errors import invalid
from meshd_protocol.limits import KIB

# What the smallest file is taken to cost, which also bounds their number.
_LEAST_BYTES = 64 * KIB
_SUFFIX = ".sha256"


class Cache:
    def __init__(self, folder: Path, limit: int, transfers: Transfers) -> None:
        self._folder = folder
        self._limit = limit
        self._transfers = transfers
        # The least recently used first.
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        # The change time of each file when its hash was last checked.
        self._checked: dict[str, int] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for path in sorted(folder.glob("*"), key=lambda path: path.lstat().st_atime):
            if path.suffix == _SUFFIX:
                self._use(path.stem, path.lstat().st_size)
            elif path.is_file():
                path.unlink()

    async def open(self, sha256: str) -> ArchiveFile:
        """It stays readable if it is evicted meanwhile. One larger than the whole cache is not kept."""
        async with self._locks.setdefault(sha256, asyncio.Lock()):
            file = await self._kept(sha256) or await self._fetch(sha256)
            status = os.fstat(file.fileno())
            self._checked[sha256] = status.st_ctime_ns
            self._use(sha256, status.st_size)
            return file

    async def spool(self, pieces: AsyncIterator[bytes], sha256: str, name: Path | None = None) -> ArchiveFile:
        """Writes pieces to disk and checks them. Without a `name`, the file lasts only while it is open."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=self._folder)
        try:
            digest = hashlib.sha256()
            with open(descriptor, "wb") as file:  # noqa: ASYNC230
                async for piece in pieces:
                    digest.update(piece)
                    await asyncio.to_thread(file.write, piece)
            if digest.hexdigest() != sha256:
                raise invalid("the store's copy is damaged: it does not match its SHA-256")
            if name:
                os.chmod(draft, 0o400)
                os.replace(draft, name)
            return ArchiveFile(io.FileIO(name or draft))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    async def _kept(self, sha256: str) -> ArchiveFile | None:
        try:
            file = ArchiveFile(io.FileIO(self._path(sha256)))
        except FileNotFoundError:
            return None
        with contextlib.ExitStack() as unless_sound:
            unless_sound.enter_context(file)
            if self._checked.get(sha256) != os.fstat(file.fileno()).st_ctime_ns:
                if (await asyncio.to_thread(hashlib.file_digest, file, "sha256")).hexdigest() != sha256:
                    return None
                file.seek(0)
            unless_sound.pop_all()
        return file

    async def _fetch(self, sha256: str) -> ArchiveFile:
        store, repeated = self._transfers.store, self._transfers.repeated
        size = await repeated(partial(content.size_of, store, sha256))
        if size is None:
            raise invalid("the store no longer holds it")

        async def pieces() -> AsyncIterator[bytes]:
            offset = 0
            while offset < size and (piece := await repeated(partial(content.piece, store, sha256, offset))):
                offset += len(piece)
                yield piece

        if size > self._limit:
            return await self.spool(pieces(), sha256)
        self._trim(self._limit - size)
        return await self.spool(pieces(), sha256, self._path(sha256))

    def _use(self, sha256: str, size: int) -> None:
        self._total -= self._sizes.pop(sha256, 0)
        if size <= self._limit:
            self._sizes[sha256] = max(size, _LEAST_BYTES)
            self._total += self._sizes[sha256]
            self._trim(self._limit)
        else:
            self._drop(sha256)

    def _trim(self, room: int) -> None:
        while self._total > room:
            sha256, size = self._sizes.popitem(last=False)
            self._total -= size
            self._drop(sha256)

    def _drop(self, sha256: str) -> None:
        self._checked.pop(sha256, None)
        self._path(sha256).unlink(missing_ok=True)

    def _path(self, sha256: str) -> Path:
        return self._folder / (sha256 + _SUFFIX)

"""The files that items start among: where in the store they are, and the member's cache of them."""

import asyncio
import contextlib
import hashlib
import io
import os
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from meshd.files.archive import ArchiveFile
from meshd.files.tree import Parts
from meshd.member.scratch.transfers import JobTransfers
from meshd.store import objects
from meshd_protocol.errors import invalid
from meshd_protocol.files import Collected, SentFile, parts_of
from meshd_protocol.limits import GIB, KIB
from meshd_protocol.people import content_token

# What the smallest file is taken to cost, which also bounds their number.
_MIN_FILE_BYTES = 64 * KIB
_SPARE_DISK_BYTES = 2 * GIB
_SUFFIX = ".sha256"
# The people who may have uploaded a job's files. The leader has checked that one of them did.
Uploaders = tuple[str | None, ...]


@dataclass(frozen=True)
class StoredContent:
    """Bytes in the store. `locate` gives their size and their pieces. Without a hash, they are not cached."""

    sha256: str | None
    locate: Callable[[], Awaitable[tuple[int, AsyncGenerator[bytes, None]]]]


@dataclass(frozen=True)
class Source:
    """StoredContent, and its place in a scratch folder. `what` names it in errors."""

    what: str
    content: StoredContent
    parts: Parts
    archive: bool = True
    executable: bool = False
    mtime: int | None = None


def uploaded(sha256: str, uploaders: Uploaders, transfers: JobTransfers) -> StoredContent:
    async def locate() -> tuple[int, AsyncGenerator[bytes, None]]:
        token, size = await find_content(sha256, uploaders, transfers)

        def subject(_: int, offset: int) -> str | None:
            return objects.piece_subject(transfers.store, token, offset) if offset < size else None

        return size, transfers.get(subject, size)

    return StoredContent(sha256, locate)


def collected(token: str, files: Collected, transfers: JobTransfers) -> StoredContent:
    async def locate() -> tuple[int, AsyncGenerator[bytes, None]]:
        return files.size, transfers.get_object(token, files.object, files.chunks, files.size)

    return StoredContent(files.sha256, locate)


def sent(entry: SentFile, uploaders: Uploaders, transfers: JobTransfers) -> Source:
    what = f"the sent {'archive' if entry.archive else 'file'} {entry.path[:200]!r}"
    content = uploaded(entry.sha256, uploaders, transfers)
    return Source(what, content, parts_of(entry.path), entry.archive, entry.executable, entry.mtime)


class ContentCache:
    """An LRU disk cache of sent and collected content, by SHA-256. Each item gets a copy."""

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

    async def open(self, content: StoredContent) -> ArchiveFile:
        """Opens content, fetched if need be. It stays readable if it is evicted, or is too large to keep."""
        if (sha256 := content.sha256) is None:
            return await self.spool((await content.locate())[1], None)
        async with self._locks.setdefault(sha256, asyncio.Lock()):
            file = await self._open_cached(sha256) or await self._fetch(sha256, content)
            self._note(sha256, os.fstat(file.fileno()))
            return file

    async def warm(self, content: StoredContent) -> int:
        """Fetches it, unless it cannot be kept. Returns the room that a copy of it will take."""
        if content.sha256 not in self._sizes:
            size, _ = await content.locate()
            if size > self._limit or content.sha256 is None:
                return 2 * size
        with await self.open(content) as file:
            return os.fstat(file.fileno()).st_size

    async def keeping(self, pieces: AsyncIterator[bytes], size: int) -> AsyncGenerator[bytes, None]:
        """Passes on an item's files, and keeps a copy for a later stage if there is room to spare."""
        file, digest = None, hashlib.sha256()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._folder.mkdir(mode=0o700, exist_ok=True)
                if 4 * size < min(self._limit, shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES):
                    file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0, dir=self._folder))
            async for piece in pieces:
                if file:
                    digest.update(piece)
                    file = file if await asyncio.to_thread(_wrote, file.fileno(), piece) else None
                yield piece
            if file:
                with contextlib.suppress(OSError):
                    os.link(file.name, path := self._path(digest.hexdigest()))
                    file.close()
                    self._note(digest.hexdigest(), path.stat())

    async def spool(
        self, pieces: AsyncGenerator[bytes, None], sha256: str | None, name: Path | None = None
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
            if sha256 not in (None, digest.hexdigest()):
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

    async def _fetch(self, sha256: str, content: StoredContent) -> ArchiveFile:
        size, pieces = await content.locate()
        if size > self._limit:
            return await self.spool(pieces, sha256)
        self._trim(self._limit - size)
        return await self.spool(pieces, sha256, self._path(sha256))

    def _note(self, sha256: str, status: os.stat_result) -> None:
        self._checked[sha256] = status.st_ctime_ns
        self._touch(sha256, status.st_size)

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


def _wrote(descriptor: int, data: bytes) -> bool:
    with contextlib.suppress(OSError):
        return os.write(descriptor, data) == len(data)
    return False


async def find_content(sha256: str, uploaders: Uploaders, transfers: JobTransfers) -> tuple[str, int]:
    """The token that the content is stored under, and its size."""
    for token in (content_token(person, sha256) for person in uploaders):
        if (size := await transfers.repeated(partial(objects.size_of, transfers.store, token))) is not None:
            return token, size
    raise invalid("the store no longer holds it")

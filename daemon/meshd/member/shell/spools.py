"""Holds the beginnings of commands' long outputs on disk, until the store has them."""

import asyncio
import codecs
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

from meshd.bus.store import Store
from meshd.files.tree import explained
from meshd_protocol.results import CHUNK_BYTES, ResultBatch, StoredOutput


class Spool:
    """One stream of one item, in a file that has no name and so cannot outlast the daemon."""

    def __init__(self, folder: Path) -> None:
        self.size = 0
        # Why some of it was dropped.
        self.error: str | None = None
        self._folder = folder
        self._file: BinaryIO | None = None
        self._decoder: codecs.IncrementalDecoder | None = codecs.getincrementaldecoder("utf-8")()
        self._chunks_stored = 0

    async def add(self, data: bytes) -> None:
        if self.error is None:
            try:
                await asyncio.to_thread(self._write, data)
            except OSError as error:
                self.error = explained(error)
                self.close()

    def describe(self, name: str, end: bytes) -> StoredOutput:
        """Call it once. `end` is the rest of the stream."""
        self._check_text(end, final=True)
        chunks = -(-self.size // CHUNK_BYTES)
        return StoredOutput(name=name, chunks=chunks, size=self.size, text=self._decoder is not None)

    async def store(self, store: Store, prefix: str) -> None:
        """After an error it can be called again, and goes on where it stopped."""
        assert self._file is not None
        while (offset := self._chunks_stored * CHUNK_BYTES) < self.size:
            chunk = await asyncio.to_thread(os.pread, self._file.fileno(), CHUNK_BYTES, offset)
            await store.objects.append(f"{prefix}.{self._chunks_stored}", chunk)
            self._chunks_stored += 1

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write(self, data: bytes) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]
        self.size += len(data)
        self._check_text(data, final=False)

    def _check_text(self, data: bytes, *, final: bool) -> None:
        try:
            if self._decoder:
                self._decoder.decode(data, final)
        except UnicodeDecodeError:
            self._decoder = None


class Spools:
    """A member's, by lease, item and stream."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spools: dict[tuple[str, int, str], Spool] = {}

    async def add(self, lease: str, item: int, stream: str, data: bytes) -> None:
        await self._spools.setdefault((lease, item, stream), Spool(self._folder)).add(data)

    def attach(self, lease: str, item: int, details: dict[str, Any]) -> None:
        """Names in a finished item's details what its runner skipped, or fails the item if that was lost."""
        stored = {}
        for stream, size in details["skipped"].items():
            spool = self._spools[lease, item, stream]
            if spool.size != size:
                details.setdefault("error", f"its {stream} cannot be held on the member: {spool.error}")
                self.discard(lease, item)
                return
            stored[stream] = spool.describe(_name(lease, item, stream), details[stream]).model_dump()
        details["stored"] = stored

    def discard(self, lease: str, item: int) -> None:
        for key in [key for key in self._spools if key[:2] == (lease, item)]:
            self._spools.pop(key).close()

    async def store(self, store: Store, batch: ResultBatch) -> None:
        """Stores those that the batch names."""
        for key in [key for key in self._spools if key[0] == batch.lease and key[1] in batch.items]:
            await self._spools[key].store(store, store.subjects.object(batch.token, _name(*key)))
            self._spools.pop(key).close()

    def keep_only(self, leases: Collection[str]) -> None:
        for key in [key for key in self._spools if key[0] not in leases]:
            self._spools.pop(key).close()


def _name(lease: str, item: int, stream: str) -> str:
    return f"{lease}-{item}-{stream}"

"""Reads stored batches, and keeps those that a client is about to ask for again."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Hashable
from typing import Generic, TypeVar

from cachetools import FIFOCache, TTLCache

from meshd.store.streams import Store
from meshd_protocol import codec, limits
from meshd_protocol.errors import MeshdError
from meshd_protocol.results import CHUNK_BYTES, Body, ResultBatch, StoredOutput

T = TypeVar("T")

BATCH_OVERHEAD = 2 * limits.KIB
_CACHE_BYTES = 16 * limits.MIB
# A batch counts as at least this much, which bounds their number too.
_MIN_BATCH_BYTES = 64 * limits.KIB
_MAX_LARGE_VALUES = 2
_LARGE_SECONDS = 10


def batch_in(data: bytes) -> ResultBatch | None:
    """Decodes a message of the results stream. Anybody can store junk there, which gives None."""
    try:
        return codec.decode(ResultBatch, data)
    except MeshdError:
        return None


class LargeValueCache(Generic[T]):
    """Values that take many pages to send. Each is made once, and dropped soon after its last use."""

    def __init__(self) -> None:
        self._kept: TTLCache[Hashable, asyncio.Future[T]] = TTLCache(_MAX_LARGE_VALUES, _LARGE_SECONDS)

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        making = self._kept[key] = self._kept.get(key) or asyncio.ensure_future(make())
        asyncio.get_running_loop().call_later(_LARGE_SECONDS + 0.1, self._kept.expire)
        try:
            return await making
        except Exception:
            self._kept.pop(key, None)
            raise


class ResultCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent = FIFOCache[int, ResultBatch](
            _CACHE_BYTES,
            lambda batch: min(max(len(batch.body) + BATCH_OVERHEAD, _MIN_BATCH_BYTES), _CACHE_BYTES),
        )
        self._spilled = LargeValueCache[Body]()

    def remember(self, seq: int, batch: ResultBatch) -> None:
        self._recent.setdefault(seq, batch)

    async def batch(self, seq: int, tokens: Collection[str]) -> ResultBatch | None:
        """Reads a batch. None when the store has lost it, or has given its sequence to another job's."""
        batch = self._recent.get(seq)
        if batch is None and (data := await self._store.results.data_at(seq)):
            batch = batch_in(data)
        if batch is None or batch.token not in tokens:
            return None
        self.remember(seq, batch)
        return batch

    async def following(self, seq: int, token: str) -> tuple[int, ResultBatch | None] | None:
        """A job's next message after `seq`, if there is one."""
        if (cached := self._recent.get(seq + 1)) and cached.token == token:
            return seq + 1, cached
        message = await self._store.results.first_after(seq, self._store.subjects.results(token))
        if message is None:
            return None
        batch = batch_in(message.data)
        return message.seq, batch if batch and batch.token == token else None

    async def output(self, token: str, stored: StoredOutput, end: bytes, start: int, size: int) -> bytes:
        """`size` bytes from `start` of a long output, which is `stored` and then `end`."""
        pieces, stop = [], start + size
        while start < min(stop, stored.size):
            number, at = divmod(start, CHUNK_BYTES)
            subject = self._store.subjects.object(token, stored.name, str(number))
            pieces.append((await self._store.blobs.get(subject))[at : at + stop - start])
            start = min(stop, stored.size, (number + 1) * CHUNK_BYTES)
        return b"".join((*pieces, end[max(0, start - stored.size) : max(0, stop - stored.size)]))

    async def body(self, batch: ResultBatch) -> Body:
        if not (spilled := batch.spilled):
            return Body.unpacked(batch.body)
        prefix = self._store.subjects.object(batch.token, spilled.name)

        async def read() -> Body:
            return Body.unpacked(await self._store.blobs.get_whole(prefix, spilled.chunks))

        return await self._spilled.get(prefix, read)

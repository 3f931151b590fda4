"""Writes and reads all bulk data in the store: inputs, files, outputs and checkpoints.

A blob is a run of chunks, each under a subject of its own. `write` and `read` stream one with flat memory,
and repeat a chunk until it gets through, so they resume where an outage or a full store stopped them.
`put` and `get` try one chunk once, for a leader whose client does the repeating.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from cachetools import LRUCache

from meshd.bus.link import BusError
from meshd.bus.stream import JetStreamError, Stream, StreamFullError
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.results import CHUNK_BYTES

T = TypeVar("T")
Progress = Callable[[int], None]
# In each direction, over all blobs. One travels while the other is made ready.
_CHUNKS_IN_FLIGHT = 2
_MAX_READ_POSITIONS = 256
_RETRY_SECONDS, _FULL_SECONDS = 0.25, 1.0


@dataclass(frozen=True)
class WrittenBlob:
    chunks: int
    size: int
    sha256: str


class Blobs:
    """The blobs of one stream, which is reached over the link for bulk data."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._sending = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)
        self._fetching = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)
        # For each request that is being retried: since when, and its last error.
        self._failing: dict[object, tuple[float, BusError]] = {}
        # By blob, the number or offset of the chunk that was read last, and its sequence.
        self._last_read: LRUCache[str, tuple[int, int]] = LRUCache(_MAX_READ_POSITIONS)

    @property
    def full(self) -> bool:
        """Whether a write is waiting for room."""
        return any(isinstance(error, StreamFullError) for _, error in self._failing.values())

    @property
    def stalled_for(self) -> float:
        return max((time.monotonic() - since for since, _ in self._failing.values()), default=0)

    async def put(self, subject: str, data: bytes, *, id: str | None = None) -> None:
        await self._stream.append(subject, data, id=id)

    async def get(self, subject: str) -> bytes:
        if (data := await self.find(subject)) is not None:
            return data
        raise MeshdError(ErrorCode.RESULTS_LOST, f"the store no longer holds {subject}")

    async def find(self, subject: str) -> bytes | None:
        """Get a chunk, or None."""
        # Read on by sequence where possible. Otherwise a server keeps each block in memory for seconds.
        blob, _, name = subject.rpartition(".")
        position = int(name) if name.isdecimal() else 0
        last_position, seq = self._last_read.pop(blob, (position, 0))
        message = await self._stream.data_on(subject, after=seq) if position > last_position else None
        if not (message := message or await self._stream.data_on(subject)):
            return None
        self._last_read[blob] = position, message.seq
        return message.data

    async def put_whole(self, prefix: str, data: bytes) -> int:
        """Store `data` as numbered chunks, and return how many."""
        starts = range(0, len(data), CHUNK_BYTES)
        for number, start in enumerate(starts):
            await self.put(f"{prefix}.{number}", data[start : start + CHUNK_BYTES])
        return len(starts)

    async def get_whole(self, prefix: str, chunks: int) -> bytes:
        return b"".join([await self.get(f"{prefix}.{number}") for number in range(chunks)])

    async def write(self, prefix: str, pieces: AsyncIterator[bytes], progress: Progress) -> WrittenBlob:
        """Store each piece as a numbered chunk. Cancel it to give up."""
        chunks, size, digest = 0, 0, hashlib.sha256()
        sending: set[asyncio.Task[None]] = set()
        try:
            while True:
                # Before the piece is made, so that a writer that waits for its turn holds none.
                await self._sending.acquire()
                try:
                    piece = await anext(pieces, b"")
                except BaseException:
                    self._sending.release()
                    raise
                if not piece:
                    self._sending.release()
                    break
                task = asyncio.create_task(self._send(f"{prefix}.{chunks}", piece, progress))
                task.add_done_callback(lambda _: self._sending.release())
                for done in [each for each in sending if each.done()]:
                    sending.remove(done)
                    done.result()
                sending.add(task)
                chunks, size = chunks + 1, size + len(piece)
                digest.update(piece)
                del piece
            await asyncio.gather(*sending)
        finally:
            for task in sending:
                task.cancel()
        return WrittenBlob(chunks, size, digest.hexdigest())

    async def read(
        self, name: Callable[[int, int], str | None], progress: Progress
    ) -> AsyncGenerator[bytes, None]:
        """Yield a blob's chunks. `name` maps a chunk's number and offset to its subject, or to None."""
        number = offset = 0
        upcoming = self._prefetch(name(0, 0))
        try:
            while upcoming:
                piece = await upcoming
                number, offset = number + 1, offset + len(piece)
                upcoming = self._prefetch(name(number, offset)) if piece else None
                progress(len(piece))
                yield piece
        finally:
            if upcoming and not upcoming.cancel() and not upcoming.cancelled():
                upcoming.exception()

    async def fetch(self, subject: str) -> bytes:
        """Get one chunk, and retry through an outage."""
        async with self._fetching:
            return await self.repeated(partial(self.get, subject))

    async def repeated(self, request: Callable[[], Awaitable[T]]) -> T:
        """Retry a request until it succeeds, through an outage of the bus or a full store."""
        key, since = object(), time.monotonic()
        try:
            while True:
                try:
                    return await request()
                except BusError as error:
                    self._failing[key] = since, error
                    pause = _FULL_SECONDS if isinstance(error, StreamFullError) else _RETRY_SECONDS
                await asyncio.sleep(pause)
        finally:
            self._failing.pop(key, None)

    def _prefetch(self, subject: str | None) -> asyncio.Task[bytes] | None:
        return asyncio.create_task(self.fetch(subject)) if subject else None

    async def _send(self, subject: str, piece: bytes, progress: Progress) -> None:
        """Store a chunk once, also if an answer is lost. One server goes by its id; a cluster is asked."""
        message_id, in_doubt = secrets.token_hex(12), False

        async def once() -> None:
            nonlocal message_id, in_doubt
            if in_doubt and self._stream.link.clustered and await self.find(subject) == piece:
                return
            in_doubt = True
            try:
                await self.put(subject, piece, id=message_id)
            except (JetStreamError, StreamFullError):
                # Some servers remember the id of a message that they refused.
                message_id = secrets.token_hex(12)
                raise

        await self.repeated(once)
        progress(len(piece))


async def pieces_of(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield data[start : start + CHUNK_BYTES]

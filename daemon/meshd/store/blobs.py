"""The one way in which bulk data goes into the store and comes out: inputs, files, outputs and checkpoints.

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

from meshd.bus.link import BusError
from meshd.bus.stream import JetStreamError, Stream, StreamFullError
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.results import CHUNK_BYTES

T = TypeVar("T")
Progress = Callable[[int], None]
# In each direction, over all blobs. One travels while the other is made ready.
_CHUNKS_IN_FLIGHT = 2
_READERS_REMEMBERED = 256
_RETRY_SECONDS, _FULL_SECONDS = 0.25, 1.0


@dataclass(frozen=True)
class WrittenBlob:
    chunks: int
    size: int
    sha256: str


class Blobs:
    def __init__(self, stream: Stream) -> None:
        """`stream` is reached over the link for bulk data."""
        self._stream = stream
        self._sending = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)
        self._fetching = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)
        # Of each request that is being repeated: since when, and its last error.
        self._failing: dict[object, tuple[float, BusError]] = {}
        # By blob, the number or offset of the chunk that was read last, and its sequence.
        self._last_read: dict[str, tuple[int, int]] = {}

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
        """A server keeps each block that it reads in memory for seconds, unless it is read by sequence."""
        blob, _, name = subject.rpartition(".")
        place = int(name) if name.isdecimal() else 0
        last_place, seq = self._last_read.pop(blob, (place, 0))
        message = await self._stream.data_on(subject, after=seq) if place > last_place else None
        if not (message := message or await self._stream.data_on(subject)):
            return None
        self._last_read[blob] = place, message.seq
        if len(self._last_read) > _READERS_REMEMBERED:
            del self._last_read[next(iter(self._last_read))]
        return message.data

    async def put_whole(self, prefix: str, data: bytes) -> int:
        """Returns the number of chunks."""
        starts = range(0, len(data), CHUNK_BYTES)
        for number, start in enumerate(starts):
            await self.put(f"{prefix}.{number}", data[start : start + CHUNK_BYTES])
        return len(starts)

    async def get_whole(self, prefix: str, chunks: int) -> bytes:
        return b"".join([await self.get(f"{prefix}.{number}") for number in range(chunks)])

    async def write(self, prefix: str, pieces: AsyncIterator[bytes], progress: Progress) -> WrittenBlob:
        """Stores each piece as a numbered chunk. Cancel it to give up."""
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
        """`name` gives a chunk's subject from its number and its offset, and None at the end."""
        number = offset = 0
        following = self._fetch_soon(name(0, 0))
        try:
            while following:
                piece = await following
                number, offset = number + 1, offset + len(piece)
                following = self._fetch_soon(name(number, offset)) if piece else None
                progress(len(piece))
                yield piece
        finally:
            if following and not following.cancel() and not following.cancelled():
                following.exception()

    async def fetch(self, subject: str) -> bytes:
        """A blob of one chunk."""
        async with self._fetching:
            return await self.repeated(partial(self.get, subject))

    async def repeated(self, request: Callable[[], Awaitable[T]]) -> T:
        """Sits out an outage of the bus, and a full store."""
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

    def _fetch_soon(self, subject: str | None) -> asyncio.Task[bytes] | None:
        return asyncio.create_task(self.fetch(subject)) if subject else None

    async def _send(self, subject: str, piece: bytes, progress: Progress) -> None:
        """A chunk whose answer was lost is sent under the same id, so it is stored once."""
        message_id = secrets.token_hex(12)

        async def once() -> None:
            nonlocal message_id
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

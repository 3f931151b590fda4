"""A member's traffic with the object store, which sits out an outage of the bus."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from meshd.bus.link import BusError
from meshd.bus.store import Store, read_chunk
from meshd.bus.stream import StreamFullError
from meshd_protocol.errors import MeshdError

T = TypeVar("T")
_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Written:
    chunks: int
    size: int
    sha256: str


@dataclass(frozen=True)
class Transfers:
    store: Store
    # For how long one request is repeated.
    patience: float = math.inf

    async def repeated(self, request: Callable[[], Awaitable[T]]) -> T:
        give_up = time.monotonic() + self.patience
        while True:
            try:
                return await request()
            except BusError as error:
                if isinstance(error, StreamFullError) or time.monotonic() >= give_up:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def put(self, token: str, name: str, pieces: AsyncIterator[bytes]) -> Written:
        """Stores an object of a job in numbered chunks. One that fails takes up no room."""
        chunks, size, digest = 0, 0, hashlib.sha256()
        try:
            async for piece in pieces:
                subject = self.store.subjects.object(token, name, str(chunks))
                await self.repeated(partial(self.store.objects.append, subject, piece))
                chunks, size = chunks + 1, size + len(piece)
                digest.update(piece)
        except (MeshdError, OSError):
            if chunks:
                await self.discard(token, name, "*")
            raise
        return Written(chunks, size, digest.hexdigest())

    async def get(self, token: str, name: str, chunks: int) -> AsyncIterator[bytes]:
        for number in range(chunks):
            subject = self.store.subjects.object(token, name, str(number))
            yield await self.repeated(partial(read_chunk, self.store.objects, subject))

    async def discard(self, token: str, *path: str) -> None:
        """It is tried once. Whatever stays goes with its job."""
        with contextlib.suppress(BusError):
            await self.store.objects.purge_subject(self.store.subjects.object(token, *path))

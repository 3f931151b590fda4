"""A member's transfers for one job, and the account of them all that its heartbeats carry."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from meshd.bus.link import BusError
from meshd.store.blobs import Progress, WrittenBlob
from meshd.store.erasing import erase
from meshd.store.streams import Store
from meshd_protocol.messages import Doing, Transfer

T = TypeVar("T")


@dataclass(eq=False)
class _Moving:
    job: int
    doing: Doing
    size: int
    done: int = 0

    def add(self, count: int) -> None:
        self.done += count


class TransferBoard:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._moving: dict[_Moving, None] = {}

    @contextlib.contextmanager
    def showing(self, job: int, doing: Doing, size: int) -> Iterator[Progress]:
        self._moving[moving := _Moving(job, doing, size)] = None
        try:
            yield moving.add
        finally:
            del self._moving[moving]

    def report(self) -> list[Transfer]:
        """One for each job and kind."""
        sums: dict[tuple[int, Doing], tuple[int, int]] = {}
        for each in self._moving:
            done, size = sums.get((each.job, each.doing), (0, 0))
            sums[each.job, each.doing] = done + each.done, size + max(each.size, each.done)
        full = self.store.blobs.full
        return [
            Transfer(job=job, doing=doing, done=done, size=size, waits_for_room=full and doing != "fetching")
            for (job, doing), (done, size) in sums.items()
        ]


@dataclass(frozen=True)
class Transfers:
    """Each waits out an outage and a full store, until it is cancelled."""

    board: TransferBoard
    job: int

    @property
    def store(self) -> Store:
        return self.board.store

    async def repeated(self, request: Callable[[], Awaitable[T]]) -> T:
        return await self.store.blobs.repeated(request)

    async def put(
        self, token: str, name: str, pieces: AsyncIterator[bytes], size: int, doing: Doing = "storing"
    ) -> WrittenBlob:
        """Stores an object of a job in numbered chunks. `size` is only for show."""
        try:
            with self.board.showing(self.job, doing, size) as progress:
                return await self.store.blobs.write(self.store.subjects.object(token, name), pieces, progress)
        except BaseException:
            await self.discard(token, name, "*")
            raise

    async def get(self, name: Callable[[int, int], str | None], size: int) -> AsyncGenerator[bytes, None]:
        with self.board.showing(self.job, "fetching", size) as progress:
            async with contextlib.aclosing(self.store.blobs.read(name, progress)) as pieces:
                async for piece in pieces:
                    yield piece

    def get_object(self, token: str, name: str, chunks: int, size: int) -> AsyncGenerator[bytes, None]:
        prefix = self.store.subjects.object(token, name)
        return self.get(lambda number, _: f"{prefix}.{number}" if number < chunks else None, size)

    async def discard(self, token: str, *path: str) -> None:
        """It is tried once. Whatever stays goes with its job."""
        with contextlib.suppress(BusError):
            await erase(self.store.objects, self.store.subjects.object(token, *path))

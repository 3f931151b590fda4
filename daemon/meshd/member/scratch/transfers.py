"""Moves a job's blobs to and from the store, and tracks their progress for the member's heartbeats."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from meshd.bus.link import BusError
from meshd.store.blobs import Progress, WrittenBlob
from meshd.store.streams import Store, erase
from meshd_protocol.messages import Doing, Transfer

T = TypeVar("T")


@dataclass(eq=False)
class _ActiveTransfer:
    job: int
    doing: Doing
    size: int
    done: int = 0

    def add(self, count: int) -> None:
        self.done += count


class TransferTracker:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._active: dict[_ActiveTransfer, None] = {}

    @contextlib.contextmanager
    def tracking(self, job: int, doing: Doing, size: int) -> Iterator[Progress]:
        self._active[active := _ActiveTransfer(job, doing, size)] = None
        try:
            yield active.add
        finally:
            del self._active[active]

    def report(self) -> list[Transfer]:
        """The transfers in progress, summed by job and kind."""
        sums: dict[tuple[int, Doing], tuple[int, int]] = {}
        for each in self._active:
            done, size = sums.get((each.job, each.doing), (0, 0))
            sums[each.job, each.doing] = done + each.done, size + max(each.size, each.done)
        full = self.store.blobs.full
        return [
            Transfer(job=job, doing=doing, done=done, size=size, waits_for_room=full and doing != "fetching")
            for (job, doing), (done, size) in sums.items()
        ]


@dataclass(frozen=True)
class JobTransfers:
    """One job's reads and writes. Each waits out an outage and a full store, until it is cancelled."""

    tracker: TransferTracker
    job: int

    @property
    def store(self) -> Store:
        return self.tracker.store

    async def repeated(self, request: Callable[[], Awaitable[T]]) -> T:
        return await self.store.blobs.repeated(request)

    async def put(
        self, token: str, name: str, pieces: AsyncIterator[bytes], size: int, doing: Doing = "storing"
    ) -> WrittenBlob:
        """Stores an object of a job in numbered chunks. `size` is only for show."""
        try:
            with self.tracker.tracking(self.job, doing, size) as progress:
                return await self.store.blobs.write(self.store.subjects.object(token, name), pieces, progress)
        except BaseException:
            await self.discard(token, name, "*")
            raise

    async def get(self, name: Callable[[int, int], str | None], size: int) -> AsyncGenerator[bytes, None]:
        with self.tracker.tracking(self.job, "fetching", size) as progress:
            async with contextlib.aclosing(self.store.blobs.read(name, progress)) as pieces:
                async for piece in pieces:
                    yield piece

    def get_object(self, token: str, name: str, chunks: int, size: int) -> AsyncGenerator[bytes, None]:
        prefix = self.store.subjects.object(token, name)
        return self.get(lambda number, _: f"{prefix}.{number}" if number < chunks else None, size)

    async def discard(self, token: str, *path: str) -> None:
        """Tries once to delete objects. Whatever stays goes with its job."""
        with contextlib.suppress(BusError):
            await erase(self.store.objects, self.store.subjects.object(token, *path))

"""Work on an item's files, off the event loop and with no more rights than the item has."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from meshd.guard.account import acting_as

T = TypeVar("T")


class Worker:
    """It has one thread, so work whose caller was cancelled is over before the next begins."""

    def __init__(self, user: str | None) -> None:
        self._user = user
        self._thread = ThreadPoolExecutor(1, "meshd-files")

    async def do(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._acting, work))

    async def each(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        while piece := await self.do(lambda: next(pieces, b"")):
            yield piece

    def last(self, work: Callable[[], None]) -> Future[None]:
        """It is done even if nobody waits for it."""
        done = self._thread.submit(self._acting, work)
        self._thread.shutdown(wait=False)
        return done

    def _acting(self, work: Callable[[], T]) -> T:
        with acting_as(self._user):
            return work()

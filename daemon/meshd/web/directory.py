"""Follows the services that the caller may call, and tells the leader which of them are being called."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from meshd.client.async_client import AsyncClient
from meshd_protocol.answers import Endpoints
from meshd_protocol.errors import ErrorCode, MeshdError

# How long a call waits for a replica to be placed, fetched and loaded.
HOLD_SECONDS = 900
_PERIOD, _HURRIED_PERIOD = 0.5, 0.1


class ServiceWatch:
    """While no leader answers, the last list stands, so replicas are still called."""

    def __init__(self, client: AsyncClient, on_change: Callable[[], None] = lambda: None) -> None:
        # By job.
        self.services: dict[int, Endpoints] = {}
        self._client = client
        self._on_change = on_change
        self._calls: Counter[int] = Counter()
        self._called: set[int] = set()
        self._hurry = asyncio.Event()
        # Set when the next request to the leader has been answered.
        self._next = asyncio.Event()

    async def refresh(self) -> None:
        wake, self._called = {*self._called, *self._calls}, set()
        answered, self._next = self._next, asyncio.Event()
        try:
            found = {each.job: each for each in await self._client.services(wake)}
            if found != self.services:
                self.services = found
                self._on_change()
        finally:
            answered.set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_HURRIED_PERIOD)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD - _HURRIED_PERIOD):
                    await self._hurry.wait()
            self._hurry.clear()
            try:
                await self.refresh()
            except MeshdError as error:
                if error.code != ErrorCode.UNAVAILABLE:
                    raise

    async def newer(self, patience: float = 2 * _PERIOD) -> None:
        """Returns once the list is newer than now, or after `patience` seconds if no leader answers."""
        self._hurry.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._next.wait()

    @contextlib.contextmanager
    def calling(self, job: int) -> Iterator[None]:
        """Keeps the service awake, or wakes it."""
        self._calls[job] += 1
        try:
            yield
        finally:
            self._called.add(job)
            self._calls[job] -= 1
            if not self._calls[job]:
                del self._calls[job]

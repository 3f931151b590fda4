"""Lets only as many scratch folders be filled as their disk can hold. The others wait their turn."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator

# Beside the sent files, for what the item writes.
_MARGIN = 1.1
_POLL_SECONDS = 0.1


class DiskRoom:
    def __init__(self, path: str) -> None:
        self.waiting = 0
        self._path = path
        self._holders: set[object] = set()
        self._promised = 0

    @contextlib.asynccontextmanager
    async def reserved(self, holder: object, size: int) -> AsyncIterator[None]:
        """With no other holder there is nothing to wait for, so the copy is tried whatever the room."""
        self._holders.discard(holder)
        self.waiting += 1
        try:
            while self._holders and shutil.disk_usage(self._path).free - self._promised < size * _MARGIN:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.waiting -= 1
        self._holders.add(holder)
        self._promised += size
        try:
            yield
        finally:
            self._promised -= size

    def release(self, holder: object) -> None:
        self._holders.discard(holder)

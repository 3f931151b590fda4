"""A second connection, for large messages. On the first they would stand in front of heartbeats and results.

It sends no pings, which would wait behind the data. It is made anew when a request times out, and when the
first connection is lost.
"""

import asyncio
import time

from meshd.bus.link import BusError, BusMessage, Link
from meshd.config.bus import BusSettings
from meshd_protocol.limits import KIB, MIB

_FIRST_TIMEOUT, _LONGEST_TIMEOUT = 10.0, 300.0
# The socket's buffers hold about this much of the link's time, which bounds the queue that they can build
# in a router in front of the first connection's packets.
_BUFFERED_SECONDS = 0.1
_MIN_BUFFER, _FIRST_BUFFER, _MAX_BUFFER = 16 * KIB, 64 * KIB, 4 * MIB
_MEASURED_BYTES = 64 * KIB


class BulkLink(Link):
    def __init__(self, settings: BusSettings, first: Link) -> None:
        """It connects when it is first used."""
        super().__init__(settings, pings=False)
        self._first = first
        self._opening = asyncio.Lock()
        self._timeout, self._buffer = _FIRST_TIMEOUT, _FIRST_BUFFER
        self._usable = asyncio.Event()
        first.watchers.append(lambda cause: self.reconnect() if cause else None)
        self.watchers.append(lambda cause: self._usable.clear() if cause else self._connected())

    async def exchange(
        self, subject: str, data: bytes, timeout: float = 0, headers: dict[str, str] | None = None
    ) -> BusMessage:
        """The time-out is at least the link's own, which grows while it proves too short."""
        await self._await_connection()
        began, timeout = time.monotonic(), max(timeout, self._timeout)
        try:
            answer = await super().exchange(subject, data, timeout, headers)
        except BusError:
            if time.monotonic() - began >= timeout:
                self._timeout = min(2 * timeout, _LONGEST_TIMEOUT)
                self.reconnect()
            raise
        self._measure(len(data) + len(answer.data), time.monotonic() - began)
        return answer

    async def _await_connection(self) -> None:
        if self.connected:
            return
        if not self._first.connected:
            raise BusError("the bus is out of reach")
        async with self._opening:
            if not self.opened:
                await self.open()
                self._connected()
        try:
            await asyncio.wait_for(self._usable.wait(), 1)
        except TimeoutError:
            raise BusError("the bus is out of reach") from None

    def _connected(self) -> None:
        self._usable.set()
        self.size_buffers(self._buffer)

    def _measure(self, size: int, seconds: float) -> None:
        if size >= _MEASURED_BYTES:
            self._timeout = min(max(_FIRST_TIMEOUT, 4 * seconds), _LONGEST_TIMEOUT)
            wanted = min(max(_MIN_BUFFER, int(size / max(seconds, 1e-6) * _BUFFERED_SECONDS)), _MAX_BUFFER)
            if not self._buffer / 2 < wanted < self._buffer * 1.5:
                self._buffer = wanted
                self.size_buffers(wanted)

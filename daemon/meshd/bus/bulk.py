"""A second link to the bus, for bulk data."""

import asyncio
import time

from meshd.bus.link import BusError, BusMessage, Link
from meshd.config.bus import BusSettings
from meshd_protocol.limits import KIB, MIB

_MIN_TIMEOUT, _MAX_TIMEOUT = 10.0, 300.0
# A bulk socket's buffers hold about this much of the link's time, which bounds the queue that they can build
# in a router in front of the primary link's packets.
_BUFFERED_SECONDS = 0.1
_MIN_BUFFER, _INITIAL_BUFFER, _MAX_BUFFER = 16 * KIB, 64 * KIB, 4 * MIB
_MIN_MEASURED_BYTES = 64 * KIB


class BulkLink(Link):
    """A second link for large messages, which on the primary link would delay heartbeats and results.

    It connects when first used, and again when a request times out or the primary link is lost. It sends no
    pings, which would wait behind the data.
    """

    def __init__(self, settings: BusSettings, primary: Link) -> None:
        super().__init__(settings, pings=False)
        self._primary = primary
        self._opening = asyncio.Lock()
        self._timeout, self._buffer = _MIN_TIMEOUT, _INITIAL_BUFFER
        self._usable = asyncio.Event()
        primary.watchers.append(lambda cause: self.reconnect() if cause else None)
        self.watchers.append(lambda cause: self._usable.clear() if cause else self._on_connected())

    async def exchange(
        self, subject: str, data: bytes, timeout: float = 0, headers: dict[str, str] | None = None
    ) -> BusMessage:
        """Send a request. Its time-out is at least the link's own, which doubles each time it expires."""
        await self._await_connection()
        began, timeout = time.monotonic(), max(timeout, self._timeout)
        try:
            answer = await super().exchange(subject, data, timeout, headers)
        except BusError:
            if time.monotonic() - began >= timeout:
                self._timeout = min(2 * timeout, _MAX_TIMEOUT)
                self.reconnect()
            raise
        self._adapt_to_rate(len(data) + len(answer.data), time.monotonic() - began)
        return answer

    async def _await_connection(self) -> None:
        if self.connected:
            return
        if not self._primary.connected:
            raise BusError("the bus is out of reach")
        async with self._opening:
            if not self.opened:
                await self.open()
                self._on_connected()
        try:
            await asyncio.wait_for(self._usable.wait(), 1)
        except TimeoutError:
            raise BusError("the bus is out of reach") from None

    def _on_connected(self) -> None:
        self._usable.set()
        self.set_buffer_size(self._buffer)

    def _adapt_to_rate(self, size: int, seconds: float) -> None:
        if size >= _MIN_MEASURED_BYTES:
            self._timeout = min(max(_MIN_TIMEOUT, 4 * seconds), _MAX_TIMEOUT)
            wanted = min(max(_MIN_BUFFER, int(size / max(seconds, 1e-6) * _BUFFERED_SECONDS)), _MAX_BUFFER)
            if not self._buffer / 2 < wanted < self._buffer * 1.5:
                self._buffer = wanted
                self.set_buffer_size(wanted)

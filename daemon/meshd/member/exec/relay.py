"""Passes bytes between a descriptor and a client whose requests may be lost or repeated.

Both directions are counted from their start. Output is kept until the client says that it has it.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable


class Relay:
    def __init__(self, capacity: int) -> None:
        self.descriptor: int | None = None
        self.written = self.delivered = 0
        self.ended = False
        self._capacity = capacity
        # The output after `delivered`.
        self._output = bytearray()
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._output

    def attach(self, descriptor: int) -> None:
        """Takes the descriptor over, and closes it in the end."""
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._loop.add_reader(descriptor, self._fill, descriptor)

    def write(self, at: int, data: bytes) -> None:
        """Writes what is new of `data`, as far as it fits now. The client sends the rest again."""
        if self.descriptor is not None and at <= self.written < at + len(data):
            with contextlib.suppress(BlockingIOError):
                self.written += os.write(self.descriptor, data[self.written - at :])

    async def read(self, at: int, wait: float) -> bytes:
        if self.delivered < at <= self.delivered + len(self._output):
            del self._output[: at - self.delivered]
            self.delivered = at
            if self.descriptor is not None and not self.ended:
                self._loop.add_reader(self.descriptor, self._fill, self.descriptor)
            self._changed.set()
        await self.until(lambda: bool(self._output) or self.ended, wait)
        return bytes(self._output) if at == self.delivered else b""

    async def until(self, holds: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not holds():
                    self._changed.clear()
                    await self._changed.wait()

    def close(self) -> None:
        if self.descriptor is not None:
            self._loop.remove_reader(self.descriptor)
            os.close(self.descriptor)
        self.descriptor, self.ended = None, True
        self._output.clear()
        self._changed.set()

    def _fill(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, self._capacity - len(self._output))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._output += data
        self.ended = not data
        if self.ended or len(self._output) == self._capacity:
            self._loop.remove_reader(descriptor)
        self._changed.set()

"""The daemon's end of an item's pseudo-terminal. Output is kept until the client says that it has it."""

import asyncio
import contextlib
import os
import socket
import termios
from collections.abc import Callable

from meshd_protocol.terminal import TERMINAL_BYTES, TerminalInput, TerminalOutput

# Long enough for a takeover.
_LAST_OUTPUT_SECONDS = 10


class Terminal:
    def __init__(self, run: str, member: str) -> None:
        self._run = run
        self._member = member
        # The runner sends the terminal's descriptor back through these.
        self._ours, self.theirs = socket.socketpair()
        self._descriptor: int | None = None
        self._typed = self._shown = 0
        # The output after `_shown`.
        self._output = bytearray()
        self._ended = False
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._ours, self._take_descriptor)

    async def exchange(self, given: TerminalInput) -> TerminalOutput:
        known = given.run == self._run
        if known and self._descriptor is not None:
            self._type(self._descriptor, given)
        data = b""
        if given.shown is not None and (known or not self._shown):
            shown = given.shown if known else 0
            self._drop_output(shown)
            await self._until(lambda: bool(self._output) or self._ended, given.wait)
            data = bytes(self._output) if shown == self._shown else b""
        return TerminalOutput(run=self._run, member=self._member, typed=self._typed, data=data)

    async def drain(self) -> None:
        """Waits for the client to take the last output. Call it once the item's processes are dead."""
        if self._descriptor is not None:
            await self._until(lambda: self._ended and not self._output, _LAST_OUTPUT_SECONDS)

    def close(self) -> None:
        """Hangs up, which sends SIGHUP to what runs in it."""
        if self._ours.fileno() >= 0:
            self._loop.remove_reader(self._ours)
        self._ours.close()
        self.theirs.close()
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
        self._descriptor, self._ended = None, True
        self._output.clear()
        self._changed.set()

    def _take_descriptor(self) -> None:
        self._loop.remove_reader(self._ours)
        for descriptor in socket.recv_fds(self._ours, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            os.set_blocking(descriptor, False)
            self._descriptor = descriptor
            self._loop.add_reader(descriptor, self._read, descriptor)

    def _type(self, descriptor: int, given: TerminalInput) -> None:
        # What does not fit now is sent again.
        with contextlib.suppress(OSError, termios.error):
            if given.size:
                termios.tcsetwinsize(descriptor, (given.size.rows, given.size.columns))
            if given.typed_at <= self._typed < given.typed_at + len(given.typed):
                self._typed += os.write(descriptor, given.typed[self._typed - given.typed_at :])

    def _read(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, TERMINAL_BYTES - len(self._output))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._output += data
        self._ended = not data
        if self._ended or len(self._output) == TERMINAL_BYTES:
            self._loop.remove_reader(descriptor)
        self._changed.set()

    def _drop_output(self, shown: int) -> None:
        if self._shown < shown <= self._shown + len(self._output):
            del self._output[: shown - self._shown]
            self._shown = shown
            if self._descriptor is not None and not self._ended:
                self._loop.add_reader(self._descriptor, self._read, self._descriptor)
            self._changed.set()

    async def _until(self, holds: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not holds():
                    self._changed.clear()
                    await self._changed.wait()

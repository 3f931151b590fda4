"""The daemon's end of an item's pseudo-terminal."""

import asyncio
import contextlib
import socket
import termios

from meshd.member.exec.relay import Relay
from meshd_protocol.terminal import TERMINAL_BYTES, TerminalInput, TerminalOutput

# Long enough for a takeover.
_LAST_OUTPUT_SECONDS = 10


class Terminal:
    def __init__(self, run: str, member: str) -> None:
        self._run = run
        self._member = member
        # The runner sends the terminal's descriptor back through these.
        self._ours, self.theirs = socket.socketpair()
        self._relay = Relay(TERMINAL_BYTES)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._ours, self._take_descriptor)

    async def exchange(self, given: TerminalInput) -> TerminalOutput:
        known, relay, data = given.run == self._run, self._relay, b""
        if known and relay.descriptor is not None:
            with contextlib.suppress(OSError, termios.error):
                if given.size:
                    termios.tcsetwinsize(relay.descriptor, (given.size.rows, given.size.columns))
                relay.write(given.typed_at, given.typed)
        if given.shown is not None and (known or not relay.delivered):
            data = await relay.read(given.shown if known else 0, given.wait)
        return TerminalOutput(run=self._run, member=self._member, typed=relay.written, data=data)

    async def drain(self) -> None:
        """Waits for the client to take the last output. Call it once the item's processes are dead."""
        if self._relay.descriptor is not None:
            await self._relay.until(lambda: self._relay.exhausted, _LAST_OUTPUT_SECONDS)

    def close(self) -> None:
        """Hangs up, which sends SIGHUP to what runs in it."""
        if self._ours.fileno() >= 0:
            self._loop.remove_reader(self._ours)
        self._ours.close()
        self.theirs.close()
        self._relay.close()

    def _take_descriptor(self) -> None:
        self._loop.remove_reader(self._ours)
        for descriptor in socket.recv_fds(self._ours, 1, 1)[1]:
            self._relay.attach(descriptor)

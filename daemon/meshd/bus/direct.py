"""nats-py's client, with its queues taken out of the path of a message.

nats-py still connects, logs in and parses. Its own publish and subscribe pass each message through
two queues and their tasks, which cost a fifth of the time of a short job, can block on a frozen link, and
drop what a subscriber is slow to take. This is the only module that touches its private names.
"""

import asyncio
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from nats.aio.client import Client
from nats.errors import StaleConnectionError
from nats.protocol import command

from meshd.base.waking import next_multiple_of
from meshd_protocol.errors import invalid
from meshd_protocol.limits import KIB, MIB

_MOST_UNSENT_BYTES = 64 * MIB
# A little over the time between beacons.
_RECENT_SECONDS = 0.6
_MOST_PINGS_SKIPPED, _MOST_PINGS_UNANSWERED = 4, 2
_LARGE_BYTES, _STALLED_SECONDS = 16 * KIB, 1.5
_BLANK = re.compile(r"[ \t\r\n]")
_ON_ONE_LINE = str.maketrans("\r\n", "  ")


class BusMessage(NamedTuple):
    subject: str
    reply: str
    data: bytes
    headers: dict[str, str]


class _Held:
    """Gathers writes for as long as it is entered."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.parts: list[bytes] | None = None
        self._write = write

    def __enter__(self) -> None:
        self.parts = self.parts or []

    def __exit__(self, *_: object) -> None:
        parts, self.parts = self.parts, None
        if parts:
            self._write(b"".join(parts))


class DirectClient(Client):
    """Handlers are called in the order in which their messages arrive, across all subscriptions."""

    def __init__(self, deliver: Callable[[int, BusMessage], None], *, pings: bool) -> None:
        super().__init__()
        self.closing = asyncio.Event()
        self.held = _Held(self._write)
        self._deliver = deliver
        self._pings = pings
        self._heard_at = 0.0
        self._partial = (0, 0.0)

    @property
    def socket(self) -> asyncio.WriteTransport | None:
        writer: asyncio.StreamWriter | None = getattr(self._transport, "_io_writer", None)
        return writer.transport if writer else None

    @property
    def asks_for_login(self) -> bool:
        return bool(self._server_info.get("auth_required"))

    @property
    def clustered(self) -> bool:
        return bool(self._server_info.get("cluster"))

    @property
    def receiving(self) -> bool:
        """Whether a large message is arriving. On a slow link, answers and pongs wait behind it."""
        size, now = len(self._ps.buf), time.monotonic()
        if size != self._partial[0]:
            self._partial = size, now
        return size > _LARGE_BYTES and now - self._partial[1] < _STALLED_SECONDS

    def send(self, subject: str, data: bytes, reply: str, headers: dict[str, str] | None) -> None:
        """Dropped when too much waits to be sent already."""
        _check(subject + reply)
        if self.socket and self.socket.get_write_buffer_size() > _MOST_UNSENT_BYTES:
            return
        if headers:
            lines = "".join(f"{name}: {text.translate(_ON_ONE_LINE)}\r\n" for name, text in headers.items())
            self._write(command.hpub_cmd(subject, reply, f"NATS/1.0\r\n{lines}\r\n".encode(), data))
        else:
            self._write(command.pub_cmd(subject, reply, data))

    def listen(self, number: int, subject: str) -> None:
        _check(subject)
        self._write(command.sub_cmd(subject, "", number))

    def stop_listening(self, number: int) -> None:
        self._write(command.unsub_cmd(number, 0))

    def _write(self, data: bytes) -> None:
        if self.held.parts is not None:
            self.held.parts.append(data)
        elif (socket := self.socket) and not socket.is_closing():
            socket.write(data)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self._heard_at = time.monotonic()
        try:
            parsed = await self._process_headers(headers) if headers else None
            self._deliver(sid, BusMessage(subject.decode(), reply.decode(), data, parsed or {}))
        except Exception as error:
            # Left to rise, it would end the reading of every subscription.
            await self._error_cb(error)

    async def _ping_interval(self) -> None:
        """Notices a half-open link in about 3 s. While messages arrive, it asks only now and then."""
        skipped = 0
        while self._pings:
            await next_multiple_of(1)
            if self.receiving:
                self._pings_outstanding = 0
            heard = time.monotonic() - self._heard_at < _RECENT_SECONDS
            if heard and not self._pings_outstanding and skipped < _MOST_PINGS_SKIPPED:
                skipped += 1
            elif self._pings_outstanding < _MOST_PINGS_UNANSWERED:
                skipped = 0
                self._pings_outstanding += 1
                await self._send_ping()
            else:
                await self._process_op_err(StaleConnectionError())
                return

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # On a frozen link nats-py stalls in here, before it calls anybody back.
        self.closing.set()
        await super()._close(status, do_cbs)


def _check(subject: str) -> None:
    if _BLANK.search(subject):
        raise invalid(f"the subject {subject[:80]!r} holds a blank")

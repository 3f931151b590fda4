"""One connection to one server: nats-py's client, with its queues taken out of the path of a message.

nats-py still connects, logs in and parses. Its own publish and subscribe pass each message through
two queues and their tasks, which cost a fifth of the time of a short job, can block on a frozen link, and
drop what a subscriber is slow to take. This is the only module that touches its private names.

A connection is never reused, since nats-py's own reconnect sends stale publishes late. `Link` makes new ones.
"""

import asyncio
import contextlib
import logging
import re
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple

from nats.aio.client import Client
from nats.errors import StaleConnectionError
from nats.protocol import command

from meshd.base.waking import next_multiple_of
from meshd.config.bus import AUTHORITY_NAME, BusSettings
from meshd_protocol.errors import invalid
from meshd_protocol.limits import KIB, MIB

_CONNECT_SECONDS = 2
_HUNG_UP_AT_LOGIN = "it hung up at login, as it does for an Authorization Violation; check the credentials"
_MAX_UNSENT_BYTES = 64 * MIB
# A little over the time between beacons.
_RECENT_SECONDS = 0.6
_MAX_PINGS_SKIPPED, _MAX_PINGS_UNANSWERED = 4, 2
_LARGE_BYTES, _STALLED_SECONDS = 16 * KIB, 1.5
_BLANK = re.compile(r"[ \t\r\n]")
_ON_ONE_LINE = str.maketrans("\r\n", "  ")
# The way that nats-py turns TLS on has asyncio warn of this whenever a server hangs up.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))


class BusMessage(NamedTuple):
    subject: str
    reply: str
    data: bytes
    headers: dict[str, str]


class _WriteBatch:
    """A context manager that gathers writes, and sends them as one on exit."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.parts: list[bytes] | None = None
        self._write = write

    def __enter__(self) -> None:
        self.parts = self.parts or []

    def __exit__(self, *_: object) -> None:
        parts, self.parts = self.parts, None
        if parts:
            self._write(b"".join(parts))


class BusConnection(Client):
    """Calls `deliver` with each message and its subscription's number, in order across all subscriptions."""

    def __init__(self, deliver: Callable[[int, BusMessage], None], *, pings: bool) -> None:
        super().__init__()
        self.closing = asyncio.Event()
        self.write_batch = _WriteBatch(self._write)
        self._deliver = deliver
        self._pings = pings
        self._recorded_error: Exception | None = None
        self._heard_at = 0.0
        # The size of the half-read message, and when that last changed.
        self._partial = (0, 0.0)

    async def open(self, url: str, settings: BusSettings, tls: ssl.SSLContext | None) -> None:
        """Connect and log in, or raise ConnectionError with the cause."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS + 0.5):
                await self.connect(
                    [url],
                    error_cb=self._record_error,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=_CONNECT_SECONDS,
                    user=settings.user,
                    password=settings.password.get_secret_value() if settings.password else None,
                    user_credentials=settings.creds,
                    tls=tls or _tls_context(settings),
                )
            # nats-py returns as if all were well when the answer to its login is end of file.
            if not self.is_connected:
                raise ConnectionResetError("the server closed the connection")
        except Exception as error:
            self._recorded_error = self._recorded_error or error
            cause = _HUNG_UP_AT_LOGIN if self._hung_up_at_login() else self.cause
            await self.abort()
            raise ConnectionError(cause) from None

    @property
    def cause(self) -> str:
        error = self._recorded_error or self.last_error
        if isinstance(error, ConnectionRefusedError):
            return "connection refused"
        if isinstance(error, ModuleNotFoundError):
            return "a credentials file needs the nkeys package; `pip install nkeys` beside meshd"
        return str(error or "").removeprefix("nats: ").strip("'") or "no answer"

    @property
    def ends(self) -> tuple[str, int] | None:
        ours, theirs = (self.socket and self.socket.get_extra_info(each) for each in ("sockname", "peername"))
        return (str(ours[0]), int(theirs[1])) if ours and theirs else None

    async def abort(self) -> None:
        # On a frozen link, `close` waits for ever to send what is buffered. So cut the socket first.
        if socket := self.socket:
            socket.abort()
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await self.close()

    @property
    def socket(self) -> asyncio.WriteTransport | None:
        writer: asyncio.StreamWriter | None = getattr(self._transport, "_io_writer", None)
        return writer.transport if writer else None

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
        """Publish a message, or drop it if too much waits to be sent already."""
        _check_subject(subject + reply)
        if self.socket and self.socket.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            return
        if headers:
            lines = "".join(f"{name}: {text.translate(_ON_ONE_LINE)}\r\n" for name, text in headers.items())
            self._write(command.hpub_cmd(subject, reply, f"NATS/1.0\r\n{lines}\r\n".encode(), data))
        else:
            self._write(command.pub_cmd(subject, reply, data))

    def listen(self, number: int, subject: str) -> None:
        _check_subject(subject)
        self._write(command.sub_cmd(subject, "", number))

    def stop_listening(self, number: int) -> None:
        self._write(command.unsub_cmd(number, 0))

    def _hung_up_at_login(self) -> bool:
        # A server that refuses a login closes at once. nats-py's next write can fail before it reads why.
        hung_up = isinstance(self._recorded_error, BrokenPipeError | ConnectionResetError | ssl.SSLEOFError)
        return hung_up and bool(self._server_info.get("auth_required"))

    async def _record_error(self, error: Exception) -> None:
        self._recorded_error = error

    def _write(self, data: bytes) -> None:
        if self.write_batch.parts is not None:
            self.write_batch.parts.append(data)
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
        """Ping to notice a half-open connection in about 3 s. While messages arrive, ping less often."""
        skipped = 0
        while self._pings:
            await next_multiple_of(1)
            if self.receiving:
                self._pings_outstanding = 0
            heard = time.monotonic() - self._heard_at < _RECENT_SECONDS
            if heard and not self._pings_outstanding and skipped < _MAX_PINGS_SKIPPED:
                skipped += 1
            elif self._pings_outstanding < _MAX_PINGS_UNANSWERED:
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


def _tls_context(settings: BusSettings) -> ssl.SSLContext | None:
    if not settings.ca:
        return None
    inline = settings.ca_is_inline
    context = (
        ssl.create_default_context(cadata=settings.ca)
        if inline
        else ssl.create_default_context(cafile=settings.ca)
    )
    # Such an authority signs one certificate, the bus's, and its key is then dropped. So the signature says
    # all, and a host that the bus gains later cannot have its name added.
    names = [str(each.get("subject")) for each in context.get_ca_certs()]
    context.check_hostname = not (names and all(f"'{AUTHORITY_NAME} " in name for name in names))
    return context


def _check_subject(subject: str) -> None:
    if _BLANK.search(subject):
        raise invalid(f"the subject {subject[:80]!r} holds a blank")

"""A lasting link to the bus: publish, subscribe and request, over connections that come and go.

Nothing waits for a connection: a publish without one is dropped, and a request fails at once.
"""

import asyncio
import contextlib
import itertools
import random
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from pydantic import SecretStr

from meshd.bus.connection import BusConnection, BusMessage
from meshd.config.bus import BusSettings, shown
from meshd_protocol.errors import ErrorCode, MeshdError, over_limit
from meshd_protocol.limits import KIB, MIB
from meshd_protocol.units import format_size

__all__ = ["BusError", "BusMessage", "Link"]

_HEADER_BYTES = 1024
_RECONNECT_SECONDS = 0.25
_MIN_TIMEOUT, _MAX_TIMEOUT = 10.0, 300.0
# A bulk socket's buffers hold about this much of the link's time, which bounds the queue that they can build
# in a router in front of the primary link's packets.
_BUFFERED_SECONDS = 0.1
_MIN_BUFFER, _INITIAL_BUFFER, _MAX_BUFFER = 16 * KIB, 64 * KIB, 4 * MIB
_MIN_MEASURED_BYTES = 64 * KIB


class BusError(MeshdError):
    def __init__(self, message: str, *, no_responders: bool = False) -> None:
        super().__init__(ErrorCode.UNAVAILABLE, message)
        self.no_responders = no_responders


class Link:
    def __init__(
        self, settings: BusSettings, *, pings: bool = True, tls: ssl.SSLContext | None = None
    ) -> None:
        # Each is called with the cause when the connection is lost, and with None when there is one again.
        self.watchers: list[Callable[[str | None], None]] = []
        self._settings = settings
        self._pings = pings
        self._tls = tls
        self._servers = random.sample(settings.servers, len(settings.servers))
        self._connection: BusConnection | None = None
        self._inbox = f"_INBOX.{secrets.token_hex(12)}"
        self._numbers = itertools.count(1)
        self._handlers: dict[int, list[Callable[[BusMessage], None]]] = {}
        # The handlers of one subject share a subscription, so the server sends each message once.
        self._subscriptions: dict[str, int] = {}
        self._replies: dict[str, asyncio.Future[BusMessage]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._reconnector: asyncio.Task[None] | None = None
        self.subscribe(f"{self._inbox}.*", self._on_reply)

    @property
    def connected(self) -> bool:
        return self._connection is not None

    @property
    def ends(self) -> tuple[str, int] | None:
        """The address of this end of the connection, and the server's port."""
        return self._connection.ends if self._connection else None

    @property
    def clustered(self) -> bool:
        return self._connection is not None and self._connection.clustered

    @property
    def opened(self) -> bool:
        return self._reconnector is not None

    @property
    def receiving(self) -> bool:
        return self._connection is not None and self._connection.receiving

    @property
    def servers(self) -> list[str]:
        return list(self._servers)

    def as_user(self, user: str, password: str) -> "Link":
        """An unopened link to the same servers."""
        login = {"user": user, "password": SecretStr(password)}
        return Link(self._settings.model_copy(update=login), pings=False, tls=self._tls)

    def add_servers(self, urls: Iterable[str]) -> None:
        known = set(map(shown, self._servers))
        self._servers[-1:-1] = [url for url in urls if shown(url) not in known]

    def reconnect(self) -> None:
        if self._connection:
            self._connection.closing.set()

    def set_buffer_size(self, size: int) -> None:
        """Set the socket's buffers, which bound the bytes in flight in each direction."""
        if self._connection and (transport := self._connection.socket):
            with contextlib.suppress(OSError, AttributeError):
                for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, size)

    async def open(self) -> None:
        await self._connect()
        self._reconnector = asyncio.create_task(self._reconnect_forever())

    async def close(self) -> None:
        connection = self._connection
        if connection:
            # The answer to a request proves that what was published before it has reached the server.
            with contextlib.suppress(BusError):
                await self.request(f"{self._inbox}.closing.now", b"", timeout=0.5)
        if self._reconnector:
            self._reconnector.cancel()
        self._connection = None
        if connection:
            await connection.abort()

    def new_inbox(self) -> str:
        return f"{self._inbox}.own.{next(self._numbers)}"

    def subscribe(self, subject: str, handler: Callable[[BusMessage], None]) -> Callable[[], None]:
        """Subscribe, ahead of any later publish. Return the function that unsubscribes."""
        if not (number := self._subscriptions.get(subject)):
            number = next(self._numbers)
            if self._connection:
                self._connection.listen(number, subject)
            self._subscriptions[subject], self._handlers[number] = number, []
        self._handlers[number].append(handler)

        def unsubscribe() -> None:
            self._handlers[number].remove(handler)
            if not self._handlers[number]:
                del self._handlers[number], self._subscriptions[subject]
                if self._connection:
                    self._connection.stop_listening(number)

        return unsubscribe

    def publish(
        self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        if not self._connection:
            return
        if len(data) > (limit := self._connection.max_payload - _HEADER_BYTES):
            size, most = format_size(len(data)), format_size(limit)
            raise over_limit(f"a message of {size} is over the bus's limit of {most}")
        self._connection.send(subject, data, reply, headers)

    def one_write(self) -> AbstractContextManager[None]:
        """Send all that is published in the `with` block in one system call. Do not await inside it."""
        return self._connection.write_batch if self._connection else contextlib.nullcontext()

    async def request(
        self, subject: str, data: bytes, *, timeout: float = 2, headers: dict[str, str] | None = None
    ) -> bytes:
        return (await self.exchange(subject, data, timeout, headers)).data

    async def exchange(
        self, subject: str, data: bytes, timeout: float = 2, headers: dict[str, str] | None = None
    ) -> BusMessage:
        """Like `request`, but return the whole reply, with its headers."""
        if not self._connection:
            raise BusError("the bus is out of reach")
        reply = f"{self._inbox}.{next(self._numbers)}"
        self.publish(subject, data, reply, headers)
        answer = self._replies[reply] = asyncio.Future[BusMessage]()
        self._start_timer(reply, subject, timeout)
        try:
            message = await answer
        finally:
            self._timers.pop(reply).cancel()
            del self._replies[reply]
        if not message.data and message.headers.get("Status") == "503":
            raise BusError(f"nothing answers on {subject}", no_responders=True)
        return message

    def _start_timer(self, reply: str, subject: str, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        self._timers[reply] = loop.call_later(timeout, self._on_timeout, reply, subject, timeout)

    def _on_timeout(self, reply: str, subject: str, timeout: float) -> None:
        # The answer may be the large message that is arriving, or wait behind it.
        if self.receiving:
            self._start_timer(reply, subject, timeout)
        elif not (answer := self._replies[reply]).done():
            answer.set_exception(BusError(f"no answer on {subject} in {timeout:g} s"))

    def _on_reply(self, message: BusMessage) -> None:
        if (answer := self._replies.get(message.subject)) and not answer.done():
            answer.set_result(message)

    def _deliver(self, number: int, message: BusMessage) -> None:
        for handler in tuple(self._handlers.get(number, ())):
            handler(message)

    async def _connect(self) -> None:
        causes = []
        for url in list(self._servers):
            # To the back, so that a server that has just failed is tried last.
            self._servers.append(self._servers.pop(0))
            connection = BusConnection(self._deliver, pings=self._pings)
            try:
                await connection.open(url, self._settings, self._tls)
            except ConnectionError as error:
                causes.append(f"{shown(url)}: {error}")
                continue
            self._connection = connection
            for subject, number in self._subscriptions.items():
                connection.listen(number, subject)
            return
        raise BusError(f"cannot reach the bus at {'; '.join(sorted(causes))}")

    async def _reconnect_forever(self) -> None:
        # nats-py can swallow a cancellation while it connects or closes, so each round looks for one.
        task = asyncio.current_task()
        assert task is not None
        while connection := self._connection:
            if task.cancelling():
                self._connection = None
                await connection.abort()
                return
            await connection.closing.wait()
            await self._on_lost(connection)
            while not self._connection:
                if task.cancelling():
                    return
                try:
                    await self._connect()
                except BusError:
                    await asyncio.sleep(_RECONNECT_SECONDS)
            for watcher in list(self.watchers):
                watcher(None)

    async def _on_lost(self, connection: BusConnection) -> None:
        self._connection = None
        for answer in self._replies.values():
            if not answer.done():
                answer.set_exception(BusError("the connection to the bus was lost"))
        for watcher in list(self.watchers):
            watcher(connection.cause)
        self.add_servers(server.geturl() for server in connection.discovered_servers)
        await connection.abort()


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

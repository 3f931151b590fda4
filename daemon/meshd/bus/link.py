"""A lasting link to the bus, over connections that come and go.

Nothing waits for a connection: a publish without one is dropped, and a request fails at once.
"""

import asyncio
import contextlib
import itertools
import random
import secrets
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

from meshd.bus.connection import BusConnection
from meshd.bus.direct import BusMessage
from meshd.config.bus import BusSettings, shown
from meshd_protocol.errors import ErrorCode, MeshdError, over_limit
from meshd_protocol.units import format_size

__all__ = ["BusError", "BusMessage", "Link"]

_HEADER_ROOM = 1024
_RECONNECT_SECONDS = 0.25


class BusError(MeshdError):
    def __init__(self, message: str, *, no_responders: bool = False) -> None:
        super().__init__(ErrorCode.UNAVAILABLE, message)
        self.no_responders = no_responders


class Link:
    def __init__(self, settings: BusSettings, *, pings: bool = True) -> None:
        # Told the cause when the connection is lost, and None when there is one again.
        self.watchers: list[Callable[[str | None], None]] = []
        self._settings = settings
        self._pings = pings
        self._servers = random.sample(settings.servers, len(settings.servers))
        self._connection: BusConnection | None = None
        self._inbox = f"_INBOX.{secrets.token_hex(12)}"
        self._numbers = itertools.count(1)
        self._interests: dict[int, list[Callable[[BusMessage], None]]] = {}
        # Those who listen to one subject share a subscription, so the server sends each message once.
        self._subscriptions: dict[str, int] = {}
        self._waiting: dict[str, asyncio.Future[BusMessage]] = {}
        self._alarms: dict[str, asyncio.TimerHandle] = {}
        self._keeper: asyncio.Task[None] | None = None
        self.subscribe(f"{self._inbox}.*", self._answered)

    @property
    def connected(self) -> bool:
        return self._connection is not None

    @property
    def local_address(self) -> str | None:
        """The address of this end of the connection, which is how the bus's host reaches this one."""
        return self._connection.local_address if self._connection else None

    @property
    def clustered(self) -> bool:
        return self._connection is not None and self._connection.client.clustered

    @property
    def opened(self) -> bool:
        return self._keeper is not None

    @property
    def receiving(self) -> bool:
        return self._connection is not None and self._connection.client.receiving

    def reconnect(self) -> None:
        if self._connection:
            self._connection.client.closing.set()

    def size_buffers(self, size: int) -> None:
        """Bounds the bytes that are on their way, in each direction."""
        if self._connection and (transport := self._connection.client.socket):
            with contextlib.suppress(OSError, AttributeError):
                for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, size)

    async def open(self) -> None:
        await self._connect()
        self._keeper = asyncio.create_task(self._keep())

    async def close(self) -> None:
        connection = self._connection
        if connection:
            # The answer to a request proves that what was published before it has reached the server.
            with contextlib.suppress(BusError):
                await self.request(f"{self._inbox}.closing.now", b"", timeout=0.5)
        if self._keeper:
            self._keeper.cancel()
        self._connection = None
        if connection:
            await connection.drop()

    def new_inbox(self) -> str:
        return f"{self._inbox}.own.{next(self._numbers)}"

    def subscribe(self, subject: str, handler: Callable[[BusMessage], None]) -> Callable[[], None]:
        """Returns what ends the subscription. It holds before anything that is published after this call."""
        if not (number := self._subscriptions.get(subject)):
            number = next(self._numbers)
            if self._connection:
                self._connection.client.listen(number, subject)
            self._subscriptions[subject], self._interests[number] = number, []
        self._interests[number].append(handler)

        def end() -> None:
            self._interests[number].remove(handler)
            if not self._interests[number]:
                del self._interests[number], self._subscriptions[subject]
                if self._connection:
                    self._connection.client.stop_listening(number)

        return end

    def publish(
        self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        if not self._connection:
            return
        if len(data) > (most := self._connection.client.max_payload - _HEADER_ROOM):
            raise over_limit(
                f"a message of {format_size(len(data))} is over the bus's limit of {format_size(most)}"
            )
        self._connection.client.send(subject, data, reply, headers)

    def one_write(self) -> AbstractContextManager[None]:
        """What is published inside is sent at the end, with one system call. Do not await inside."""
        return self._connection.client.held if self._connection else contextlib.nullcontext()

    async def request(
        self, subject: str, data: bytes, *, timeout: float = 2, headers: dict[str, str] | None = None
    ) -> bytes:
        return (await self.exchange(subject, data, timeout, headers)).data

    async def exchange(
        self, subject: str, data: bytes, timeout: float = 2, headers: dict[str, str] | None = None
    ) -> BusMessage:
        if not self._connection:
            raise BusError("the bus is out of reach")
        reply = f"{self._inbox}.{next(self._numbers)}"
        self.publish(subject, data, reply, headers)
        answer = self._waiting[reply] = asyncio.Future[BusMessage]()
        self._set_alarm(reply, subject, timeout)
        try:
            message = await answer
        finally:
            self._alarms.pop(reply).cancel()
            del self._waiting[reply]
        if not message.data and message.headers.get("Status") == "503":
            raise BusError(f"nothing answers on {subject}", no_responders=True)
        return message

    def _set_alarm(self, reply: str, subject: str, timeout: float) -> None:
        self._alarms[reply] = asyncio.get_running_loop().call_later(
            timeout, self._time_out, reply, subject, timeout
        )

    def _time_out(self, reply: str, subject: str, timeout: float) -> None:
        """The answer may be the large message that is arriving, or wait behind it."""
        if self.receiving:
            self._set_alarm(reply, subject, timeout)
        elif not (answer := self._waiting[reply]).done():
            answer.set_exception(BusError(f"no answer on {subject} in {timeout:g} s"))

    def _answered(self, message: BusMessage) -> None:
        if (answer := self._waiting.get(message.subject)) and not answer.done():
            answer.set_result(message)

    def _deliver(self, number: int, message: BusMessage) -> None:
        for handler in tuple(self._interests.get(number, ())):
            handler(message)

    async def _connect(self) -> None:
        causes = []
        for url in list(self._servers):
            # To the back, so that a server that has just failed is tried last.
            self._servers.append(self._servers.pop(0))
            connection = BusConnection(self._deliver, pings=self._pings)
            try:
                await connection.open(url, self._settings)
            except ConnectionError as error:
                causes.append(f"{shown(url)}: {error}")
                continue
            self._connection = connection
            for subject, number in self._subscriptions.items():
                connection.client.listen(number, subject)
            return
        raise BusError(f"cannot reach the bus at {'; '.join(sorted(causes))}")

    async def _keep(self) -> None:
        while connection := self._connection:
            await connection.client.closing.wait()
            await self._lose(connection)
            while not self._connection:
                try:
                    await self._connect()
                except BusError:
                    await asyncio.sleep(_RECONNECT_SECONDS)
            for watcher in list(self.watchers):
                watcher(None)

    async def _lose(self, connection: BusConnection) -> None:
        self._connection = None
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(BusError("the connection to the bus was lost"))
        for watcher in list(self.watchers):
            watcher(connection.cause)
        known = set(map(shown, self._servers))
        found = (server.geturl() for server in connection.client.discovered_servers)
        self._servers[-1:-1] = [url for url in found if shown(url) not in known]
        await connection.drop()

"""A lasting link to the bus, over connections that come and go.

Nothing waits for a connection: a publish without one is dropped, and a request fails at once.
"""

import asyncio
import contextlib
import itertools
import random
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from nats.aio.client import Client
from nats.aio.msg import Msg as Message
from nats.aio.subscription import Subscription

from meshd.bus.connection import Connection
from meshd.bus.settings import BusSettings, shown
from meshd_protocol.errors import ErrorCode, MeshdError, over_limit
from meshd_protocol.units import format_size

__all__ = ["BusError", "Link", "Message"]

_HEADER_ROOM = 1024
_MOST_UNSENT = 20_000
_RECONNECT_SECONDS = 0.25
_WATCH_SECONDS = 0.25


class BusError(MeshdError):
    def __init__(self, message: str, *, no_responders: bool = False) -> None:
        super().__init__(ErrorCode.UNAVAILABLE, message)
        self.no_responders = no_responders


@dataclass(eq=False)
class _Interest:
    subject: str
    handler: Callable[[Message], None]
    subscription: Subscription | None = None


class Link:
    def __init__(self, settings: BusSettings) -> None:
        # Told the cause when the connection is lost, and None when there is one again.
        self.watchers: list[Callable[[str | None], None]] = []
        self._settings = settings
        self._servers = random.sample(settings.servers, len(settings.servers))
        self._connection: Connection | None = None
        self._outgoing: asyncio.Queue[Callable[[Client], Awaitable[None]]] = asyncio.Queue()
        self._inbox = f"_INBOX.{secrets.token_hex(12)}"
        self._interests = [_Interest(f"{self._inbox}.*", self._answered)]
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Message]] = {}
        self._keeper: asyncio.Task[None] | None = None

    @property
    def connected(self) -> bool:
        return self._connection is not None

    @property
    def local_address(self) -> str | None:
        """The address of this end of the connection, which is how the bus's host reaches this one."""
        return self._connection.local_address if self._connection else None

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

    def subscribe(self, subject: str, handler: Callable[[Message], None]) -> Callable[[], None]:
        """Returns what ends the subscription. It holds before anything that is published after this call."""
        interest = _Interest(subject, handler)
        self._interests.append(interest)
        self._send(partial(self._register, interest))

        async def unregister(_: Client) -> None:
            if interest.subscription:
                await interest.subscription.unsubscribe()

        def end() -> None:
            self._interests.remove(interest)
            interest.handler = lambda _: None
            self._send(unregister)

        return end

    def publish(
        self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        if self._connection and len(data) > (most := self._connection.client.max_payload - _HEADER_ROOM):
            raise over_limit(
                f"a message of {format_size(len(data))} is over the bus's limit of {format_size(most)}"
            )
        if self._outgoing.qsize() < _MOST_UNSENT:
            self._send(lambda client: client.publish(subject, data, reply, headers))

    async def request(
        self, subject: str, data: bytes, *, timeout: float = 2, headers: dict[str, str] | None = None
    ) -> bytes:
        if not self._connection:
            raise BusError("the bus is out of reach")
        reply = f"{self._inbox}.{next(self._numbers)}"
        answer = self._waiting[reply] = asyncio.Future[Message]()
        try:
            self.publish(subject, data, reply, headers)
            async with asyncio.timeout(timeout):
                message = await answer
        except TimeoutError:
            raise BusError(f"no answer on {subject} in {timeout:g} s") from None
        finally:
            del self._waiting[reply]
        if not message.data and (message.headers or {}).get("Status") == "503":
            raise BusError(f"nothing answers on {subject}", no_responders=True)
        return message.data

    def _answered(self, message: Message) -> None:
        if (answer := self._waiting.get(message.subject)) and not answer.done():
            answer.set_result(message)

    def _send(self, action: Callable[[Client], Awaitable[None]]) -> None:
        if self._connection:
            self._outgoing.put_nowait(action)

    async def _register(self, interest: _Interest, client: Client) -> None:
        async def deliver(message: Message) -> None:
            interest.handler(message)

        interest.subscription = await client.subscribe(interest.subject, cb=deliver)

    async def _connect(self) -> None:
        causes = []
        for url in list(self._servers):
            # To the back, so that a server that has just failed is tried last.
            self._servers.append(self._servers.pop(0))
            connection = Connection()
            try:
                await connection.open(url, self._settings)
            except ConnectionError as error:
                causes.append(f"{shown(url)}: {error}")
                continue
            self._connection, self._outgoing = connection, asyncio.Queue()
            for interest in self._interests:
                self._send(partial(self._register, interest))
            return
        raise BusError(f"cannot reach the bus at {'; '.join(sorted(causes))}")

    async def _keep(self) -> None:
        while connection := self._connection:
            pump = asyncio.create_task(_pump(connection, self._outgoing))
            try:
                # nats-py calls nobody back when it stalls while closing, but its status does change.
                while connection.client.is_connected and not pump.done():
                    await asyncio.wait([pump], timeout=_WATCH_SECONDS)
            finally:
                pump.cancel()
            await self._lose(connection)
            while not self._connection:
                try:
                    await self._connect()
                except BusError:
                    await asyncio.sleep(_RECONNECT_SECONDS)
            for watcher in list(self.watchers):
                watcher(None)

    async def _lose(self, connection: Connection) -> None:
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


async def _pump(connection: Connection, outgoing: asyncio.Queue[Callable[[Client], Awaitable[None]]]) -> None:
    """The only caller of nats-py's sends, which can block, and can swallow a cancellation."""
    try:
        while connection.client.is_connected:
            await (await outgoing.get())(connection.client)
    except Exception as error:
        connection.error = connection.error or error

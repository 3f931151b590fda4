"""One connection to one server. It is never reused: nats-py's own reconnect sends stale publishes late."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable

from meshd.bus.direct import BusMessage, DirectClient
from meshd.config.bus import BusSettings

_CONNECT_SECONDS = 2
_HUNG_UP_AT_LOGIN = "it hung up at login, as it does for an Authorization Violation; check the credentials"


class BusConnection:
    def __init__(self, deliver: Callable[[int, BusMessage], None], *, pings: bool) -> None:
        self.client = DirectClient(deliver, pings=pings)
        self.error: Exception | None = None

    async def open(self, url: str, settings: BusSettings) -> None:
        """Raises ConnectionError with the cause."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS + 0.5):
                await self.client.connect(
                    [url],
                    error_cb=self._note,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=_CONNECT_SECONDS,
                    user=settings.user,
                    password=settings.password.get_secret_value() if settings.password else None,
                    user_credentials=settings.creds,
                    tls=_trusting(settings),
                )
            # nats-py returns as if all were well when the answer to its login is end of file.
            if not self.client.is_connected:
                raise ConnectionResetError("the server closed the connection")
        except Exception as error:
            self.error = self.error or error
            cause = _HUNG_UP_AT_LOGIN if self._hung_up_at_login() else self.cause
            await self.drop()
            raise ConnectionError(cause) from None

    @property
    def cause(self) -> str:
        error = self.error or self.client.last_error
        if isinstance(error, ConnectionRefusedError):
            return "connection refused"
        if isinstance(error, ModuleNotFoundError):
            return "a credentials file needs the nkeys package; install meshd[creds]"
        return str(error or "").removeprefix("nats: ").strip("'") or "no answer"

    @property
    def local_address(self) -> str | None:
        name = self.client.socket.get_extra_info("sockname") if self.client.socket else None
        return str(name[0]) if name else None

    async def drop(self) -> None:
        # On a frozen link, `close` waits for ever to send what is buffered. So cut the socket first.
        if socket := self.client.socket:
            socket.abort()
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await self.client.close()

    def _hung_up_at_login(self) -> bool:
        """A server that refuses a login closes at once. nats-py's next write can fail before it reads why."""
        hung_up = isinstance(self.error, BrokenPipeError | ConnectionResetError | ssl.SSLEOFError)
        return hung_up and self.client.asks_for_login

    async def _note(self, error: Exception) -> None:
        self.error = error


def _trusting(settings: BusSettings) -> ssl.SSLContext | None:
    if settings.ca_is_inline:
        return ssl.create_default_context(cadata=settings.ca)
    return ssl.create_default_context(cafile=settings.ca) if settings.ca else None

"""Keeps a server's logins as the leader has them. Its supervisor runs this, as a client of that server."""

import asyncio
import contextlib
import secrets
from typing import Protocol

from meshd.base.waking import next_multiple_of
from meshd.bus.link import BusMessage, Link
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import LOGINS_REPORT_SECONDS, Logins, LoginsHeld
from meshd_protocol.subjects import Subjects


class LoginHolder(Protocol):
    logins: Logins
    has_shared_login: bool
    urls: list[str]

    def let_in(self, logins: Logins) -> None:
        """Puts the logins in force, and then in `logins`. It blocks."""


async def keep_logins(link: Link, subjects: Subjects, server: LoginHolder) -> None:
    """Reports what the server holds, regularly and after each change. A lost message is repaired by that."""
    name, wanted, told = secrets.token_hex(6), server.logins, asyncio.Event()

    def on_logins(message: BusMessage) -> None:
        nonlocal wanted
        with contextlib.suppress(MeshdError):
            wanted = codec.decode(Logins, message.data)
            told.set()

    async def remind() -> None:
        while True:
            told.set()
            await next_multiple_of(LOGINS_REPORT_SECONDS)

    link.subscribe(subjects.logins, on_logins)
    reminding = asyncio.create_task(remind())
    try:
        while await told.wait():
            told.clear()
            if wanted.digest != server.logins.digest:
                await asyncio.to_thread(server.let_in, wanted)
                if wanted.digest != server.logins.digest:
                    # The leader answers a report with the logins, and the two must not spin.
                    await asyncio.sleep(LOGINS_REPORT_SECONDS / 10)
            held = LoginsHeld(
                server=name, digest=server.logins.digest, shared=server.has_shared_login, urls=server.urls
            )
            link.publish(subjects.logins_held, codec.encode(held))
    finally:
        reminding.cancel()

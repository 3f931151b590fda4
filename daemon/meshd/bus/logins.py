"""Keeps a server's logins as the leader has them. Its supervisor runs this, as a client of that server."""

import asyncio
import contextlib
import secrets
from typing import Protocol

from meshd.base.waking import next_multiple_of
from meshd.bus.accounts import CHECKER
from meshd.bus.link import BusError, BusMessage, Link
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import LOGINS_REPORT_SECONDS, Logins, LoginsHeld
from meshd_protocol.subjects import Subjects

_REPAIRS_A_CHANGE, _REPLY_SECONDS = 10, 0.5


class LoginHolder(Protocol):
    logins: Logins
    has_shared_login: bool
    urls: list[str]
    supervisor_password: str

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
    checker, repairs_left = link.as_user(CHECKER, server.supervisor_password), 0
    reminding = asyncio.create_task(remind())
    try:
        while await told.wait():
            told.clear()
            if wanted.digest != server.logins.digest:
                await asyncio.to_thread(server.let_in, wanted)
                repairs_left = _REPAIRS_A_CHANGE
                if wanted.digest != server.logins.digest:
                    # The leader answers a report with the logins, and the two must not spin.
                    await asyncio.sleep(LOGINS_REPORT_SECONDS / 10)
            # A reload that meets traffic, here or on another server, can lose the subscription that carries
            # every person's replies. Only another reload makes a new one.
            while repairs_left and await _drops_replies(checker, link, subjects):
                repairs_left -= 1
                await asyncio.to_thread(server.let_in, server.logins)
            held = LoginsHeld(
                server=name, digest=server.logins.digest, shared=server.has_shared_login, urls=server.urls
            )
            link.publish(subjects.logins_held, codec.encode(held))
    finally:
        reminding.cancel()
        await checker.close()


async def _drops_replies(checker: Link, own: Link, subjects: Subjects) -> bool:
    """Whether the leader's answers reach the daemons' account, and not another."""

    async def answered(link: Link) -> bool:
        try:
            if not link.opened:
                await link.open()
            await link.request(subjects.api("bus"), b"{}", timeout=_REPLY_SECONDS)
        except BusError:
            return False
        return True

    # Twice, since a leader may have been elected in between.
    return (
        not await answered(checker)
        and await answered(own)
        and not await answered(checker)
        and checker.connected
    )

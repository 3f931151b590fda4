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

_MAX_RELOADS, _REPLY_SECONDS = 10, 0.5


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
    link.subscribe(subjects.sent_by(CHECKER).reply_check, lambda asked: link.publish(asked.reply, b"+"))
    reminding = asyncio.create_task(remind())
    try:
        while await told.wait():
            told.clear()
            if wanted.digest != server.logins.digest:
                await _let_in(link, subjects, server, wanted)
                if wanted.digest != server.logins.digest:
                    # The leader answers a report with the logins, and the two must not spin.
                    await asyncio.sleep(LOGINS_REPORT_SECONDS / 10)
            held = LoginsHeld(
                server=name, digest=server.logins.digest, shared=server.has_shared_login, urls=server.urls
            )
            link.publish(subjects.logins_held, codec.encode(held))
    finally:
        reminding.cancel()


async def _let_in(link: Link, subjects: Subjects, server: LoginHolder, logins: Logins) -> None:
    """If a request meets a reload, nats-server 2.9.10 can drop every person's replies until the next one."""
    for _ in range(_MAX_RELOADS):
        await asyncio.to_thread(server.let_in, logins)
        if not await _drops_replies(link.as_user(CHECKER, server.supervisor_password), subjects):
            return


async def _drops_replies(checker: Link, subjects: Subjects) -> bool:
    try:
        await checker.open()
        await checker.request(subjects.reply_check, b"", timeout=_REPLY_SECONDS)
    except BusError:
        # A reload does nothing for a server that is down.
        return checker.connected
    finally:
        await checker.close()
    return False

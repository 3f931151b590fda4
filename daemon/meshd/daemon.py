"""`meshd serve`: one member, and one candidate for leader, on one link to the bus."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from meshd.bus.link import BusError, Link
from meshd.bus.settings import BusSettings, shown
from meshd.bus.store import Store
from meshd.config import Config
from meshd.driver import Scope
from meshd.embedded import EmbeddedBus
from meshd.leader.shell.candidate import Candidate
from meshd.leader.term import Setting
from meshd.logs import Logger, make_logger
from meshd.member.machine import LEAVING_GRACE
from meshd.member.shell.guard_link import GuardLink
from meshd.member.shell.service import MemberService
from meshd.state_dir import claim
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.messages import Incarnation
from meshd_protocol.subjects import Subjects

_CONNECT_RETRY_SECONDS = 0.5


def serve(config: Config, on_private_bus: Callable[[BusSettings], None] | None = None) -> None:
    """With `on_private_bus`, the bus lasts for this run only, and only that function is told of it."""
    log = make_logger(config.log_level, config.log_format)
    me, lock = claim(config.state_dir, config.name)
    if config.bus.servers:
        asyncio.run(_run(config, config.bus, me, lock, log, None))
        return
    with EmbeddedBus(config.state_dir / "bus", private=on_private_bus is not None) as embedded:
        bus = config.bus.model_copy(update=embedded.login)
        log.info("no bus is configured, so this daemon runs its own on loopback", server=bus.servers[0])
        if on_private_bus:
            on_private_bus(bus)
        asyncio.run(_run(config, bus, me, lock, log, embedded))


async def _run(
    config: Config, bus: BusSettings, me: Incarnation, lock: int, log: Logger, embedded: EmbeddedBus | None
) -> None:
    link, stop = Link(bus), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    guard = GuardLink(lock, config.timings.lease)
    try:
        if not await _connect(link, stop, log):
            return
        log.info("started", member=me.name, start=me.start, bus=", ".join(map(shown, bus.servers)))
        with Scope(link, log) as scope:

            def link_changed(cause: str | None) -> None:
                log.warning("lost the bus", why=cause) if cause else log.info("the bus is back")

            scope.watch_link(link_changed)
            if embedded:
                scope.start(_watch(embedded))
            scope.start(guard.run())
            scope.start(_take_part(scope, config, bus, me, guard, stop))
            await scope.over
        log.info("stopped")
    finally:
        guard.close()
        await link.close()


async def _connect(link: Link, stop: asyncio.Event, log: Logger) -> bool:
    said = None
    while not stop.is_set():
        try:
            await link.open()
        except BusError as error:
            if said != error.message:
                log.error("the bus is out of reach; trying until it answers", why=error.message)
            said = error.message
            await _within(_CONNECT_RETRY_SECONDS, stop)
        else:
            return True
    return False


async def _take_part(
    scope: Scope, config: Config, bus: BusSettings, me: Incarnation, guard: GuardLink, stop: asyncio.Event
) -> None:
    store = Store(scope.link, Subjects(config.fleet))
    member = MemberService(scope, store, config, me, guard)
    setting = Setting(me, store.subjects, config.timings, config.limits)
    candidate = Candidate(
        scope, store, bus, setting, lambda: member.machine.epoch.number if member.machine.epoch else 0
    )
    scope.start(member.run())
    if config.election.eligible:
        scope.start(candidate.run())
    await stop.wait()
    member.leave()
    await _within(LEAVING_GRACE + 2, member.left)
    await candidate.resign()
    scope.end()


async def _watch(embedded: EmbeddedBus) -> None:
    while embedded.running:  # noqa: ASYNC110
        await asyncio.sleep(1)
    raise MeshdError(ErrorCode.UNAVAILABLE, f"the embedded bus stopped: {embedded.last_words()}")


async def _within(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()

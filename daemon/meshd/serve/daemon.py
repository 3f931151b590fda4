"""`meshd serve`: one member, and one candidate for leader, on one link to the bus."""

import asyncio
import contextlib
import math
import resource
import signal
from collections.abc import Callable
from dataclasses import dataclass

from meshd.base import tuning
from meshd.base.logs import Logger, make_logger
from meshd.base.state_dir import claim
from meshd.base.systemd import Notifier
from meshd.base.waking import next_multiple_of
from meshd.bus.driver import Scope, open_scope
from meshd.bus.embedded import EmbeddedBus
from meshd.bus.known_servers import learn_servers, with_known_servers
from meshd.bus.link import BulkLink, BusError, Link
from meshd.bus.logins import keep_logins
from meshd.config.bus import BusSettings, shown
from meshd.config.daemon import Config
from meshd.leader.runtime.candidate import LeaderCandidate
from meshd.leader.state.leader_state import LeaderSettings
from meshd.member.core.machine import LEAVING_GRACE
from meshd.member.exec.guard_link import GuardLink
from meshd.member.runtime import MemberRuntime
from meshd.serve.local_logins import LocalLogins
from meshd.serve.memory import MemoryReleaser, use_one_arena
from meshd.store.streams import Store
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.messages import Incarnation
from meshd_protocol.subjects import Subjects

_CONNECT_RETRY_SECONDS = 0.5
# A CPU can hold ten slots, and a runner that waits for the guard to start it takes eight.
_FILES_A_CPU = 100


def serve(config: Config, on_private_bus: Callable[[BusSettings], None] | None = None) -> bool:
    """With `on_private_bus`, the bus lasts for this run only, and only that function is told of it.

    Returns whether every runner that was no longer needed exited by itself.
    """
    tuning.started()
    use_one_arena()
    log = make_logger(config.log_level, config.log_format)
    me, lock = claim(config.state_dir, config.name)
    if config.bus.servers:
        return asyncio.run(
            _run(config, with_known_servers(config.bus, config.state_dir), me, lock, log, None)
        )
    with EmbeddedBus(
        config.state_dir, Subjects(config.fleet), log, private=on_private_bus is not None
    ) as embedded:
        bus = config.bus.model_copy(update=embedded.login)
        log.info("no bus is configured, so this daemon runs its own on loopback", server=bus.servers[0])
        if on_private_bus:
            on_private_bus(bus)
        return asyncio.run(_run(config, bus, me, lock, log, embedded))


async def _run(
    config: Config, bus: BusSettings, me: Incarnation, lock: int, log: Logger, embedded: EmbeddedBus | None
) -> bool:
    link, guard = Link(bus), GuardLink(config, me.id, lock)
    bulk = BulkLink(bus, link)
    _allow_more_files(config)
    daemon = None
    try:
        async with open_scope(link, log) as scope:
            # Before the tasks are awaited: with the guard gone, none of them waits for a runner.
            scope.at_end(guard.close)
            scope.start(guard.run())
            daemon = _Daemon(scope, bulk, config, bus, me, guard, embedded)
            scope.start(daemon.run())
            await scope.over
        log.info("stopped")
        return daemon.runners_exited
    finally:
        await bulk.close()
        await link.close()
        if daemon:
            await daemon.close()


def _allow_more_files(config: Config) -> None:
    """Each runner takes a few descriptors. The guard has been started, so items keep the usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + round(config.cpus * _FILES_A_CPU)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))


@dataclass(eq=False)
class _Daemon:
    _scope: Scope
    _bulk: BulkLink
    _config: Config
    _bus: BusSettings
    _me: Incarnation
    _guard: GuardLink
    _embedded: EmbeddedBus | None

    def __post_init__(self) -> None:
        self.runners_exited = True
        self._servers = ", ".join(map(shown, self._bus.servers))
        self._notifier = Notifier()
        store = Store(self._scope.link, Subjects(self._config.fleet), self._bulk)
        self._logins = logins = LocalLogins(store.link, store.subjects, self._bus)
        self._learning: asyncio.Task[None] | None = None
        self._member = MemberRuntime(self._scope, store, self._config, self._me, self._guard, logins.log_in)
        settings = LeaderSettings(self._me, store.subjects, self._config.timings, self._config.limits)
        alone = self._embedded is not None
        self._candidate = LeaderCandidate(
            self._scope, store, self._bus, settings, self._followed, alone=alone
        )

    async def run(self) -> None:
        scope, stop = self._scope, asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        # The member does not wait for the bus: the owner's controls have to work without one.
        scope.start(self._member.run())
        scope.start(self._join())
        scope.start(self._keep_watch())
        if self._config.metrics.port:
            scope.start(self._export_metrics(self._config.metrics.port))
        self._notifier.ready()
        await stop.wait()
        self._notifier.stopping()
        self._member.leave()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_GRACE + 2):
                await self._member.left.wait()
        await self._candidate.resign()
        # systemd waits only so long for a service to stop. A private fleet's user waits for the job's grace.
        private = self._embedded and self._embedded.private
        self.runners_exited = await self._member.dismiss_runners(math.inf if private else LEAVING_GRACE)
        scope.end()

    async def close(self) -> None:
        await self._member.close()

    async def _join(self) -> None:
        link, log, said = self._scope.link, self._scope.log, None
        while not link.connected:
            try:
                await link.open()
            except BusError as error:
                if said != error.message:
                    log.error("the bus is out of reach; trying until it answers", why=error.message)
                said = error.message
                await asyncio.sleep(_CONNECT_RETRY_SECONDS)
        self._on_connected()
        log.info("started", member=self._config.name, start=self._member.machine.me.start, bus=self._servers)
        self._scope.watch_link(self._link_changed)
        if self._embedded and not self._embedded.private:
            self._scope.start(keep_logins(link, Subjects(self._config.fleet), self._embedded.server))
        if self._config.election.eligible:
            await self._candidate.run()

    async def _export_metrics(self, port: int) -> None:
        from meshd.serve.metrics import DaemonFigures, serve_metrics

        def figures() -> DaemonFigures:
            connected = self._scope.link.connected
            return DaemonFigures(connected, self._member.slots_in_use, self._candidate.figures())

        await serve_metrics(self._config.metrics.address, port, figures)

    async def _keep_watch(self) -> None:
        releaser = MemoryReleaser()
        while not self._embedded or self._embedded.running:
            releaser.tick()
            self._notifier.watchdog()
            self._notifier.status(self._status())
            await next_multiple_of(1)
        raise MeshdError(ErrorCode.UNAVAILABLE, f"the embedded bus stopped: {self._embedded.last_words}")

    def _status(self) -> str:
        availability = self._member.machine.availability
        parts = (
            "leader" if self._candidate.leading else "member",
            f"{self._member.slots_in_use} running",
            availability.unavailable or (availability.busy and f"busy ({availability.busy})"),
            None if self._scope.link.connected else "the bus is out of reach",
        )
        return f"{self._config.name}: {', '.join(filter(None, parts))}"

    def _followed(self) -> int:
        epoch = self._member.machine.epoch
        return epoch.number if epoch else 0

    def _link_changed(self, cause: str | None) -> None:
        if cause:
            self._scope.log.warning("lost the bus", why=cause)
        else:
            self._scope.log.info("the bus is back")
            self._on_connected()

    def _on_connected(self) -> None:
        self._member.connected()
        if not self._learning or self._learning.done():
            self._learning = self._scope.start(self._learn_servers())

    async def _learn_servers(self) -> None:
        link, subjects = self._scope.link, Subjects(self._config.fleet)
        while True:
            with contextlib.suppress(MeshdError):
                self._bus = self._logins.bus = await learn_servers(
                    link, subjects, self._bus, self._config.state_dir
                )
                self._bulk.add_servers(self._bus.servers)
                return
            await asyncio.sleep(_CONNECT_RETRY_SECONDS)

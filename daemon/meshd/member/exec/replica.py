"""Watches a replica's port for as long as it runs: whether it answers, and whether anybody calls it."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.member.core.events import Progress, Run
from meshd.serving import engines

_FIRST_PAUSE, _PAUSE, _READY_PAUSE = 0.02, 0.5, 2.0
_PROBE_SECONDS = 2
# One that is busy may miss a probe.
_MISSES = 3
# A model that has not answered for this long holds its devices for nothing.
_HUNG_SECONDS = 300
_DRAIN_PAUSE = 0.1
# A closed connection stays in the kernel's table for a minute.
_REMEMBERED_PROBES = 256
_ESTABLISHED, _LISTENING = "01", "0A"


@dataclass(eq=False)
class ReplicaWatch:
    _run: Run
    # The member's address, and then loopback.
    _hosts: list[str]
    port: int
    _log: Logger
    _report: Callable[[Progress], None]
    _on_hung: Callable[[str], None]

    def __post_init__(self) -> None:
        # Where it last answered.
        self.host: str | None = None
        self._lease = self._run.grant.lease
        self._ready = False
        self._probe_ports: deque[int] = deque(maxlen=_REMEMBERED_PROBES)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._run.job.idle_after:
                tasks.create_task(self._watch_calls(self._run.job.idle_after))
            await self._watch_health()

    async def wait_for_answers(self, seconds: float) -> None:
        """Returns once no caller is connected, or after that long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any((await self._callers()).values()):  # noqa: ASYNC110
                    await asyncio.sleep(_DRAIN_PAUSE)

    async def _watch_health(self) -> None:
        pause, misses, answered_at = _FIRST_PAUSE, 0, math.inf
        while True:
            await asyncio.sleep(_READY_PAUSE if self._ready and not misses else pause)
            pause = min(_PAUSE, pause * 1.25)
            if await self._probe():
                misses, answered_at = 0, now()
            else:
                misses += 1
            if self._ready != (ready := not misses or (self._ready and misses < _MISSES)):
                self._ready = ready
                self._report(Progress(self._lease.id, ready=ready))
                if not ready:
                    self._log.warning("a replica has stopped answering", job=self._lease.job, port=self.port)
            if self._run.job.model and now() > answered_at + _HUNG_SECONDS:
                self._on_hung(f"it did not answer for {_HUNG_SECONDS} s")

    async def _probe(self) -> bool:
        for host in self._hosts:
            if await self._answers_on(host):
                if self.host is None and host != self._hosts[0]:
                    event = "a replica listens on loopback only, so other machines need `meshd forward`"
                    self._log.info(event, job=self._lease.job, port=self.port)
                self.host = host
                return True
        return False

    async def _answers_on(self, host: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(_PROBE_SECONDS):
                reader, writer = await asyncio.open_connection(host, self.port)
                with contextlib.closing(writer):
                    self._probe_ports.append(own := writer.get_extra_info("sockname")[1])
                    # With nobody listening, a connection can be given this very port, and meet itself.
                    return own != self.port and (
                        not self._run.job.model or await engines.is_healthy(reader, writer)
                    )
        return False

    async def _watch_calls(self, idle_after: float) -> None:
        called_at, idle, known = now(), False, set[int]()
        while True:
            callers = await self._callers()
            if not self._ready or any(callers.values()) or callers.keys() - known:
                called_at = now()
            known = set(callers)
            if idle != (now() >= called_at + idle_after):
                idle = not idle
                self._report(Progress(self._lease.id, idle=idle))
            await asyncio.sleep(_PAUSE)

    async def _callers(self) -> dict[int, bool]:
        found = await asyncio.to_thread(_connections_to, self.port)
        return {port: is_open for port, is_open in found.items() if port not in self._probe_ports}


def _connections_to(port: int) -> dict[int, bool]:
    """By the caller's port, whether each connection that the kernel remembers is still open.

    psutil would also look through every process's descriptors.
    """
    found: dict[int, bool] = {}
    for table in Path("/proc/net").glob("tcp*"):
        rows = [line.split()[1:4] for line in table.read_text().splitlines()[1:] if f":{port:04X} " in line]
        for here, there, state in rows:
            ours, theirs = (int(each.rpartition(":")[2], 16) for each in (here, there))
            if ours == port and state != _LISTENING:
                found[theirs] = state == _ESTABLISHED
            elif here.partition(":")[0] == there.partition(":")[0] and theirs == port:
                # A caller on this machine that has hung up first leaves only its own end.
                found.setdefault(ours, False)
    return found

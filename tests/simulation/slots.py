"""Runners and their guard. They are other processes, so they carry on while the daemon is paused."""

import math
from dataclasses import dataclass, field

from meshd.member.core.events import Extend, Freeze, Progress, Run, Stop
from meshd.scheduling.lease_size import OVERRUN_SECONDS
from meshd_protocol.messages import Refusal
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch, RunUse

_FLUSH_SECONDS = 0.1


@dataclass(eq=False)
class Running:
    run: Run
    unstarted: list[int]
    expires: float
    flushed_at: float
    item: int | None = None
    stopping: bool = False
    frozen: bool = False
    ready: bool = False
    killed_at: float = math.inf
    finished: dict[int, bool] = field(default_factory=dict)

    @property
    def lease(self):
        return self.run.grant.lease


class Slots:
    def __init__(self, daemon) -> None:
        self.running: dict[str, Running] = {}
        self._daemon = daemon
        self._world = daemon.world
        self._clock = daemon.world.clock

    def obey(self, effect: Run | Extend | Stop | Freeze) -> None:
        if isinstance(effect, Run):
            self._start(effect)
        elif running := self.running.get(effect.lease):
            if isinstance(effect, Extend):
                running.expires = effect.expires
            elif isinstance(effect, Freeze):
                running.frozen = effect.frozen
            elif self._hangs(running):
                self._world.seen["hung in a driver"] += 1
                del self.running[effect.lease]
                if running.lease.part:
                    self._world.gangs.broke(running)
                self._clock.after(
                    self._world.random.choice((5, 1e6)), lambda: self._report(running, ended=True)
                )
            else:
                running.stopping, running.frozen = True, False
                running.killed_at = self._daemon.now + effect.grace
                self._clock.after(self._world.random.choice((0.01, effect.grace)), self._end, running)

    def kill_all(self) -> None:
        for running in self.running.values():
            if running.lease.part:
                self._world.gangs.broke(running)
        self.running.clear()

    def lose_peer(self, running: Running) -> None:
        """It fails as a program does whose connection is reset, unless it is being stopped anyway."""
        if running.lease.id in self.running and running.item is not None and not running.stopping:
            self._world.seen["peers lost"] += 1
            running.finished[running.item], running.item = False, None
            self._end(running)

    def _hangs(self, running: Running) -> bool:
        """On a broken device, a process may run no further and yet not die."""
        probed = self._daemon.probed
        broken = any(each.key not in probed or not probed[each.key].healthy for each in running.run.devices)
        return broken and not running.run.job.no_overlap and self._world.random.random() < 0.3

    def _start(self, run: Run) -> None:
        lease = run.grant.lease
        running = self.running[lease.id] = Running(
            run, list(lease.items), run.expires or math.inf, self._clock.now
        )
        if lease.part:
            self._world.gangs.started(self, running)
        if lease.claim and lease.claim.port in self._daemon.host.taken_ports:
            self._world.seen["ports taken"] += 1
            self._clock.after(0.01, self._end, running)
            return
        if self._daemon.host.defects.get(run.job.program) == "cannot start":
            refusal = Refusal(job=lease.job, token=lease.token, kind="start", why="no such file")
            self._clock.after(0.01, self._end, running, refusal)
            return
        self._clock.after(0.001, self._next_item, running)
        if len(running.unstarted) > 1:
            self._clock.after(OVERRUN_SECONDS, self._overrun, running)
        if run.expires:
            self._guard(running)

    def _next_item(self, running: Running) -> None:
        if running.lease.id not in self.running:
            return
        if running.frozen:
            self._clock.after(0.5, self._next_item, running)
            return
        script = self._world.client.scripts[running.run.job.name]
        if running.item is not None:
            succeeds = self._succeeds(running, script)
            if succeeds and running.run.job.service:
                self._serve(running)
                return
            if succeeds and running.lease.part and not self._world.gangs.can_finish(running):
                self._clock.after(0.5, self._next_item, running)
                return
            if running.lease.part and not succeeds:
                self._world.gangs.broke(running, guilty=True)
            running.finished[running.item], running.item = succeeds, None
        if running.stopping or not running.unstarted:
            self._end(running)
            return
        if running.finished and self._clock.now - running.flushed_at > _FLUSH_SECONDS:
            self._report(running)
        running.item = running.unstarted.pop(0)
        self._world.invariants.item_started(self._daemon, running)
        if running.item == script.poison:
            self._world.seen["poisoned runs"] += 1
            self._clock.after(script.seconds / 2, self._take_host_down, running)
        else:
            self._clock.after(script.seconds * self._world.random.uniform(0.5, 1.5), self._next_item, running)

    def _succeeds(self, running: Running, script) -> bool:
        item, part = running.item, running.lease.part
        if running.run.job.program in self._daemon.host.defects:
            return False
        # Only one part of a gang has the item's fault.
        spared = part and part.rank != item % part.size
        return bool(spared) or script.succeeds(item, running.run.grant.start)

    def _serve(self, running: Running) -> None:
        if not (running.lease.part and running.lease.part.rank):
            running.ready = True
            self._report(running, ready=True)

    def _take_host_down(self, running: Running) -> None:
        if running.lease.id in self.running:
            self._world.crash(self._daemon.host)

    def _overrun(self, running: Running) -> None:
        if running.lease.id in self.running:
            unstarted, running.unstarted = Ranges.of(running.unstarted), []
            self._report(running, unstarted=unstarted, overran=True)

    def _guard(self, running: Running) -> None:
        left = running.expires - self._daemon.now
        if left <= 0:
            self._end(running)
        elif running.lease.id in self.running:
            self._clock.after(left + 0.001, self._guard, running)

    def _end(self, running: Running, refusal: Refusal | None = None) -> None:
        if self.running.pop(running.lease.id, None):
            if running.lease.part and not any(running.finished.values()):
                self._world.gangs.broke(running)
            evicted = Ranges.of([] if running.item is None else [running.item])
            self._report(running, ended=True, refusal=refusal, evicted=evicted)

    def _report(self, running: Running, **news) -> None:
        batches = (self._batch(running),) if running.finished else ()
        if (stopped := news.get("evicted")) and self._world.random.random() < 0.3:
            output = {"items": NOTHING, "failed": NOTHING, "stopped": stopped, "error": None}
            batches += (self._batch(running).model_copy(update=output),)
        running.finished, running.flushed_at = {}, self._clock.now
        self._daemon.step(self._daemon.tell_member, Progress(running.lease.id, batches, **news))

    def _batch(self, running: Running) -> ResultBatch:
        lease, failed = running.lease, Ranges.of(item for item, ok in running.finished.items() if not ok)
        return ResultBatch(
            job=lease.job,
            token=lease.token,
            lease=lease.id,
            member=self._daemon.me.name,
            attempt=running.run.grant.attempt,
            items=Ranges.of(running.finished),
            use=RunUse(ended_at=self._daemon.world.clock.now, millicpus=1000),
            failed=failed,
            part=lease.part,
            files_size=int(running.run.job.scratch),
            error="exit code 1" if failed else None,
            seconds=self._clock.now - running.flushed_at,
            # A reader can then tell whose results it was given.
            body=running.run.job.name.encode(),
        )

"""Runs one lease in a runner, from its inputs to its last report."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from meshd import engines
from meshd.files.scratch import Scratch
from meshd.files.workspace import Workspace, wants_scratch
from meshd.logs import Logger
from meshd.member.events import Progress, Run
from meshd.member.shell import ports
from meshd.member.shell.batches import Finished
from meshd.member.shell.inputs import Inputs
from meshd.member.shell.launch import Launch, Launcher
from meshd.member.shell.pool import Pool
from meshd.member.shell.runners import Runner
from meshd.member.shell.supervision import StoppedError, Supervision
from meshd.member.shell.turn import Outcome, Turn, part_of, refusal
from meshd.runner.channel import now
from meshd.scheduling.lease_size import OVERRUN_SECONDS
from meshd_protocol.errors import MeshdError

# Before a lease is handed back for its port. In a small range, the next grant may name the same one.
_TAKEN_PORT_SECONDS = 0.25


@dataclass(frozen=True)
class Facilities:
    """What all of a member's leases share."""

    name: str
    launcher: Launcher
    pool: Pool
    inputs: Inputs
    workspace: Workspace
    log: Logger
    tell: Callable[[Progress], None]


class Execution:
    def __init__(self, run: Run, facilities: Facilities) -> None:
        self.supervision = Supervision(run)
        # While the runner is working on it.
        self.turn: Turn | None = None
        self._run = run
        self._lease = run.grant.lease
        self._facilities = facilities
        self._runner: Runner | None = None
        self._reusable = False
        self._readiness: asyncio.Task[None] | None = None
        # With one item at a time: how many have been started, and how many may be.
        self._started, self._kept = 0, len(self._lease.items)

    async def run(self) -> Progress:
        """Returns the lease's last word, once no process of it runs."""
        last = Progress(self._lease.id, ended=True)
        try:
            async with self.supervision.chore():
                inputs = await self._facilities.inputs.of(self._run)
                launch, runner = await self._prepare()
            self.supervision.attach(runner)
            if runner.scratch and runner.scratch.item_by_item(not launch.loaded):
                return await self._item_by_item(inputs, launch, runner, runner.scratch)
            turn = Turn(self._run, inputs, launch, runner, self.supervision, self._facilities.name)
            return turn.progress(await self._take(turn, one_report=False))
        except StoppedError:
            return last
        except ports.PortTakenError:
            port = self._lease.claim and self._lease.claim.port
            self._facilities.log.warning("another program has a lease's port", job=self._lease.job, port=port)
            await asyncio.sleep(_TAKEN_PORT_SECONDS)
            return last
        except (MeshdError, OSError) as error:
            return replace(last, refusal=refusal(self._lease, "start", str(error)))
        finally:
            await self._let_go()

    async def _prepare(self) -> tuple[Launch, Runner]:
        run, facilities = self._run, self._facilities
        launch = facilities.launcher.launch(run)
        runner = self._runner = facilities.pool.take(launch, run.present)
        if wants_scratch(run.job):
            runner.scratch = runner.scratch or await facilities.workspace.open(run)
            launch = facilities.launcher.launch(run, runner.scratch)
        if run.devices:
            await facilities.pool.released(launch)
        if launch.claim.port is not None:
            port = await ports.free_port(facilities.launcher.address, launch.claim.port)
            # Only a gang's first part is an endpoint. The others' ports are for their peers alone.
            if run.job.service and not (self._lease.part and self._lease.part.rank):
                self._readiness = asyncio.create_task(self._await_answer(port))
        return launch, runner

    async def _await_answer(self, port: ports.FreePort) -> None:
        host = await port.answered(engines.ready if self._run.job.model else ports.accepts)
        if host != port.hosts[0]:
            self._facilities.log.warning(
                "a replica listens on loopback only, so other machines cannot reach it",
                job=self._lease.job,
                port=port.number,
            )
        self._facilities.tell(Progress(self._lease.id, ready=True))

    async def _take(self, turn: Turn, *, one_report: bool) -> Outcome:
        runner, self.turn, self._reusable = turn.runner, turn, False
        try:
            await turn.send(one_report=one_report)
            while (report := await runner.receive()) and "refused" not in report:
                outcome = turn.reported(report)
                if outcome.done:
                    retire = report["retire"] or turn.launch.key is None
                    self._reusable = not (retire or self.supervision.stopping)
                    return outcome
                self._facilities.tell(turn.progress(outcome))
            if report:
                return Outcome(refusal=refusal(self._lease, report["refused"], report["why"]))
            return turn.died(await runner.kill())
        finally:
            self.turn = None

    async def _item_by_item(
        self, inputs: list[Any] | None, launch: Launch, runner: Runner, scratch: Scratch
    ) -> Progress:
        """The daemon deals with each item's files between one and the next."""
        self.supervision.after(self._run.grant.overrun or OVERRUN_SECONDS, self._start_no_more)
        while True:
            start, stop = self._started, self._started + (self._run.job.batch or 1)
            self._started = stop
            part, values = part_of(self._run, start, stop), inputs and inputs[start:stop]
            turn = Turn(part, values, launch, runner, self.supervision, self._facilities.name)
            began, outcome = now(), await self._with_files(turn, scratch)
            # The leader sizes leases by this, so the time for the files counts.
            finished = replace(outcome.finished, seconds=max(outcome.finished.seconds, now() - began))
            progress = turn.progress(replace(outcome, finished=finished))
            if stop >= self._kept or not self._reusable:
                return progress
            self._facilities.tell(replace(progress, ended=False))

    def _start_no_more(self) -> None:
        items, self._kept = self._lease.items, self._started
        self._facilities.tell(
            Progress(self._lease.id, unstarted=items.slice(self._kept, len(items)), overran=True)
        )

    async def _with_files(self, turn: Turn, scratch: Scratch) -> Outcome:
        position, count = turn.items.first, len(turn.items)
        try:
            async with self.supervision.chore():
                await scratch.begin(self._run, position)
        except (MeshdError, OSError) as error:
            self._reusable = False
            return Outcome(Finished(0, [None] * count, {at: {"error": str(error)} for at in range(count)}, 0))
        outcome = await self._take(turn, one_report=True)
        if not self._reusable:
            # Nothing may be writing while the files are read.
            await turn.runner.kill()
        if outcome.stopped:
            await scratch.interrupted(self._run, position)
        elif outcome.finished.values:
            await self._collect(turn, scratch, outcome.finished)
        return outcome

    async def _collect(self, turn: Turn, scratch: Scratch, finished: Finished) -> None:
        """With `batch`, the files of a call are its first item's."""
        ok = "error" not in finished.details.get(0, {})
        try:
            async with self.supervision.chore(through_grace=True):
                added = await scratch.finish(self._run, turn.items.first, turn.input(0), ok=ok)
        except (MeshdError, OSError) as error:
            added = {"error": str(error)}
        if added:
            finished.details[0] = added | finished.details.get(0, {})

    async def _let_go(self) -> None:
        if self._readiness:
            self._readiness.cancel()
        self.supervision.detach()
        runner, task = self._runner, asyncio.current_task()
        # When the daemon is ending, the guard kills everything and reports to nobody.
        if runner is None or (task and task.cancelling()):
            return
        reusable = self._reusable and not self.supervision.stopping
        if not reusable:
            await runner.kill()
        self._facilities.pool.put_back(runner, reusable=reusable)

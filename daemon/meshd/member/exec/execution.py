"""Runs one lease in a runner, from its inputs to its last report."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.member.core.events import Progress, Run
from meshd.member.exec import ports
from meshd.member.exec.batches import INLINE_BYTES, Finished
from meshd.member.exec.checkpointing import doubt_about, saving_periodically
from meshd.member.exec.guard_link import Death
from meshd.member.exec.inputs import Inputs
from meshd.member.exec.launch import Launch, Launcher
from meshd.member.exec.pool import Pool
from meshd.member.exec.runners import Runner
from meshd.member.exec.supervision import Chore, StoppedError, Supervision
from meshd.member.exec.turn import Outcome, Turn, part_of, refusal
from meshd.member.scratch.checkpoints import Checkpoint
from meshd.member.scratch.scratch import EndedItem, Scratch
from meshd.member.scratch.transfers import JobTransfers, TransferTracker
from meshd.member.scratch.workspace import Workspace, wants_scratch
from meshd.scheduling.lease_size import OVERRUN_SECONDS
from meshd.serving import engines
from meshd.store.blobs import pieces_of
from meshd_protocol.errors import MeshdError
from meshd_protocol.results import ResultBatch, StoredObject

# Before a lease is handed back for its port. In a small range, the next grant may name the same one.
_TAKEN_PORT_SECONDS = 0.25
# For how long an outage is sat out on behalf of a job that is ending.
_ENDING_PATIENCE = 10.0


@dataclass(frozen=True)
class Facilities:
    """What all of a member's leases share."""

    name: str
    launcher: Launcher
    pool: Pool
    inputs: Inputs
    workspace: Workspace
    board: TransferTracker
    spool_folder: Path
    # By lease and item, the checkpoints to remove once the item's success is stored.
    spent_checkpoints: dict[tuple[str, int], Checkpoint]
    log: Logger
    tell: Callable[[Progress], None]


class Execution:
    def __init__(self, run: Run, facilities: Facilities, memory_at_start: int | None) -> None:
        self.memory_at_start = memory_at_start
        self.supervision = Supervision(run)
        # While the runner is working on it.
        self.turn: Turn | None = None
        self._run = run
        self._lease = run.grant.lease
        self._facilities = facilities
        self._transfers = JobTransfers(facilities.board, self._lease.job)
        self._runner: Runner | None = None
        self._reusable = False
        self._readiness: asyncio.Task[None] | None = None
        # With one item at a time: how many have been started, and how many may be.
        self._started, self._kept = 0, len(self._lease.items)

    async def run(self) -> Progress:
        """Returns the lease's last word, once no process of it runs."""
        last = Progress(self._lease.id, ended=True)
        try:
            async with self.supervision.chore(Chore.PREPARING):
                inputs = await self._facilities.inputs.of(self._run)
                launch, runner = await self._prepare()
            self.supervision.attach(runner)
            if runner.scratch and runner.scratch.item_by_item(command=not launch.loaded):
                return await self._item_by_item(inputs, launch, runner, runner.scratch)
            turn = self._turn(self._run, inputs, launch, runner)
            return await self._progress(turn, await self._take(turn, one_report=False))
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

    def discard(self) -> None:
        blobs = self._transfers.store.blobs
        self.supervision.discard(lambda: blobs.full or blobs.stalled_for > _ENDING_PATIENCE)

    async def _prepare(self) -> tuple[Launch, Runner]:
        run, facilities = self._run, self._facilities
        launch = facilities.launcher.launch(run)
        runner = self._runner = facilities.pool.take(launch, run.present)
        if wants_scratch(run.job):
            runner.scratch = runner.scratch or await Scratch.create(facilities.workspace, run)
            launch = facilities.launcher.launch(run, runner.scratch)
        if run.devices or launch.claim.memory:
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

    def _turn(self, run: Run, inputs: list[Any] | None, launch: Launch, runner: Runner) -> Turn:
        facilities = self._facilities
        return Turn(run, inputs, launch, runner, self.supervision, facilities.name, facilities.spool_folder)

    async def _progress(self, turn: Turn, outcome: Outcome) -> Progress:
        """With each body that is too large for one message stored as an object."""
        progress = turn.progress(outcome)
        if all(len(each.body) <= INLINE_BYTES for each in progress.batches):
            return progress
        batches = []
        for batch in progress.batches:
            if len(batch.body) <= INLINE_BYTES:
                batches.append(batch)
            # A stopped run's output is not worth keeping its item from running elsewhere.
            elif batch.items or not self._transfers.store.blobs.full:
                batches.append(await self._spilled(batch))
        return replace(progress, batches=tuple(batches))

    async def _spilled(self, batch: ResultBatch) -> ResultBatch:
        # Named by lease, so that a duplicate run cannot overwrite the one that counts.
        name, size = f"{batch.lease}-{(batch.items or batch.stopped).first}", len(batch.body)
        async with self.supervision.chore(Chore.STORING):
            written = await self._transfers.put(batch.token, name, pieces_of(batch.body), size)
        spilled = StoredObject(name=name, chunks=written.chunks, size=size)
        return batch.model_copy(update={"body": b"", "spilled": spilled})

    async def _dismiss(self, turn: Turn, finished: Finished) -> None:
        """Lets a runner exit that will not serve again. If it has to be killed, its last item fails."""
        turn.runner.dismiss(turn.launch.grace)
        if (await asyncio.shield(turn.runner.death)).verdict and (count := len(finished.values)):
            error = f"its process had not exited after the grace of {turn.launch.grace:g} s, and was killed"
            finished.details.setdefault(count - 1, {}).setdefault("error", error)

    async def _take(self, turn: Turn, *, one_report: bool) -> Outcome:
        runner, self.turn, self._reusable = turn.runner, turn, False
        try:
            await turn.send(one_report=one_report)
            while (report := await runner.receive()) and "refused" not in report:
                if "output" in report:
                    await turn.spool(report)
                    continue
                outcome = turn.reported(report)
                if turn.has_spools:
                    async with self.supervision.chore(Chore.STORING):
                        await turn.store_outputs(outcome.finished, self._transfers)
                if runner.scratch:
                    await self._collect_outbox(turn, runner.scratch, outcome.finished)
                if outcome.done:
                    retire = report["retire"] or turn.launch.key is None
                    if retire and turn.launch.loaded and not self.supervision.stopping:
                        await self._dismiss(turn, outcome.finished)
                    self._reusable = not (retire or self.supervision.stopping)
                    return outcome
                self._facilities.tell(await self._progress(turn, outcome))
            if report:
                return Outcome(refusal=refusal(self._lease, report["refused"], report["why"]))
            return turn.died(await runner.kill())
        finally:
            self.turn = None
            turn.close_spools()

    async def _item_by_item(
        self, inputs: list[Any] | None, launch: Launch, runner: Runner, scratch: Scratch
    ) -> Progress:
        """The daemon deals with each item's files between one and the next."""
        self.supervision.after(self._run.grant.overrun or OVERRUN_SECONDS, self._start_no_more)
        while True:
            start, stop = self._started, self._started + (self._run.job.batch or 1)
            self._started = stop
            part, values = part_of(self._run, start, stop), inputs and inputs[start:stop]
            turn = self._turn(part, values, launch, runner)
            began, outcome = now(), await self._with_files(turn, scratch)
            # The leader sizes leases by this, so the time for the files counts.
            finished = replace(outcome.finished, seconds=max(outcome.finished.seconds, now() - began))
            progress = await self._progress(turn, replace(outcome, finished=finished))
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
            async with self.supervision.chore(Chore.PREPARING):
                await scratch.begin(self._run, position)
        except (MeshdError, OSError) as error:
            self._reusable = False
            return Outcome(Finished(0, [None] * count, {at: {"error": str(error)} for at in range(count)}, 0))
        async with contextlib.AsyncExitStack() as while_running:
            if scratch.checkpoint:
                turn.runner.watch(scratch.checkpoint)
                await while_running.enter_async_context(
                    saving_periodically(turn, scratch, partial(self._tell_of_save, turn))
                )
            outcome = await self._take(turn, one_report=True)
        # Nothing may be writing while the files are read.
        death = None if self._reusable else await turn.runner.kill()
        if scratch.checkpoint and (outcome.stopped or outcome.finished.values):
            await self._end_with_checkpoint(turn, scratch, outcome, death)
        elif outcome.finished.values:
            await self._collect(turn, scratch, outcome.finished)
        return outcome

    async def _end_with_checkpoint(
        self, turn: Turn, scratch: Scratch, outcome: Outcome, death: Death | None
    ) -> None:
        details, part = outcome.finished.details, self._lease.part
        # A part that succeeds runs again if another fails, and a replica always does.
        if saved := bool(outcome.stopped or "error" in details.get(0, {}) or part or self._run.job.service):
            await self._save(turn, scratch, death)
        # Often only rank 0 of a gang saves, so no other can tell that the item has got no further.
        if scratch.advanced or (part and part.rank):
            details.get(0, {}).pop("no_retry", None)
        if outcome.finished.values:
            await self._collect(turn, scratch, outcome.finished)
        if not saved and "error" in details.get(0, {}):
            await self._save(turn, scratch, death)
        elif not saved and scratch.has_save:
            position = turn.items.first
            self._facilities.spent_checkpoints[self._lease.id, position] = scratch.checkpoint_of(
                self._run, position
            )

    async def _save(self, turn: Turn, scratch: Scratch, death: Death | None) -> None:
        """A save that fails costs the item only its progress since the last one."""
        if doubt := doubt_about(turn, death, has_save=scratch.has_save):
            self._tell_of_save(turn, doubt)
            return
        try:
            async with self.supervision.chore(Chore.SAVING):
                if await scratch.save(self._run, turn.items.first):
                    self._tell_of_save(turn, None)
        except MeshdError as error:
            self._tell_of_save(turn, error.message)

    def _tell_of_save(self, turn: Turn, error: str | None) -> None:
        if error:
            self._facilities.log.warning("a checkpoint was not saved", job=self._lease.job, why=error)
        self._facilities.tell(Progress(self._lease.id, (turn.saving(error),)))

    async def _collect(self, turn: Turn, scratch: Scratch, finished: Finished) -> None:
        """With `batch`, the files that no placeholder ties to an item go to the first that succeeded."""
        details, offsets = finished.details, range(len(finished.values))
        first = next((at for at in offsets if "error" not in details.get(at, {})), 0)
        async with self.supervision.chore(Chore.STORING):
            for at in offsets if scratch.has_placeholders else [first]:
                offset = finished.first + at
                item = EndedItem(
                    self._run, turn.position(offset), turn.input(offset), details.setdefault(at, {})
                )
                await scratch.collect(item, with_common_files=at == first)
                if not item.details:
                    del details[at]

    async def _collect_outbox(self, turn: Turn, scratch: Scratch, finished: Finished) -> None:
        """Collects the files that the runner took out of its folder after a call."""
        calls: dict[int, list[int]] = {}
        for at, details in finished.details.items():
            if "outbox" in details:
                calls.setdefault(details.pop("outbox"), []).append(at)
        for folder, offsets in calls.items():
            at = next((at for at in offsets if "error" not in finished.details[at]), offsets[0])
            item = EndedItem(self._run, turn.position(finished.first + at), None, finished.details[at])
            async with self.supervision.chore(Chore.STORING):
                await scratch.collect_outbox(item, str(folder))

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

"""Runs each lease in a runner, from its inputs to its last report, and stops leases if memory runs short."""

import asyncio
import contextlib
import hmac
import re
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

from cachetools import LRUCache

from meshd.base.clock import now
from meshd.member.accounts import Accounts
from meshd.member.core.events import Progress, Run, Shed
from meshd.member.exec import workloads
from meshd.member.exec.batches import INLINE_BYTES, ItemResults
from meshd.member.exec.environments import Environments
from meshd.member.exec.invocation import Invocation, Outcome, refusal, slice_of
from meshd.member.exec.item_files import Checkpointer, collect, collect_outbox
from meshd.member.exec.launch import Launch, Launcher
from meshd.member.exec.models import HubModels
from meshd.member.exec.replica import ReplicaWatch
from meshd.member.exec.runners import Runner, RunnerPool
from meshd.member.exec.supervisor import IoPhase, StoppedError, Supervisor
from meshd.member.exec.terminal import Terminal
from meshd.member.owner.pacing import StartPacer
from meshd.member.scratch.checkpoints import Checkpoint
from meshd.member.scratch.scratch import Scratch
from meshd.member.scratch.sent_files import find_content, uploaded
from meshd.member.scratch.transfers import JobTransfers, TransferTracker
from meshd.member.scratch.workspace import Workspace, wants_scratch
from meshd.runner.contents import TERMINAL
from meshd.scheduling.lease_size import OVERRUN_SECONDS
from meshd.store.blobs import pieces_of
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import ResultBatch, StoredObject
from meshd_protocol.services import tunnel_ticket
from meshd_protocol.units import format_size

_CACHED_CHUNKS = 6
# The pause before a lease whose port is taken is handed back. The next grant may name the same port.
_TAKEN_PORT_SECONDS = 0.25
# How long a job that is ending waits out a store outage.
_MAX_STALL_SECONDS = 10.0
# Between rounds of evictions for memory, so that what the last one freed can show.
_ROUND_SECONDS = 1.0
_ONE_SHORTAGE_SECONDS = 5.0
# What exhausts the machine goes on growing until it is killed.
_OFFENDER_GRACE = 0.5


class InputCache:
    """Fetches a lease's inputs, and keeps the last few chunks, which the next lease is likely to need."""

    def __init__(self, tracker: TransferTracker) -> None:
        self._tracker = tracker
        self._chunks: LRUCache[tuple[str, str], list[Any]] = LRUCache(_CACHED_CHUNKS)

    async def fetch(self, run: Run) -> list[Any] | None:
        """The lease's inputs, or None when its items have only indexes. It waits out a bus outage."""
        items = run.grant.lease.items
        if run.grant.appended:
            return await self._appended(run)
        if run.job.upload is None:
            return None if run.job.inputs is None else _select(run.job.inputs, 0, items)
        values: list[Any] = []
        subject = partial(self._tracker.store.inputs_subject, run.job.upload)
        for start, stop in pairwise(run.grant.chunks):
            if wanted := items & Ranges.span(start, stop):
                values += _select(await self._chunk(run, subject(start, stop), start, stop), start, wanted)
        return values

    async def _appended(self, run: Run) -> list[Any]:
        lease, values = run.grant.lease, []
        for start, stop, name, _, _, data in run.grant.appended:
            subject = self._tracker.store.subjects.object(lease.token, name, "0")
            chunk = codec.unpack(data) if data else await self._chunk(run, subject, start, stop)
            values += _select(chunk, start, lease.items & Ranges.span(start, stop))
        return values

    async def _chunk(self, run: Run, subject: str, start: int, stop: int) -> list[Any]:
        key = run.grant.lease.token, subject
        if (values := self._chunks.get(key)) is None:
            with self._tracker.tracking(run.grant.lease.job, "fetching", 0):
                values = codec.unpack(await self._tracker.store.blobs.fetch(subject))
            if not isinstance(values, list) or len(values) != stop - start:
                raise invalid(f"the stored inputs {start} to {stop} are damaged")
            self._chunks[key] = values
        return values


def _select(values: list[Any], offset: int, items: Ranges) -> list[Any]:
    picked: list[Any] = []
    for start, stop in items.spans():
        picked += values[start - offset : stop - offset]
    return picked


@dataclass(frozen=True)
class ExecutionContext:
    """What all of a member's leases share."""

    accounts: Accounts
    environments: Environments
    models: HubModels
    launcher: Launcher
    pool: RunnerPool
    inputs: InputCache
    workspace: Workspace
    pacer: StartPacer
    on_progress: Callable[[Progress], None]
    # By lease and item, the checkpoints to remove once the item's success is stored.
    spent_checkpoints: dict[tuple[str, int], Checkpoint] = field(default_factory=dict)


class LeaseExecution:
    """Carries out one `Run` effect, and reports to the state machine with `Progress` events."""

    def __init__(self, run: Run, context: ExecutionContext, memory_at_start: int | None) -> None:
        self.memory_at_start = memory_at_start
        self.supervisor = Supervisor(run)
        # While the runner is working on it.
        self.invocation: Invocation | None = None
        self.terminal: Terminal | None = None
        self.token = run.grant.lease.token
        self._run = run
        self._lease = run.grant.lease
        self._context = context
        self._config, self._log = context.workspace.config, context.workspace.log
        self._transfers = JobTransfers(context.workspace.tracker, self._lease.job)
        self._runner: Runner | None = None
        self._reusable = False
        self._replica: ReplicaWatch | None = None
        # What lasts until the runner is gone.
        self._held = contextlib.ExitStack()
        # With one item at a time: how many have been started, and how many may be.
        self._started, self._kept = 0, len(self._lease.items)

    async def run(self) -> Progress:
        """Runs the lease, and returns its final report once none of its processes is left."""
        last = Progress(self._lease.id, ended=True)
        try:
            async with self.supervisor.io_phase(IoPhase.PREPARING):
                if delay := self._context.pacer.take_turn(now()):
                    await asyncio.sleep(delay)
                inputs = await self._context.inputs.fetch(self._run)
                launch, runner = await self._prepare()
            self.supervisor.attach(runner)
            if runner.scratch and runner.scratch.item_by_item(command=not launch.loaded):
                return await self._run_item_by_item(inputs, launch, runner, runner.scratch)
            invocation = Invocation(self._run, inputs, launch, runner, self.supervisor, self._config)
            return await self._progress(invocation, await self._invoke(invocation, one_report=False))
        except StoppedError:
            return last
        except workloads.PortTakenError:
            port = self._lease.claim and self._lease.claim.port
            self._log.warning("another program has a lease's port", job=self._lease.job, port=port)
            await asyncio.sleep(_TAKEN_PORT_SECONDS)
            return last
        except (MeshdError, OSError) as error:
            return replace(last, refusal=refusal(self._lease, "start", str(error)))
        except Exception as error:
            # A function can write any report, and must not end everyone's items with it.
            self._log.exception("a lease failed", job=self._lease.job)
            return replace(last, refusal=refusal(self._lease, "start", f"its runner's report: {error!r}"))
        finally:
            if self.terminal:
                self.terminal.close()
            with self._held:
                await self._release_runner()

    def stop(self, grace: float) -> None:
        if self._replica and self._replica.host and self._run.job.model:
            self._start(self._stop_after_answers(self._replica, grace))
        else:
            self.supervisor.stop(grace)
        if self.terminal:
            self.terminal.close()

    def replica_host(self, ticket: str, port: int) -> str | None:
        """Where its replica answers, if the ticket and the port are that one's."""
        if not self._replica or self._replica.port != port or not self._run.grant.secret:
            return None
        return (
            self._replica.host if hmac.compare_digest(ticket, tunnel_ticket(self._run.grant.secret)) else None
        )

    async def _stop_after_answers(self, replica: ReplicaWatch, grace: float) -> None:
        """An engine drops its requests at TERM, and has nothing to save. So the grace goes to those."""
        ends = now() + grace
        await replica.wait_for_answers(grace)
        self.supervisor.stop(max(0, ends - now()))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._held.callback(asyncio.create_task(work).cancel)

    def discard(self) -> None:
        blobs = self._transfers.store.blobs
        self.supervisor.discard(lambda: blobs.full or blobs.stalled_for > _MAX_STALL_SECONDS)

    async def _prepare(self) -> tuple[Launch, Runner]:
        run, context = self._run, self._context
        account = await context.accounts.of(run.job.person)
        python = await context.environments.interpreter(self._lease.job, run.job, account)
        run = await context.models.with_local_model(run, account, self._held)
        launch = context.launcher.launch(run, account, python)
        runner = self._runner = context.pool.acquire(launch, run.present)
        if wants_scratch(run.job):
            runner.scratch = runner.scratch or await Scratch.create(context.workspace, run, account)
            launch = context.launcher.launch(run, account, python, runner.scratch)
        if run.devices or launch.claim.memory:
            await context.pool.wait_for_release(launch)
        if (port := launch.claim.port) is not None:
            hosts = workloads.bindable_hosts(context.launcher.interface.ip, port)
            if run.rules.endpoint:
                on_hung = partial(self.supervisor.fail, grace=run.job.grace)
                self._replica = ReplicaWatch(run, hosts, port, self._log, context.on_progress, on_hung)
                self._start(self._replica.run())
        return launch, runner

    async def _progress(self, invocation: Invocation, outcome: Outcome) -> Progress:
        """Makes an outcome's report, and stores each body that is too large for a message as an object."""
        progress = invocation.progress(outcome)
        if all(len(each.body) <= INLINE_BYTES for each in progress.batches):
            return progress
        batches = []
        for batch in progress.batches:
            if len(batch.body) <= INLINE_BYTES:
                batches.append(batch)
            # A stopped run's output is not worth keeping its item from running elsewhere.
            elif batch.items or not self._transfers.store.blobs.full:
                batches.append(await self._spill(batch))
        return replace(progress, batches=tuple(batches))

    async def _spill(self, batch: ResultBatch) -> ResultBatch:
        # Named by lease, so that a duplicate run cannot overwrite the one that counts.
        name, size = f"{batch.lease}-{(batch.items or batch.stopped).first}", len(batch.body)
        async with self.supervisor.io_phase(IoPhase.STORING):
            written = await self._transfers.put(batch.token, name, pieces_of(batch.body), size)
        spilled = StoredObject(name=name, chunks=written.chunks, size=size)
        return batch.model_copy(update={"body": b"", "spilled": spilled})

    async def _dismiss(self, invocation: Invocation, finished: ItemResults) -> None:
        """Lets a runner exit that will not serve again. If it has to be killed, its last item fails."""
        invocation.runner.dismiss(grace := invocation.launch.grace)
        if (await asyncio.shield(invocation.runner.exited)).verdict and (count := len(finished.values)):
            error = f"its process had not exited after the grace of {grace:g} s, and was killed"
            finished.details.setdefault(count - 1, {}).setdefault("error", error)

    async def _invoke(self, invocation: Invocation, *, one_report: bool) -> Outcome:
        """Sends the order, and passes on the runner's reports until the last, whose outcome it returns."""
        runner, self.invocation, self._reusable = invocation.runner, invocation, False
        try:
            await invocation.send(one_report=one_report)
            while (report := await runner.receive()) and "refused" not in report:
                if "output" in report:
                    await invocation.spool(report)
                    continue
                if "want" in report:
                    await self._hand_over(runner, str(report["want"]))
                    continue
                outcome = invocation.on_report(report)
                if self.terminal and outcome.done:
                    await runner.kill()
                    await self.terminal.drain()
                if invocation.has_spools:
                    async with self.supervisor.io_phase(IoPhase.STORING):
                        await invocation.store_outputs(outcome.finished, self._transfers)
                if runner.scratch:
                    await collect_outbox(invocation, runner.scratch, outcome.finished)
                if outcome.done:
                    retire = report["retire"] or invocation.launch.key is None
                    if retire and invocation.launch.loaded and not self.supervisor.stopping:
                        await self._dismiss(invocation, outcome.finished)
                    self._reusable = not (retire or self.supervisor.stopping)
                    return outcome
                self._context.on_progress(await self._progress(invocation, outcome))
            if report:
                return Outcome(refusal=refusal(self._lease, report["refused"], report["why"]))
            return invocation.on_exit(await runner.kill())
        finally:
            self.invocation = None
            invocation.close_spools()

    async def _hand_over(self, runner: Runner, sha256: str) -> None:
        """Gives a runner an upload of its job's, as an open file."""
        if sha256 == TERMINAL and self._run.job.terminal and not self.terminal:
            self.terminal = Terminal(self._lease.id, self._config.name)
            runner.hand_over(b"+", [self.terminal.theirs.fileno()])
            return
        uploaders = self._run.job.person, *self._run.grant.uploaders
        try:
            async with self.supervisor.io_phase(IoPhase.PREPARING):
                if not re.fullmatch("[0-9a-f]{64}", sha256):
                    raise invalid("its name is no SHA-256")
                # The cache holds everyone's, so the store has to say that it is this person's.
                await find_content(sha256, uploaders, self._transfers)
                with await self._context.workspace.cache.open(
                    uploaded(sha256, uploaders, self._transfers)
                ) as file:
                    runner.hand_over(b"+", [file.fileno()])
        except (MeshdError, OSError, StoppedError) as error:
            runner.hand_over(f"{error} "[:500].encode(errors="replace"), [])

    async def _run_item_by_item(
        self, inputs: list[Any] | None, launch: Launch, runner: Runner, scratch: Scratch
    ) -> Progress:
        """Runs one item or batch at a time, so that the daemon can handle its files before the next."""
        self.supervisor.after(self._run.grant.overrun or OVERRUN_SECONDS, self._hand_back_rest)
        while True:
            start, stop = self._started, self._started + (self._run.job.batch or 1)
            self._started = stop
            part, values = slice_of(self._run, start, stop), inputs and inputs[start:stop]
            invocation = Invocation(part, values, launch, runner, self.supervisor, self._config)
            began, outcome = now(), await self._invoke_with_files(invocation, scratch)
            # The leader sizes leases by this, so the time for the files counts.
            finished = replace(outcome.finished, seconds=max(outcome.finished.seconds, now() - began))
            progress = await self._progress(invocation, replace(outcome, finished=finished))
            if stop >= self._kept or not self._reusable:
                return progress
            self._context.on_progress(replace(progress, ended=False))

    def _hand_back_rest(self) -> None:
        items, self._kept = self._lease.items, self._started
        unstarted = items.slice(self._kept, len(items))
        self._context.on_progress(Progress(self._lease.id, unstarted=unstarted, overran=True))

    async def _invoke_with_files(self, invocation: Invocation, scratch: Scratch) -> Outcome:
        try:
            async with self.supervisor.io_phase(IoPhase.PREPARING):
                await scratch.begin(invocation.run)
        except (MeshdError, OSError) as error:
            self._reusable = False
            errors = {at: {"error": str(error)} for at in range(len(invocation.items))}
            return Outcome(ItemResults(0, [None] * len(errors), errors, 0))
        checkpointer = Checkpointer(invocation, scratch, self._log, self._context.on_progress)
        async with checkpointer.saving_periodically() if scratch.checkpoint else contextlib.nullcontext():
            outcome = await self._invoke(invocation, one_report=True)
        # Nothing may be writing while the files are read.
        ended = None if self._reusable else await invocation.runner.kill()
        if scratch.checkpoint and (outcome.stopped or outcome.finished.values):
            if spent := await checkpointer.finish(outcome, ended):
                self._context.spent_checkpoints[self._lease.id, invocation.items.first] = spent
        else:
            await collect(invocation, scratch, outcome.finished)
        return outcome

    async def _release_runner(self) -> None:
        self.supervisor.detach()
        runner, task = self._runner, asyncio.current_task()
        # When the daemon is ending, the guard kills everything and reports to nobody.
        if runner is None or (task and task.cancelling()):
            return
        reusable = self._reusable and not self.supervisor.stopping
        if not reusable:
            await runner.kill()
        self._context.pool.release(runner, reusable=reusable)


class MemoryEvictor:
    """Frees memory on a machine that is short of it, starting with the item that holds the most."""

    def __init__(self, evict: Callable[[Shed], None]) -> None:
        self._evict = evict
        self._victims: list[LeaseExecution] = []
        self._round_at = -_ONE_SHORTAGE_SECONDS

    def relieve(self, executions: Iterable[LeaseExecution], floor: int, grace: float) -> None:
        """Call it at each reading that is short. Each round stops twice as many as the one before."""
        if any(each.invocation for each in self._victims):
            self._round_at = now()
        if (since := now() - self._round_at) < _ROUND_SECONDS:
            return
        running = {each: each.invocation.runner.memory() for each in executions if each.invocation}
        count = 2 * len(self._victims) if since < _ONE_SHORTAGE_SECONDS and self._victims else 1
        self._victims, self._round_at = sorted(running, key=lambda each: -running[each])[:count], now()
        for execution in self._victims:
            assert execution.invocation is not None
            run, used, found = execution.invocation.run, running[execution], execution.memory_at_start
            # It is at fault if it would not fit even had the owner and the other items taken no more.
            if not run.job.needs.memory and found is not None and found - used < floor < found:
                execution.supervisor.fail(
                    f"it ran the machine out of memory: it held {format_size(used)} of the "
                    f"{format_size(found)} that was free; give needs.memory, so that it goes where it fits",
                    _OFFENDER_GRACE,
                )
            else:
                self._evict(Shed(run.grant.lease.id, grace))

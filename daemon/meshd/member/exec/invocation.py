"""One order to a runner, and what the runner's reports, or its exit, mean for the items.

An item is charged only for what it did itself. One that is stopped from outside is handed back,
whatever its exit code.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

from meshd.base.clock import now
from meshd.config.daemon import Config
from meshd.member.core.events import Progress, Run
from meshd.member.exec.batches import BatchPacker, ItemResults, PackedValues
from meshd.member.exec.guard_link import RunnerExit
from meshd.member.exec.launch import Launch
from meshd.member.exec.output import Spool
from meshd.member.exec.runners import Runner
from meshd.member.exec.supervisor import Supervisor, running_offsets
from meshd.member.scratch.transfers import JobTransfers
from meshd.runner import template
from meshd.runner.channel import BEGAN, GROWTH, OFFSET, REPORTING, SETTING_UP, STDERR, STDOUT
from meshd.runner.programs import describe_exit
from meshd.scheduling.lease_size import OVERRUN_SECONDS
from meshd.scheduling.shares import Holdings
from meshd_protocol.limits import KIB
from meshd_protocol.messages import TAIL_RUNS, Holding, LiveRun, Offsets, Refusal, Tail, TailRequest
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import StoredOutput
from meshd_protocol.units import format_size

# Of the memory limit. If earlier calls grew a runner by more, its death is not the last call's fault.
_BLOATED_SHARE = 1 / 8
_REFUSAL_CHARACTERS = 1000
_DAEMONS_DETAILS = frozenset(("files", "outgrew"))
# Over all the runs of a tail, so that it fits a message beside their output.
_ARGUMENT_CHARACTERS = 64 * KIB


@dataclass(frozen=True)
class Outcome:
    """What became of an invocation's items. Without `done`, more reports will follow."""

    finished: ItemResults = field(default_factory=lambda: ItemResults(0, [], {}, 0))
    unstarted: Ranges = NOTHING
    # The offsets of the items that had started and are handed back.
    stopped: range = range(0)
    refusal: Refusal | None = None
    done: bool = True


def refusal(lease: Holding, kind: Literal["cwd", "path", "start"], why: str) -> Refusal:
    general: Literal["path", "start"] = "start" if kind == "start" else "path"
    return Refusal(
        job=lease.job, token=lease.token, kind=general, why=why[:_REFUSAL_CHARACTERS], cwd=kind == "cwd"
    )


@dataclass(eq=False)
class Invocation:
    """One order to a runner. The items of `run` are the whole lease's, or a slice of them."""

    run: Run
    _inputs: list[Any] | None
    launch: Launch
    runner: Runner
    supervisor: Supervisor
    _config: Config

    def __post_init__(self) -> None:
        self.output = self.runner.capture if self.launch.loaded else self.runner.command_output
        self._spool_folder = self._config.state_dir
        # By offset and stream.
        self._spools: dict[tuple[int, str], Spool] = {}
        # Whether its last item was ended by a signal, with no chance to finish what it was writing.
        self.ended_by_signal = False
        self._began = now()
        # The items before the first have been reported, and those from the second have been handed back.
        self._reported, self._kept = 0, len(self.items)
        self._peak_memory: int | None = None
        # The time that its reported items took, and the CPU time of the one that was interrupted.
        self._reported_seconds = self._interrupted_cpu = 0.0
        described = {
            "argv": self.launch.arguments,
            "templated": self.launch.order["templated"],
            "kind": self.launch.kind,
            "cwd": self.launch.order["cwd"],
            "start": self.run.grant.start,
            "devices": self.launch.devices,
        }
        self.packer = BatchPacker(
            self.run,
            self._config.name,
            self._inputs,
            self.launch.loaded,
            described,
            Holdings.of([self.launch.claim]),
        )

    @property
    def items(self) -> Ranges:
        return self.run.grant.lease.items

    @property
    def seconds(self) -> float:
        """How long the current item has run. A function without a time-out does not stamp its items."""
        return max(0, now() - max(self._began, self.runner.cursor[BEGAN] / 1e6))

    @property
    def running(self) -> range:
        """The offsets of the items that the runner may be on."""
        return self._still_held(running_offsets(self.runner))

    def index(self, offset: int) -> int:
        return next(self.run.job.indexes.of(self.items.slice(offset, offset + 1)))

    def input(self, offset: int) -> Any:
        return self.index(offset) if self._inputs is None else self._inputs[offset]

    async def send(self, *, one_report: bool) -> None:
        grant = self.run.grant
        order = {
            "indexes": [(run.start, run.stop, run.step) for run in self.run.job.indexes.runs(self.items)],
            "inputs": self._inputs,
            "attempt": grant.attempt,
            "start": grant.start,
            "overrun": grant.overrun or OVERRUN_SECONDS,
            "one_report": one_report,
        }
        self._began = now()
        await self.runner.send(self.launch, order)

    async def spool(self, message: dict[str, Any]) -> None:
        """Takes the next bytes of an item's long output."""
        key = message["offset"], message["output"]
        await self._spools.setdefault(key, Spool(self._spool_folder)).add(message["data"])

    async def store_outputs(self, finished: ItemResults, transfers: JobTransfers) -> None:
        """Stores the beginnings of long outputs, and names them in their items' details."""
        lease = self.run.grant.lease
        for offset, stream in list(self._spools):
            if (details := finished.details.get(offset - finished.first)) is not None:
                position = self.items.slice(offset, offset + 1).first
                spool, name = self._spools[offset, stream], f"{lease.id}-{position}-{stream}"
                if spool.error:
                    details["error"] = f"its value cannot be held on the member: {spool.error}"
                    del details[stream], self._spools[offset, stream]
                    continue
                written = await transfers.put(lease.token, name, spool.pieces(), spool.size)
                text = spool.is_text(details[stream])
                stored = StoredOutput(name=name, chunks=written.chunks, size=spool.size, text=text)
                details.setdefault("stored", {})[stream] = stored.model_dump()
                self._spools.pop((offset, stream)).close()

    @property
    def has_spools(self) -> bool:
        return bool(self._spools)

    def close_spools(self, offset: int | None = None) -> None:
        for key in [key for key in self._spools if offset in (None, key[0])]:
            self._spools.pop(key).close()

    def on_report(self, report: dict[str, Any]) -> Outcome:
        if self.supervisor.setup_timed_out:
            return self._setup_refused()
        self._peak_memory = report["peak_memory"] or self._peak_memory
        values = report["values"]
        if report["blocks"]:
            values = PackedValues(report["blocks"], report["count"])
            values = values.unpacked() if self.supervisor.stopping else values
        for details in report["details"].values():
            # A function can write any report. In `files` it could name what another person has in the cache.
            for name in details.keys() & _DAEMONS_DETAILS:
                del details[name]
        first, seconds = report["first"], report["seconds"]
        finished = ItemResults(
            first, values, report["details"], seconds, self._peak_memory, report["cpu_seconds"]
        )
        code = finished.details.get(len(values) - 1, {}).get("exit_code", 0)
        # A shell reports a child's signal as 128 more.
        self.ended_by_signal = code < 0 or 128 < code < 160
        if stopped := self._interrupted(report):
            at = stopped.start - finished.first
            self._peak_memory = finished.details.get(at, {}).get("peak_memory", self._peak_memory)
            finished = finished.part(0, min(max(0, at), len(values)))
            self._interrupted_cpu = max(0, report["cpu_seconds"] - finished.cpu_seconds)
        self._reported_seconds += finished.seconds if finished.values else 0
        count, failed_offset = len(finished.values), self.supervisor.failed_offset
        if failed_offset is not None and 0 <= (at := failed_offset - finished.first) < count:
            finished = replace(finished, values=[*values[:at], None, *values[at + 1 : count]])
            finished.details.setdefault(at, {}).update(self._failure())
        if not self.launch.loaded:
            for at, details in finished.details.items():
                if "skipped" in details or "over_limit" in details:
                    self._check_output(finished.first + at, details)
        self._reported, self._kept = self._reported + count, report["kept"]
        if self.launch.loaded or self.run.rules.endless:
            for at, captured in self.output.take(finished.first, finished.first + count).items():
                finished.details.setdefault(at, {}).update(captured)
        unstarted = self.items.slice(report["kept"], len(self.items))
        return Outcome(finished, unstarted, stopped if report["done"] else range(0), done=report["done"])

    def on_exit(self, ended: RunnerExit) -> Outcome:
        """Decides which item, if any, is at fault for a runner that died before its last report."""
        supervisor = self.supervisor
        self._peak_memory, self.ended_by_signal = ended.peak_memory or self._peak_memory, True
        self.close_spools()
        setting_up = self.runner.cursor[OFFSET] == SETTING_UP
        offsets = range(0) if setting_up else self.running
        if supervisor.setup_timed_out:
            return self._setup_refused()
        if supervisor.failed_offset is not None:
            offsets = range(supervisor.failed_offset, supervisor.failed_offset + 1)
            failure = self._failure()
        elif supervisor.stopping or ended.verdict == "expired" or len(offsets) > 1:
            if offsets and self.launch.kind == "function":
                offsets = self._still_held(supervisor.interrupted) if supervisor.interrupted else offsets
            return Outcome(stopped=offsets)
        elif ended.verdict == "memory":
            error = f"it used more memory than the {format_size(self.launch.memory_limit)} of "
            error += "max_memory" if self.launch.memory_limit == self.run.job.max_memory else "needs.memory"
            if setting_up and self._may_grow:
                offsets = range(self._reported, self._reported + 1)
            elif setting_up:
                return self._refused(f"while it was set up, {error}")
            bloated = self.runner.cursor[GROWTH] > self.launch.memory_limit * _BLOATED_SHARE
            failure = {"error": error} if bloated else self._over_memory(error)
        elif setting_up:
            why = f"its runner died while starting, {describe_exit(ended.code)}"
            return self._refused(ended.error or ": ".join(filter(None, (why, self.runner.capture.last_line))))
        else:
            failure = {"error": f"its runner died: {describe_exit(ended.code)}"}
        if not offsets and (ran := self.runner.cursor[REPORTING]):
            # It died packing its report. Uncharged, values too large for its memory would be made for ever.
            offsets = range(ran - 1, ran)
        if not offsets or offsets.start < self._reported:
            return Outcome()
        details = self.output.take(offsets.start, offsets.stop).get(0, {}) | failure
        # Its last words stand in for a traceback.
        details.setdefault("stderr", details.pop("log_stderr", b""))
        seconds = max(self.seconds, OVERRUN_SECONDS)
        return Outcome(ItemResults(offsets.start, [None], {0: details}, seconds, self._peak_memory))

    def progress(self, outcome: Outcome) -> Progress:
        batches, stopped = list(self.packer.batches(outcome.finished)), outcome.stopped
        if stopped:
            details = self.output.take(stopped.start, stopped.start + 1).get(0, {})
            details["peak_memory"] = self._peak_memory
            seconds = max(0, min(self.seconds, now() - self._began - self._reported_seconds))
            batches.append(self.packer.stopped(stopped.start, details, seconds, self._interrupted_cpu))
        return Progress(
            self.run.grant.lease.id,
            tuple(batches),
            unstarted=outcome.unstarted,
            evicted=self.items.slice(stopped.start, stopped.stop) if stopped else NOTHING,
            refusal=outcome.refusal,
            overran=not outcome.done,
            ended=outcome.done,
        )

    def _still_held(self, offsets: range) -> range:
        return range(max(offsets.start, self._reported), min(offsets.stop, self._kept))

    def _interrupted(self, report: dict[str, Any]) -> range:
        supervisor = self.supervisor
        if not supervisor.stopping or supervisor.failed_offset is not None:
            return range(0)
        if self.launch.kind == "function" or self.run.job.terminal:
            # A function may handle TERM, and then return or raise as if its work were done. A shell's
            # hang-up can end it before its runner has had the TERM.
            return self._still_held(supervisor.interrupted)
        offset = report["interrupted"]
        return range(0) if offset is None else range(offset, offset + 1)

    def _check_output(self, offset: int, details: dict[str, Any]) -> None:
        """Fails a command's item whose output is wanted and could not be kept whole."""
        keep = "none" if self.run.rules.endless else self.run.job.results
        over_limit = details.pop("over_limit", False)
        wanted = keep == "all" or (keep == "failures" and "error" in details)
        lost = [(key[1], each.error) for key, each in self._spools.items() if key[0] == offset and each.error]
        if lost or over_limit or not wanted:
            self.close_spools(offset)
        if lost and wanted:
            details.setdefault("error", f"its {lost[0][0]} cannot be held on the member: {lost[0][1]}")
        elif over_limit and self.launch.order["whole_output"]:
            quota = format_size(self.launch.order["output_limit"])
            error = f"its output is over the quota of {quota} a job ([limits] job_bytes); write it to a file"
            details.update(self._over_limit(error), truncated=True)

    def _over_limit(self, error: str) -> dict[str, Any]:
        """The details of a failure that would only happen again, unless the job asks for attempts."""
        return {"error": error} if self.run.job.attempts else {"error": error, "no_retry": True}

    @property
    def _may_grow(self) -> bool:
        return self.launch.memory_limit < (self.run.job.max_memory or 0)

    def _over_memory(self, error: str) -> dict[str, Any]:
        return (
            {"error": error, "outgrew": self.launch.memory_limit}
            if self._may_grow
            else self._over_limit(error)
        )

    def _refused(self, why: str) -> Outcome:
        return Outcome(refusal=refusal(self.run.grant.lease, "start", why))

    def _setup_refused(self) -> Outcome:
        timeout = self.run.job.setup_timeout
        return self._refused(f"its import and set-up took over {timeout:g} s (setup_timeout)")

    def _failure(self) -> dict[str, Any]:
        """The details of the item that the supervisor failed. One that exhausted memory may fit elsewhere."""
        error = self.supervisor.failure
        return self._over_limit(error) if self.supervisor.timed_out else {"error": error}


def slice_of(run: Run, start: int, stop: int) -> Run:
    lease = run.grant.lease
    part = lease.model_copy(update={"items": lease.items.slice(start, stop)})
    return replace(run, grant=run.grant.model_copy(update={"lease": part}))


def tail(request: TailRequest, invocations: Iterable[Invocation]) -> Tail:
    """Answers the leader's question of what a job's running items are, and what they have printed so far."""
    found = list(islice(_running_items(request, invocations), TAIL_RUNS))
    read = {(each.lease, each.item): each for each in request.offsets}
    runs: list[LiveRun] = []
    left = request.most_bytes
    for invocation, offset, item in found:
        lease = invocation.run.grant.lease
        starts = read.get((lease.id, item)) or Offsets(lease=lease.id, item=item)
        # An even share of what is left, so that one endless stream does not crowd out the others.
        share = left // (len(found) - len(runs))
        stderr = invocation.output.read(offset, STDERR, starts.stderr, share // 2)
        stdout = invocation.output.read(offset, STDOUT, starts.stdout, share - len(stderr.data))
        left -= len(stdout.data) + len(stderr.data)
        run = LiveRun(
            lease=lease.id,
            item=item,
            attempt=invocation.run.grant.attempt,
            rank=lease.part.rank if lease.part else None,
            seconds=invocation.seconds,
            arguments=_arguments(invocation, offset, _ARGUMENT_CHARACTERS // len(found)),
            directory=invocation.launch.order["cwd"],
            devices=invocation.launch.devices,
            peak_memory=invocation.runner.peak_memory(),
            stdout=stdout,
            stderr=stderr,
        )
        runs.append(run)
    return Tail(runs=runs)


def _running_items(
    request: TailRequest, invocations: Iterable[Invocation]
) -> Iterator[tuple[Invocation, int, int]]:
    for invocation in invocations:
        if invocation.launch.token == request.token:
            offsets = invocation.running
            items = invocation.items.slice(offsets.start, offsets.stop)
            for offset, item in zip(offsets, items, strict=False):
                if request.item in (None, item):
                    yield invocation, offset, item


def _arguments(invocation: Invocation, offset: int, max_characters: int) -> list[str] | None:
    arguments = invocation.launch.arguments
    if invocation.launch.kind == "command":
        index, value = invocation.index(offset), invocation.input(offset)
        arguments = template.filled(
            arguments, invocation.launch.order["templated"], index, value, invocation.run.job.shell
        )
    return arguments if sum(len(each) + 1 for each in arguments) <= max_characters else None

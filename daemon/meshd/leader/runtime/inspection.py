"""Answers `logs`, `inputs`, `terminal` and an item's status, from the store and the job's members."""

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from meshd.base.clock import now
from meshd.leader.events import InputsPlan, ItemPlan, ItemsPlan, RunsPlan
from meshd.leader.log.indexes import Trace, TraceKind
from meshd.leader.runtime.items import item_page
from meshd.leader.runtime.results import ResultCache
from meshd.leader.runtime.transcript import Cursor, Transcript, clipped, cursor_of, offset_of
from meshd.runner import template
from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.answers import Ending, InputsPage, ItemRun, ItemStatus, LogPage
from meshd_protocol.api import LONGEST_WAIT, LogsRequest, TerminalRequest
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.job import JobDocument
from meshd_protocol.journal import Admitted
from meshd_protocol.limits import KIB, MIB
from meshd_protocol.messages import TAIL_BYTES, LiveRun, Output, Tail, TailRequest
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch, with_text
from meshd_protocol.terminal import TerminalInput, TerminalOutput

_POLL_SECONDS = 0.2
_TAIL_SECONDS = 0.75
# Other members' items are shown once they end.
_MAX_MEMBERS_ASKED = 128
# A page of logs stops here, even if the batches that it has read held no output.
_READING_SECONDS = 0.25
# JSON can take six bytes for one.
_ROOM = {codec.Format.MSGPACK: TAIL_BYTES, codec.Format.JSON: 128 * KIB}
_MAX_RUNS = 200
# Of an item's older runs, only what the batch's header says is shown once this much has been read.
_STATUS_BYTES = 40 * MIB
_MAX_INPUT = 32 * KIB
_MAX_TEXT = 8000
_INPUTS_BYTES = 800 * KIB
_TERMINAL_SECONDS = 2.0
Replan = Callable[[], Awaitable[RunsPlan]]


@dataclass(eq=False)
class Inspector:
    _store: Store
    _cache: ResultCache

    async def status(self, plan: RunsPlan, item: ItemPlan) -> ItemStatus:
        live, value = await self._details_of_live(plan), await self._input(plan, item)
        found: list[tuple[Trace, ItemRun | None]] = []
        leases, budget = set(), _STATUS_BYTES
        for trace in reversed(item.traces[-_MAX_RUNS:]):
            if trace.kind is not TraceKind.STORED:
                found.append((trace, None))
            # A lease runs an item once, so a second batch under it is a copy.
            elif (batch := await self._cache.batch(trace.seq, plan.tokens)) and batch.lease not in leases:
                leases.add(batch.lease)
                budget -= batch.size
                body = await self._body(batch) if budget >= 0 or not found else Body()
                found.append((trace, stored_run(plan, item, value, batch, body)))
        running = [live_run(member, run) for member, run in live if run.lease not in leases]
        has_input = plan.admitted.upload or plan.document.inputs is not None
        text = codec.to_json(value)
        return ItemStatus(
            job=plan.admitted.job,
            index=item.index,
            state="running" if running and item.state == "queued" else item.state,
            input=None if not has_input else value if len(text) <= _MAX_INPUT else clipped(text, _MAX_TEXT),
            runs=with_interruptions(found[::-1]) + running,
            earlier_runs=max(0, len(item.traces) - _MAX_RUNS),
        )

    async def logs(
        self, plan: RunsPlan, request: LogsRequest, form: codec.Format, replan: Replan
    ) -> dict[str, Any]:
        deadline = now() + min(request.wait, LONGEST_WAIT)
        given = request.cursor
        cursor = cursor_of(given, plan) if given else await self._first_cursor(plan, request)
        while True:
            page = await self._page(plan, Transcript(plan, request, cursor, _ROOM[form]))
            if page.entries or page.more or page.final or now() >= deadline:
                break
            await asyncio.sleep(min(_POLL_SECONDS, deadline - now()))
            plan = await replan()
            cursor = cursor_of(page.cursor, plan)
        answer = page.model_dump()
        if form is codec.Format.JSON:
            answer["entries"] = list(map(with_text, answer["entries"]))
        return answer

    async def inputs(self, plan: InputsPlan, form: codec.Format) -> InputsPage:
        values = await self._inputs(plan.admitted, plan.document, plan.items)
        rows = list(zip(plan.document.indexes.of(plan.items), values, strict=True))
        while len(rows) > 1 and len(codec.dump({"items": rows}, form)) > _INPUTS_BYTES:
            del rows[len(rows) // 2 :]
        left_out = plan.items.slice(len(rows), len(rows) + 1)
        return InputsPage(items=rows, next=left_out.first if left_out else plan.next)

    async def items(self, plan: ItemsPlan) -> dict[str, Any]:
        admitted, document = plan.admitted, plan.document

        async def read(seq: int) -> tuple[ResultBatch, Body] | None:
            # A cached batch would not let the beacon in.
            await asyncio.sleep(0)
            batch = await self._cache.batch(seq, (admitted.token, *admitted.lineage))
            if batch is None:
                return None
            # A spilled body is one item's, and its header says enough.
            return batch, Body() if batch.spilled else await self._body(batch)

        has_inputs = admitted.upload or document.inputs is not None
        given = plan.items & Ranges.span(0, admitted.total)
        return await item_page(
            plan, await self._inputs(admitted, document, given) if has_inputs else None, read
        )

    async def terminal(self, plan: RunsPlan, request: TerminalRequest) -> TerminalOutput:
        """Passes the request on to the member that runs the job."""
        if not plan.document.terminal:
            raise invalid(f"job {request.job} has no terminal")
        wait = min(request.wait, _TERMINAL_SECONDS)
        passed = TerminalInput(
            token=plan.admitted.token, wait=wait, **request.model_dump(exclude={"job", "wait"})
        )
        if not plan.holders:
            return TerminalOutput()
        subject = self._store.subjects.member("terminal", plan.holders[0])
        reply = await self._store.link.request(
            subject, codec.encode(passed), timeout=wait + _TERMINAL_SECONDS
        )
        return codec.decode(TerminalOutput, reply)

    async def _first_cursor(self, plan: RunsPlan, request: LogsRequest) -> Cursor:
        if (item := plan.item) is None:
            return Cursor(token=plan.admitted.token, seq=max(0, plan.last_seq - 1) if request.latest else 0)
        stored = [each.seq for each in item.traces if each.kind is TraceKind.STORED]
        last = await self._cache.batch(stored[-1], plan.tokens) if stored else None
        attempts = [run.attempt for _, run in await self._details_of_live(plan)]
        latest = max([last.attempt if last else 0, *attempts])
        if request.attempt is None:
            return Cursor(token=plan.admitted.token, least_attempt=latest)
        if request.attempt > max(latest, item.attempt - 1) and (plan.final or not request.wait):
            had = f"its latest is {latest}" if latest else "it has not run"
            which = f"item {item.index} of job {request.job}"
            raise invalid(f"{which} has had no attempt {request.attempt}; {had}")
        return Cursor(token=plan.admitted.token)

    async def _page(self, plan: RunsPlan, transcript: Transcript) -> LogPage:
        deadline, seqs = now() + _READING_SECONDS, iter(transcript.seqs_of_item())
        while found := await self._next(plan, transcript.seq, next(seqs, None)):
            seq, batch = found
            if batch is None or not transcript.wants_stored(batch):
                transcript.pass_over(seq, batch)
            elif not await self._add_stored(transcript, seq, batch):
                return transcript.page()
            if now() > deadline:
                return transcript.page()
        transcript.caught_up()
        if members := plan.holders[:_MAX_MEMBERS_ASKED]:
            for member, run in await self._live(members, transcript.tail_request(len(members))):
                transcript.live(member, run)
        return transcript.page()

    async def _add_stored(self, transcript: Transcript, seq: int, batch: ResultBatch) -> bool:
        body, windows = await self._body(batch), {}
        for item, stream, stored, end, sent in transcript.long_outputs(batch, body):
            data = await self._cache.output(batch.token, stored, end, sent, max(0, transcript.room))
            windows[item, stream] = Output(at=sent, data=data, end=stored.size + len(end))
        return transcript.stored(seq, batch, body, windows)

    async def _next(
        self, plan: RunsPlan, after: int, of_item: int | None
    ) -> tuple[int, ResultBatch | None] | None:
        if plan.item:
            return None if of_item is None else (of_item, await self._cache.batch(of_item, plan.tokens))
        found = await self._cache.following(after, plan.admitted.token) if after < plan.last_seq else None
        return found if found and found[0] <= plan.last_seq else None

    async def _body(self, batch: ResultBatch) -> Body:
        try:
            return await self._cache.body(batch)
        except MeshdError as error:
            # A service's old output is trimmed. What is left of a damaged store is still worth showing.
            if error.code != ErrorCode.RESULTS_LOST:
                raise
            return Body()

    async def _details_of_live(self, plan: RunsPlan) -> list[tuple[str, LiveRun]]:
        position = plan.item.position if plan.item else None
        request = TailRequest(token=plan.admitted.token, item=position, most_bytes=0)
        return await self._live(plan.holders[:_MAX_MEMBERS_ASKED], request)

    async def _live(self, members: list[str], request: TailRequest) -> list[tuple[str, LiveRun]]:
        data = codec.encode(request)

        async def ask(member: str) -> list[tuple[str, LiveRun]]:
            subject = self._store.subjects.member("tail", member)
            try:
                reply = await self._store.link.request(subject, data, timeout=_TAIL_SECONDS)
                tail = codec.decode(Tail, reply)
            except MeshdError:
                return []
            return [(member, run) for run in tail.runs]

        runs = [run for runs in await asyncio.gather(*map(ask, members)) for run in runs]
        return sorted(runs, key=lambda each: (each[1].item, each[1].rank or 0))

    async def _input(self, plan: RunsPlan, item: ItemPlan) -> Any:
        """Reads the item's input, which `{}` stands for."""
        if item.position >= plan.admitted.total:
            if not (where := plan.appended):
                return None
            chunk = where.data or await self._store.blobs.get(
                self._store.subjects.object(plan.admitted.token, where.name, "0")
            )
            return codec.unpack(chunk)[item.position - where.start]
        return (await self._inputs(plan.admitted, plan.document, Ranges.of([item.position])))[0]

    async def _inputs(self, admitted: Admitted, document: JobDocument, items: Ranges) -> list[Any]:
        """Reads the inputs that came with the job, of items that are all in one chunk."""
        start, values = 0, document.inputs
        if items and admitted.upload:
            at = bisect_right(admitted.chunks, items.first)
            start, stop = admitted.chunks[at - 1 : at + 1]
            subject = self._store.inputs_subject(admitted.upload, start, stop)
            values = codec.unpack(await self._store.blobs.get(subject))
        return (
            list(document.indexes.of(items)) if values is None else [values[each - start] for each in items]
        )


def stored_run(plan: RunsPlan, item: ItemPlan, value: Any, batch: ResultBatch, body: Body) -> ItemRun:
    """Describes the item's run in a stored batch. `value` is what its placeholders stood for."""
    details, run = body.details.get(offset_of(batch, item.position) or 0, {}), body.run or {}
    failed = item.position in batch.failed
    arguments = run.get("argv", plan.document.command)
    if arguments and run.get("kind", "command") == "command":
        arguments = template.filled(arguments, run.get("templated"), item.index, value, plan.document.shell)
    error = details.get("error", batch.error) if failed else None
    return ItemRun(
        attempt=batch.attempt,
        member=batch.member,
        rank=batch.part.rank if batch.part else None,
        ending="stopped" if batch.stopped else "failed" if failed else "succeeded",
        exit_code=details.get("exit_code"),
        error=error and clipped(error, _MAX_TEXT),
        arguments=_shortened(arguments),
        directory=run.get("cwd"),
        devices=run.get("devices") or [],
        peak_memory=details.get("peak_memory") or run.get("peak_memory"),
        seconds=batch.seconds if len(batch.items) <= 1 else details.get("seconds"),
        cpu_seconds=batch.use.cpu_seconds
        if batch.use and len(batch.items) == 1
        else details.get("cpu_seconds"),
    )


def live_run(member: str, run: LiveRun) -> ItemRun:
    shown = run.model_dump(include={"attempt", "rank", "directory", "devices", "peak_memory", "seconds"})
    return ItemRun(member=member, ending="running", arguments=_shortened(run.arguments), **shown)


def with_interruptions(found: list[tuple[Trace, ItemRun | None]]) -> list[ItemRun]:
    """Adds the runs that have no batch, and joins the two halves of each eviction."""
    # One is known twice: from the journal, and from the batch that holds what the run printed.
    runs: list[ItemRun] = []
    # By member and attempt, where the run is that has only one of the two so far.
    halves: dict[tuple[str, int, TraceKind], int] = {}
    for trace, stored in found:
        ending: Ending = "lost" if trace.kind is TraceKind.LOST else "evicted"
        run = stored or ItemRun(attempt=trace.attempt, member=trace.member, ending=ending)
        if run.ending in ("stopped", "evicted"):
            other = TraceKind.EVICTED if stored else TraceKind.STORED
            if (at := halves.pop((run.member, run.attempt, other), None)) is not None:
                runs[at] = (stored or runs[at]).model_copy(update={"ending": "evicted"})
                continue
            halves[run.member, run.attempt, trace.kind] = len(runs)
        runs.append(run)
    return runs


def _shortened(arguments: list[str] | None) -> list[str] | None:
    if arguments is None:
        return None
    shown, room = [], _MAX_TEXT
    for each in arguments:
        shown.append(clipped(each, room))
        if (room := room - len(each) - 1) < 0:
            break
    return shown

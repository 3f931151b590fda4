"""Reads a job's results a page at a time, in item order. A record is built only when it is asked for."""

from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Any

from meshd.client.connection import POLL_SECONDS, JobProxy, abandon, start_request
from meshd_protocol.answers import BatchPage, JobStatus, cursor_text
from meshd_protocol.errors import MeshdError
from meshd_protocol.models import validate
from meshd_protocol.ranges import Indexes, Ranges
from meshd_protocol.results import Body, ResultBatch, records_at


class ItemFailedError(MeshdError):
    """An item used all of its attempts. `record` is its result record."""

    def __init__(self, job: int, record: dict[str, Any]) -> None:
        where = f"item {record['index']} of job {job} failed on {record['member']}"
        traceback = record.get("stderr", "")[-8000:]
        super().__init__("item_failed", f"{where}: {record.get('error')}\n{traceback}".rstrip())
        self.job = job
        self.record = record

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.job, self.record)


class JobFailedError(MeshdError):
    """The job ended before all of its items had run. `status` says how."""

    def __init__(self, status: JobStatus) -> None:
        because = f": {status.reason}" if status.reason else ""
        super().__init__("job_failed", f"job {status.id} ended {status.state}{because}")
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status,)


@dataclass
class _SharedBatch:
    """A stored batch, and its body once that has been loaded. Several slices can share it."""

    batch: ResultBatch
    indexes: Indexes
    body: Body | None = None


@dataclass(frozen=True)
class BatchSlice:
    """Consecutive items of one batch. They begin at `offset` in its columns."""

    source: _SharedBatch
    start: int
    stop: int
    offset: int

    @property
    def body(self) -> Body:
        assert self.source.body is not None
        return self.source.body

    @property
    def failed(self) -> Ranges:
        return self.source.batch.failed & Ranges.span(self.start, self.stop)

    @property
    def only_values(self) -> bool:
        """Whether every item succeeded and left nothing but its value, so that `values` says it all."""
        return not (self.body.details or self.failed)

    def values(self) -> list[Any]:
        """The values of the items before the first failure."""
        stop = failed.first if (failed := self.failed) else self.stop
        values, count = self.body.values or [], stop - self.start
        return values if count == len(values) else values[self.offset : self.offset + count]

    def records(self, items: Ranges | None = None) -> Iterator[dict[str, Any]]:
        chosen = Ranges.span(self.start, self.stop) if items is None else items
        offsets = (position - self.start + self.offset for position in chosen)
        return records_at(self.source.batch, self.body, chosen, self.source.indexes, offsets)


@dataclass(frozen=True)
class ResultPage:
    """The next results of a job, which may be none, and its status at the time."""

    status: JobStatus
    slices: list[BatchSlice]
    # The job's token, and those of the jobs that it retries.
    tokens: tuple[str, ...] = ()

    @property
    def has_files(self) -> bool:
        """Whether an item of it has succeeded and left files."""
        slices = (each for each in self.slices if each.source.batch.files_size)
        return any("files" in record and record["ok"] for each in slices for record in each.records())

    def records(self) -> Iterator[dict[str, Any]]:
        """The result records, with `stdout` and `stderr` as bytes. Of a long output they hold the end."""
        for each in self.slices:
            yield from each.records()


def _slices(page: BatchPage, indexes: Indexes) -> Iterator[BatchSlice]:
    for part in page.parts:
        source = _SharedBatch(part.batch, indexes)
        offsets = part.items.offsets_in(part.batch.items)
        for (start, stop), (offset, _) in zip(part.items.spans(), offsets, strict=True):
            yield BatchSlice(source, start, stop, offset)


async def read_pages(
    job: JobProxy,
    *,
    failed: bool = False,
    follow: bool = True,
    inputs: bool = True,
    in_order: bool = True,
    wait: float = POLL_SECONDS,
) -> AsyncGenerator[ResultPage, None]:
    """Yields the job's results. With `follow` a page comes at least every `wait` seconds, even an empty one.

    Without `inputs`, only the records of a batch with a failure have theirs.
    """
    wait = wait if follow else 0.0
    request = {"batches": True, "in_order": follow and in_order, "failed": failed, "wait": wait}
    first = page = await _request_page(job, request)
    indexes, tokens = Indexes.of_job(page.array), (page.token, *page.lineage)
    due = page.status.failed + (0 if failed else page.status.succeeded)
    # The cursor of the pages that have been handed over whole.
    taken = None
    while page.token == first.token:
        waiting = sorted(_slices(page, indexes), key=lambda each: -each.start)
        # Gaps count as delivered, so that an item that finishes late cannot come out of order.
        cursor = cursor_text(Ranges.span(0, waiting[0].stop)) if waiting and in_order else page.cursor
        due -= sum(each.stop - each.start for each in waiting)
        last = page.final or (not follow and (due <= 0 or not page.parts))
        # The leader fills the next page while this one is decoded and used.
        following = {**request, "cursor": cursor} | ({"discard": taken} if job.discarding and taken else {})
        prefetch = None if last else await start_request(_request_page(job, following))
        try:
            ready: list[BatchSlice] = []
            while waiting:
                ready.append(waiting.pop())
                await _load_body(job, ready[-1].source, inputs=inputs)
                if ready[-1].source.batch.spilled:
                    # A page can name gigabytes of these, so each is handed over before the next is read.
                    yield ResultPage(page.status, ready, tokens)
                    ready = []
            yield ResultPage(page.status, ready, tokens)
            if prefetch is None:
                return
            page, taken = await prefetch, cursor
        finally:
            abandon(prefetch)
    raise job.id_reused()


async def _request_page(job: JobProxy, request: dict[str, Any]) -> BatchPage:
    following = bool(request["wait"])
    page = validate(BatchPage, await job.call("results", following=following, **request))
    job.observe(page.status, following=following)
    return page


async def _load_body(job: JobProxy, source: _SharedBatch, *, inputs: bool) -> None:
    if source.body is not None:
        return
    pieces = [source.batch.body]
    if stored := source.batch.spilled:
        pieces += [chunk async for chunk in job.chunks(stored.name, stored.chunks)]
    source.body = Body.unpacked(b"".join(pieces), inputs=inputs or bool(source.batch.failed))

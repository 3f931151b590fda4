"""Reads a job's results and logs a page at a time."""

from collections.abc import AsyncGenerator
from typing import Any

from meshd.client.ahead import begun, give_up
from meshd.client.connection import POLL_SECONDS
from meshd.client.failures import ItemFailedError, JobFailedError
from meshd.client.job_link import JobLink
from meshd.client.pages import Page, Source, Stretch, stretches_of
from meshd_protocol.answers import BatchPage, LogEntry, LogPage, RecordPiece, cursor_text
from meshd_protocol.indexes import Indexes
from meshd_protocol.job import JobState
from meshd_protocol.limits import KIB
from meshd_protocol.models import validate
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, StoredOutput, stored_outputs, with_text, without_stored

# A smaller map keeps its values and logs, like any other job.
_KEPT_BYTES = 16 * KIB


async def pages(
    job: JobLink, *, failed: bool = False, follow: bool = True, inputs: bool = True
) -> AsyncGenerator[Page, None]:
    """While following, a page comes at least every `POLL_SECONDS`, even if it is empty.

    Without `inputs`, only the records of a batch with a failure have theirs.
    """
    request = {"batches": True, "in_order": follow, "failed": failed, "wait": POLL_SECONDS * follow}
    first = page = await _page(job, request)
    indexes, tokens = Indexes.of_job(page.array), (page.token, *page.lineage)
    due = page.status.failed + (0 if failed else page.status.succeeded)
    while page.token == first.token:
        waiting = sorted(stretches_of(page, indexes), key=lambda stretch: -stretch.start)
        # Gaps count as delivered, so that an item that finishes late cannot come out of order.
        cursor = cursor_text(Ranges.span(0, waiting[0].stop)) if waiting else page.cursor
        due -= sum(stretch.stop - stretch.start for stretch in waiting)
        last = page.final or (not follow and (due <= 0 or not page.parts))
        # The leader fills the next page while this one is decoded and used.
        following = None if last else await begun(_page(job, {**request, "cursor": cursor}))
        try:
            ready: list[Stretch] = []
            while waiting:
                ready.append(waiting.pop())
                await _load(job, ready[-1].source, inputs=inputs)
                if ready[-1].source.batch.spilled:
                    # A page can name gigabytes of these, so each is handed over before the next is read.
                    yield Page(page.status, ready, tokens)
                    ready = []
            yield Page(page.status, ready, tokens)
            if following is None:
                return
            page = await following
        finally:
            give_up(following)
    raise job.replaced()


async def _page(job: JobLink, request: dict[str, Any]) -> BatchPage:
    following = request["in_order"]
    page = validate(BatchPage, await job.call("results", following=following, **request))
    job.noted(page.status, following=following)
    return page


async def _load(job: JobLink, source: Source, *, inputs: bool) -> None:
    if source.body is not None:
        return
    pieces = [source.batch.body]
    if stored := source.batch.spilled:
        pieces += [chunk async for chunk in job.chunks(stored.name, stored.chunks)]
    source.body = Body.unpacked(b"".join(pieces), inputs=inputs or bool(source.batch.failed))


def beginning_of(job: JobLink, stored: StoredOutput) -> AsyncGenerator[bytes, None]:
    """What comes before the end that a record holds of a long output."""
    return job.chunks(stored.name, stored.chunks)


async def whole(job: JobLink, record: dict[str, Any]) -> dict[str, Any]:
    """The record with all of its long outputs."""
    if "stored" not in record:
        return record
    outputs = {
        stream: b"".join([*[chunk async for chunk in beginning_of(job, stored)], record[stream]])
        for stream, stored in stored_outputs(record).items()
    }
    return without_stored(record) | outputs


async def json_pieces(job: JobLink, index: int) -> AsyncGenerator[str, None]:
    """One whole record as JSON text, however long it is."""
    offset: int | None = 0
    while offset is not None:
        piece = validate(RecordPiece, await job.call("record", following=True, index=index, offset=offset))
        offset = piece.next
        yield piece.text


async def value_lists(job: JobLink) -> AsyncGenerator[list[list[Any]], None]:
    """Every item's value in order, in a few lists for each page. It raises where a value is missing."""
    position, size, told_of_files = 0, 0, False
    async for page in pages(job, inputs=False):
        if not told_of_files and page.has_files:
            told_of_files = True
            job.connection.notify(f"job {job.id} left files; to get them, call job({job.id}).fetch(folder)")
        lists: list[list[Any]] = []
        for stretch in page.stretches:
            if stretch.start != position:
                yield lists
                raise JobFailedError(page.status)
            lists.append(stretch.values())
            if failed := stretch.failed:
                yield lists
                raise ItemFailedError(job.id, with_text(next(stretch.records(failed))))
            position, size = stretch.stop, size + stretch.source.batch.size
        yield lists
    if page.status.state is not JobState.DONE and (position < page.status.total or not position):
        raise JobFailedError(page.status)
    job.consumed = size > _KEPT_BYTES and not told_of_files


async def log_pages(
    job: JobLink,
    index: int | None = None,
    *,
    attempt: int | None = None,
    rank: int | None = None,
    follow: bool = False,
) -> AsyncGenerator[list[LogEntry], None]:
    """While following, a page comes at least every `POLL_SECONDS`, even if it is empty."""
    request: dict[str, Any] = {
        "index": index,
        "attempt": attempt,
        "rank": rank,
        "wait": POLL_SECONDS * follow,
    }
    while True:
        page = validate(LogPage, await job.call("logs", following=follow, **request))
        yield page.entries
        if page.final or not (follow or page.more):
            return
        request["cursor"] = page.cursor

"""A handle on one job."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Coroutine
from typing import Any, Self
from uuid import uuid4

from meshd.client import fetching
from meshd.client.connection import POLL_SECONDS, Connection
from meshd.client.failures import ItemFailedError, JobFailedError
from meshd.client.pages import Page, Source, Stretch, stretches_of
from meshd.client.readiness import ready_urls
from meshd.client.sending import Parcel
from meshd_protocol.answers import (
    Accepted,
    BatchPage,
    Endpoints,
    ItemStatus,
    JobStatus,
    LogEntry,
    LogPage,
    Retried,
    cursor_text,
)
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.indexes import Indexes
from meshd_protocol.job import JobState
from meshd_protocol.models import validate
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, with_text


class AsyncJob:
    """`reason` is why the job could not run when last heard of, or why it ended early."""

    def __init__(self, connection: Connection, job_id: int) -> None:
        self.id = job_id
        self.reason: str | None = None
        self._told: str | None = None
        self.ended = False
        self._connection = connection
        self._submitted_at: float | None = None

    @classmethod
    def accepted(cls, connection: Connection, answer: Accepted) -> Self:
        """A new job. If it cannot run, that is told at once."""
        job = cls(connection, answer.job)
        job.reason = answer.reason
        job._tell(answer.state or JobState.WAITING, answer.reason)
        return job

    def __repr__(self) -> str:
        return f"<meshd job {self.id}>"

    async def status(self) -> JobStatus:
        return self._noted(validate(JobStatus, await self._call("status")))

    async def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns the final status, whichever it is. Raises `TimeoutError` if the job is still open."""
        # First, so that a fleet out of reach is not taken for a slow job, and a timeout of 0 still looks.
        status = await self.status()
        try:
            async with asyncio.timeout(timeout):
                while not status.state.final:
                    answer = await self._call("wait", following=True, timeout=POLL_SECONDS)
                    status = self._noted(validate(JobStatus, answer), following=True)
        except TimeoutError:
            raise TimeoutError(f"job {self.id} is still {status.state}") from None
        return status

    async def cancel(self) -> JobStatus:
        """Returns at once; `wait` tells when its items have stopped. A job that has ended stays as it is."""
        if self._submitted_at is not None:
            # The id must still be this job's, and not one that a wiped store gave to someone else.
            await self.status()
        return self._noted(validate(JobStatus, await self._call("cancel")))

    async def forget(self) -> None:
        """Deletes a job that has ended, with its results."""
        await self.status()
        try:
            await self._call("forget")
        except MeshdError as error:
            # The job was there a moment ago, so a try whose answer was lost has done it.
            if error.code != ErrorCode.UNKNOWN_JOB:
                raise

    async def explain(self) -> dict[str, Any]:
        """`job`, `state`, the `reason` why it waits, and `picks`, best first."""
        return await self._call("explain")

    async def item(self, index: int) -> ItemStatus:
        """One item's state, and each of its runs: where, how it was started, and how it ended."""
        return validate(ItemStatus, await self._call("status", index=index))

    async def retry(self, **changes: Any) -> "AsyncJob":
        """Submits the unsuccessful items again, with `changes` to the document, as a new job.

        Its results include the earlier successes. When every item has succeeded, it is this job.
        """
        # The key makes one job of a request that is repeated.
        options = {"idempotency_key": uuid4().hex} | {k: v for k, v in changes.items() if v is not None}
        parcel = Parcel(options.pop("send", ()))

        def request(send: list[Any]) -> Awaitable[dict[str, Any]]:
            return self._call("retry", options=options | {"send": send} if send else options)

        answer = validate(Retried, await parcel.deliver(self._connection, request))
        if answer.job == self.id:
            self._connection.notify(f"every item of job {self.id} succeeded, so there is nothing to retry")
            return self
        return AsyncJob.accepted(self._connection, answer)

    async def endpoints(self, *, wait: bool = False, timeout: float | None = None) -> list[str]:
        """The URLs of a service's ready replicas. With `wait`, there are none only if the job has ended."""

        async def poll() -> Endpoints:
            later = validate(Endpoints, await self._call("endpoints", following=True, wait=POLL_SECONDS))
            self._tell(later.state, later.reason)
            return later

        now = validate(Endpoints, await self._call("endpoints"))
        return await ready_urls(now, poll, timeout) if wait else now.urls

    async def log_pages(
        self,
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
            page = validate(LogPage, await self._call("logs", following=follow, **request))
            yield page.entries
            if page.final or not (follow or page.more):
                return
            request["cursor"] = page.cursor

    async def logs(
        self,
        index: int | None = None,
        *,
        attempt: int | None = None,
        rank: int | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[LogEntry, None]:
        """What the items, or one of them, have printed so far. With `follow`, until they end."""
        async for entries in self.log_pages(index, attempt=attempt, rank=rank, follow=follow):
            for entry in entries:
                yield entry

    async def results(
        self, *, failed: bool = False, follow: bool = True
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Result records in item order: until the job ends, or without `follow` those there are now."""
        async for page in self.pages(failed=failed, follow=follow):
            for record in page.records():
                yield with_text(record)

    async def fetch(self, folder: fetching.Folder, *, failed: bool = False, follow: bool = True) -> int:
        """Writes collected files to `folder/<index>/`, as `results` gives items. Returns how many.

        They are those of the items that succeeded, or with `failed` those of the others' last attempts.
        """
        pages = self.pages(failed=failed, follow=follow)
        return sum([await self.save(page, folder, failed=failed) async for page in pages])

    async def save(self, page: Page, folder: fetching.Folder, *, failed: bool = False) -> int:
        """`fetch` for one page."""
        return await fetching.save(page, folder, self._download, self._connection.notify, failed=failed)

    async def value_lists(self) -> AsyncGenerator[list[Any], None]:
        """Every item's value in order, many at a time. It raises where a value is missing."""
        position = 0
        async for page in self.pages():
            values: list[Any] = []
            for stretch in page.stretches:
                if stretch.start != position:
                    yield values
                    raise JobFailedError(page.status)
                values += stretch.values()
                if failed := stretch.failed:
                    yield values
                    raise ItemFailedError(self.id, with_text(next(stretch.records(failed))))
                position = stretch.stop
            yield values
        if page.status.state is not JobState.DONE and (position < page.status.total or not position):
            raise JobFailedError(page.status)

    async def pages(self, *, failed: bool = False, follow: bool = True) -> AsyncGenerator[Page, None]:
        """While following, a page comes at least every `POLL_SECONDS`, even if it is empty."""
        request = {"batches": True, "in_order": follow, "failed": failed, "wait": POLL_SECONDS * follow}
        first = page = await self._page(request)
        indexes = Indexes.of_job(page.array)
        due = page.status.failed + (0 if failed else page.status.succeeded)
        while page.token == first.token:
            waiting = sorted(stretches_of(page, indexes), key=lambda stretch: -stretch.start)
            # Gaps count as delivered, so that an item that finishes late cannot come out of order.
            cursor = cursor_text(Ranges.span(0, waiting[0].stop)) if waiting else page.cursor
            due -= sum(stretch.stop - stretch.start for stretch in waiting)
            last = page.final or (not follow and (due <= 0 or not page.parts))
            following = None if last else await _begun(self._page({**request, "cursor": cursor}))
            try:
                ready: list[Stretch] = []
                while waiting:
                    ready.append(waiting.pop())
                    await self._load(ready[-1].source)
                    if ready[-1].source.batch.spilled:
                        # A page can name gigabytes of these, so each is handed over before the next is read.
                        yield Page(page.status, ready)
                        ready = []
                yield Page(page.status, ready)
                if following is None:
                    return
                page = await following
            finally:
                if following and not following.cancel() and not following.cancelled():
                    # A failure that nobody waits for any more would be logged with a traceback.
                    following.exception()
        raise self._replaced()

    async def _page(self, request: dict[str, Any]) -> BatchPage:
        following = request["in_order"]
        page = validate(BatchPage, await self._call("results", following=following, **request))
        self._noted(page.status, following=following)
        return page

    async def _load(self, source: Source) -> None:
        if source.body is not None:
            return
        pieces = [source.batch.body]
        if stored := source.batch.spilled:
            for chunk in range(stored.chunks):
                pieces.append(await self._download(stored.name, chunk))
        source.body = Body.unpacked(b"".join(pieces))

    async def _download(self, name: str, chunk: int) -> bytes:
        data: bytes = (await self._call("download", following=True, object=name, chunk=chunk))["data"]
        return data

    async def _call(self, verb: str, *, following: bool = False, **fields: Any) -> dict[str, Any]:
        try:
            return await self._connection.call(verb, {"job": self.id, **fields}, following=following)
        except MeshdError as error:
            if following and error.code == ErrorCode.UNKNOWN_JOB and self._submitted_at is not None:
                self.ended = True
                raise MeshdError(
                    ErrorCode.RESULTS_LOST, f"the job is gone from the fleet ({error})"
                ) from None
            raise

    def _noted(self, status: JobStatus, *, following: bool = False) -> JobStatus:
        if self._submitted_at not in (None, status.submitted_at):
            raise self._replaced()
        if following:
            self._tell(status.state, status.reason)
        self._submitted_at, self.reason, self.ended = status.submitted_at, status.reason, status.state.final
        return status

    def _tell(self, state: JobState, reason: str | None) -> None:
        if reason not in (None, self._told) and not state.final:
            self._told = reason
            self._connection.notify(f"job {self.id} is {state}: {reason}")

    def _replaced(self) -> MeshdError:
        self.ended = True
        return MeshdError(
            ErrorCode.RESULTS_LOST,
            f"job {self.id} is gone: the store was wiped or rolled back, and reused its id",
        )


async def _begun(request: Coroutine[Any, Any, BatchPage]) -> asyncio.Task[BatchPage]:
    """Sends it now, so that the leader fills the next page while this one is decoded and used."""
    task = asyncio.create_task(request)
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        task.cancel()
        raise
    return task

"""`AsyncJob`: what can be asked of one job, under asyncio. `blocking.py` wraps it as `Job`."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Iterable
from typing import Any
from uuid import uuid4

from meshd.client import retrying
from meshd.client.connection import POLL_SECONDS, JobProxy
from meshd.client.download import FileDownloader, Folder
from meshd.client.items import item_pages
from meshd.client.outcomes import has_objects, with_objects
from meshd.client.pickling import Pickler
from meshd.client.results import ResultPage, read_pages
from meshd.client.upload import Blob, upload_blob
from meshd_protocol import answers, chunks, codec
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.history import ItemPage, ItemRow, Span, Timeline
from meshd_protocol.models import validate
from meshd_protocol.results import stored_outputs, with_text, without_stored
from meshd_protocol.terminal import TerminalOutput

# How long ready replicas wait for one that does not come up.
_STRAGGLER_SECONDS = 30


class AsyncJob:
    """A handle on one job. `AsyncClient` makes it."""

    def __init__(self, proxy: JobProxy, pickler: Pickler | None = None) -> None:
        self._pickler = pickler
        self.id = proxy.id
        self._proxy = proxy
        self._downloaders: dict[tuple[str, bool, bool], FileDownloader] = {}

    def __repr__(self) -> str:
        return f"<meshd job {self.id}>"

    @property
    def reason(self) -> str | None:
        """Why the job could not run when last heard of, or why it ended early."""
        return self._proxy.reason

    async def status(self) -> answers.JobStatus:
        return await self._proxy.status()

    async def wait(self, timeout: float | None = None) -> answers.JobStatus:
        """Returns the final status, whichever it is. Raises `TimeoutError` if the job is still open."""
        # First, so that a fleet out of reach is not taken for a slow job, and a timeout of 0 still looks.
        status = await (self._poll() if timeout is None else self.status())
        try:
            async with asyncio.timeout(timeout):
                while not status.state.final:
                    status = await self._poll()
        except TimeoutError:
            raise TimeoutError(f"job {self.id} is still {status.state}") from None
        return status

    async def _poll(self) -> answers.JobStatus:
        answer = await self._proxy.call("wait", following=True, timeout=POLL_SECONDS)
        return self._proxy.observe(validate(answers.JobStatus, answer), following=True)

    async def cancel(self, index: int | None = None) -> answers.JobStatus:
        """Stops the job, or one item of it. It returns at once; `wait` tells when the items have stopped."""
        return await (self._proxy.cancel() if index is None else self._steer("cancel", index=index))

    async def hold(self) -> answers.JobStatus:
        """Starts no more items until `release`. Those that run go on."""
        return await self._steer("hold")

    async def release(self) -> answers.JobStatus:
        return await self._steer("release")

    async def update(self, /, **changes: Any) -> answers.JobStatus:
        """Changes `max_parallel` or `priority`. None is the default."""
        return await self._steer("update", **changes)

    async def _steer(self, verb: str, **fields: Any) -> answers.JobStatus:
        return self._proxy.observe(validate(answers.JobStatus, await self._proxy.call(verb, **fields)))

    async def terminal(self, /, **fields: Any) -> TerminalOutput:
        """Types into the job's terminal, resizes it or reads it, as the request of that name does."""
        return validate(TerminalOutput, await self._proxy.call("terminal", following=True, **fields))

    def input_pages(self) -> AsyncGenerator[list[tuple[int, Any]], None]:
        """Each item's index and input, a list at a time."""
        return item_pages(self._proxy)

    async def forget(self) -> None:
        """Deletes a job that has ended, with its results."""
        await self.status()
        try:
            await self._proxy.call("forget")
        except MeshdError as error:
            # The job was there a moment ago, so a try whose answer was lost has done it.
            if error.code != ErrorCode.UNKNOWN_JOB:
                raise

    async def append(self, inputs: Iterable[Any]) -> list[int]:
        """Adds items to an `open` job, and returns their indexes."""
        indexes: list[int] = []
        blobs: list[Blob] = []
        pickler = self._pickler
        for chunk in chunks.cut(pickler.input(each, blobs) if pickler else each for each in inputs):
            for blob in (named := {each.sha256: each for each in blobs}).values():
                await upload_blob(self._proxy.connection, blob)
            request = {"inputs": codec.unpack(chunk.data), "key": uuid4().hex, "objects": list(named)}
            added = validate(answers.Added, await self._proxy.call("append", following=True, **request))
            indexes += range(added.first, added.first + added.count)
            blobs.clear()
        return indexes

    async def close(self) -> answers.JobStatus:
        """Says that an `open` job gets no more items, so that it ends once it has run them."""
        return self._proxy.observe(validate(answers.JobStatus, await self._proxy.call("close")))

    async def explain(self) -> dict[str, Any]:
        """`job`, `state`, the `reason` why it waits, and `picks`, best first."""
        return await self._proxy.call("explain")

    async def item(self, index: int) -> answers.ItemStatus:
        """One item's state, and each of its runs: where, how it was started, and how it ended."""
        return validate(answers.ItemStatus, await self._proxy.call("status", index=index))

    async def items(self) -> AsyncGenerator[ItemRow, None]:
        """Each item's state, and the time and memory that it took, in order."""
        after: int | None = 0
        while after is not None:
            page = await self.item_page(after)
            for row in page.items:
                yield row
            after = page.next

    async def item_page(self, after: int = 0, most: int = 2000) -> ItemPage:
        """Some of `items`, from the `next` of an earlier page."""
        return validate(ItemPage, await self._proxy.call("items", after=after, most=most))

    async def timeline(self) -> list[Span]:
        """When and where its items have run, in a few hundred spans however many they are."""
        return validate(Timeline, await self._proxy.call("timeline")).spans

    def archive(self, name: str, chunks: int) -> AsyncGenerator[bytes, None]:
        """An item's collected files as a tar, in pieces. Its `files` give the `object` and its `chunks`."""
        return self._proxy.chunks(name, chunks)

    async def retry(self, **changes: Any) -> "AsyncJob":
        """Submits the unsuccessful items again, with `changes` to the document, as a new job.

        Its results include the earlier successes. When every item has succeeded, it is this job.
        Sent files that have changed are sent again, and the other stages of its pipeline follow.
        """
        answer = await retrying.retry(self._proxy, changes)
        if answer.job == self.id:
            if not answer.stages:
                notice = f"every item of job {self.id} succeeded, so there is nothing to retry"
                self._proxy.connection.notify(notice)
            return self
        return AsyncJob(JobProxy.accepted(self._proxy.connection, answer))

    async def service(self, *, wake: bool = False) -> answers.Endpoints:
        """A service's replicas and, for a model, its `key`. With `wake`, an idle one is started."""
        return validate(answers.Endpoints, await self._proxy.call("endpoints", wake=wake))

    async def endpoints(self, *, wait: bool = False, timeout: float | None = None) -> list[str]:
        """The URLs of a service's ready replicas. With `wait`, an idle one is started."""
        now = await self.service(wake=wait)
        none_ready_at = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                while wait and not now.state.final:
                    all_ready = len(now.urls) == len(now.endpoints)
                    if not now.urls:
                        none_ready_at = time.monotonic()
                    elif all_ready or time.monotonic() > none_ready_at + _STRAGGLER_SECONDS:
                        break
                    answer = await self._proxy.call("endpoints", following=True, wait=POLL_SECONDS, wake=True)
                    now = validate(answers.Endpoints, answer)
                    self._proxy.notify_state(now.state, now.reason)
        except TimeoutError:
            if not now.urls:
                because = f": {now.reason}" if now.reason else ""
                raise TimeoutError(f"no replica of job {now.job} is ready{because}") from None
        return now.urls

    async def logs(
        self,
        index: int | None = None,
        *,
        attempt: int | None = None,
        rank: int | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[answers.LogEntry, None]:
        """What the items, or one of them, have printed so far. With `follow`, until they end."""
        async for entries in self.log_pages(index, attempt=attempt, rank=rank, follow=follow):
            for entry in entries:
                yield entry

    async def log_pages(
        self,
        index: int | None = None,
        *,
        attempt: int | None = None,
        rank: int | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[list[answers.LogEntry], None]:
        """`logs`, a list at a time. With `follow` one comes every second, even if it is empty."""
        wait = POLL_SECONDS if follow else 0.0
        request: dict[str, Any] = {"index": index, "attempt": attempt, "rank": rank, "wait": wait}
        while True:
            page = validate(answers.LogPage, await self._proxy.call("logs", following=follow, **request))
            yield page.entries
            if page.final or not (follow or page.more):
                return
            request["cursor"] = page.cursor

    async def log_page(
        self, index: int | None = None, cursor: str | None = None, *, latest: bool = False
    ) -> answers.LogPage:
        """What is new since a page's `cursor`. With `latest`, the first page begins at the last result."""
        answer = await self._proxy.call("logs", index=index, cursor=cursor, latest=latest)
        return validate(answers.LogPage, answer)

    async def live_logs(self, cursor: str | None = None) -> answers.LogPage:
        """What is new since an earlier page's `cursor`, of the runs that are not in `results` so far."""
        answer = await self._proxy.call("logs", following=True, cursor=cursor, rank=0, unrecorded=True)
        return validate(answers.LogPage, answer)

    async def results(
        self, *, failed: bool = False, follow: bool = True
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Result records in item order: until the job ends, or without `follow` those there are now."""
        async for page in self.pages(failed=failed, follow=follow):
            for record in page.records():
                yield await whole_record(self._proxy, record)

    def pages(
        self, *, failed: bool = False, follow: bool = True, in_order: bool = True, wait: float = POLL_SECONDS
    ) -> AsyncGenerator[ResultPage, None]:
        """`results`, a page at a time. With `follow` one comes every `wait` seconds, even if it is empty."""
        return read_pages(self._proxy, failed=failed, follow=follow, in_order=in_order, wait=wait)

    async def output(self, record: dict[str, Any], stream: str) -> AsyncGenerator[bytes, None]:
        """The whole "stdout" or "stderr" of a page's record, in pieces."""
        async for piece in _output(self._proxy, record, stream):
            yield piece

    async def record_json(self, index: int) -> AsyncGenerator[str, None]:
        """One item's whole record as JSON text, in pieces."""
        offset: int | None = 0
        while offset is not None:
            answer = await self._proxy.call("record", following=True, index=index, offset=offset)
            piece = validate(answers.RecordPiece, answer)
            offset = piece.next
            yield piece.text

    async def fetch(
        self,
        folder: Folder,
        *,
        failed: bool = False,
        follow: bool = True,
        checkpoint: bool = False,
        flat: bool = False,
    ) -> int:
        """Writes collected files to `folder/<index>/`, as `results` gives items. Returns how many.

        With placeholders, `folder` names each item's own. With `flat`, all go into `folder` itself.
        They are those of the items that succeeded, or with `failed` those of the others' last attempts.
        With `checkpoint`, they are the latest checkpoints.
        """
        downloader = FileDownloader(self._proxy, folder, failed=failed, flat=flat)
        if checkpoint:
            return await downloader.save_checkpoints()
        return sum([await downloader.save(page) async for page in self.pages(failed=failed, follow=follow)])

    async def fetch_page(
        self, page: ResultPage, folder: Folder, *, failed: bool = False, flat: bool = False
    ) -> int:
        """`fetch`, for the items of one page."""
        # One downloader serves all pages, so that other jobs' files are moved aside once, to one place.
        key = os.fspath(folder), failed, flat
        if key not in self._downloaders:
            self._downloaders[key] = FileDownloader(self._proxy, folder, failed=failed, flat=flat)
        return await self._downloaders[key].save(page)


async def _output(job: JobProxy, record: dict[str, Any], stream: str) -> AsyncGenerator[bytes, None]:
    if stored := stored_outputs(record).get(stream):
        async for chunk in job.chunks(stored.name, stored.chunks):
            yield chunk
    if end := record.get(stream):
        yield end


async def whole_record(job: JobProxy, record: dict[str, Any]) -> dict[str, Any]:
    """A page's record as `results` gives it: with its objects, and its outputs whole and as text."""
    if has_objects(record):
        record = await with_objects(job, record)
    if "stored" in record:
        outputs = {
            name: b"".join([each async for each in _output(job, record, name)]) for name in record["stored"]
        }
        record = without_stored(record) | outputs
    return with_text(record)

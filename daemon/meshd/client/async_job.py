"""A handle on one job."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import Any
from uuid import uuid4

from meshd.client import fetching, following
from meshd.client.code import code_of_retry
from meshd.client.connection import POLL_SECONDS
from meshd.client.environment import with_environment
from meshd.client.job_link import JobLink
from meshd.client.readiness import ready_urls
from meshd.client.sending import Parcel
from meshd_protocol import codec
from meshd_protocol.answers import Endpoints, ItemStatus, JobCode, JobStatus, LogEntry, Retried
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.models import validate
from meshd_protocol.results import with_text


class AsyncJob:
    """A handle on one job. `AsyncClient` makes it."""

    def __init__(self, link: JobLink) -> None:
        self.id = link.id
        self._link = link

    def __repr__(self) -> str:
        return f"<meshd job {self.id}>"

    @property
    def reason(self) -> str | None:
        """Why the job could not run when last heard of, or why it ended early."""
        return self._link.reason

    async def status(self) -> JobStatus:
        return await self._link.status()

    async def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns the final status, whichever it is. Raises `TimeoutError` if the job is still open."""
        # First, so that a fleet out of reach is not taken for a slow job, and a timeout of 0 still looks.
        status = await self.status()
        try:
            async with asyncio.timeout(timeout):
                while not status.state.final:
                    answer = await self._link.call("wait", following=True, timeout=POLL_SECONDS)
                    status = self._link.noted(validate(JobStatus, answer), following=True)
        except TimeoutError:
            raise TimeoutError(f"job {self.id} is still {status.state}") from None
        return status

    async def cancel(self) -> JobStatus:
        """Returns at once; `wait` tells when its items have stopped. A job that has ended stays as it is."""
        return await self._link.cancel()

    async def forget(self) -> None:
        """Deletes a job that has ended, with its results."""
        await self.status()
        try:
            await self._link.call("forget")
        except MeshdError as error:
            # The job was there a moment ago, so a try whose answer was lost has done it.
            if error.code != ErrorCode.UNKNOWN_JOB:
                raise

    async def explain(self) -> dict[str, Any]:
        """`job`, `state`, the `reason` why it waits, and `picks`, best first."""
        return await self._link.call("explain")

    async def item(self, index: int) -> ItemStatus:
        """One item's state, and each of its runs: where, how it was started, and how it ended."""
        return validate(ItemStatus, await self._link.call("status", index=index))

    async def retry(self, **changes: Any) -> "AsyncJob":
        """Submits the unsuccessful items again, with `changes` to the document, as a new job.

        Its results include the earlier successes. When every item has succeeded, it is this job.
        """
        # The key makes one job of a request that is repeated.
        options = {"idempotency_key": uuid4().hex} | {k: v for k, v in changes.items() if v is not None}
        options = with_environment(options)
        parcel = Parcel(options.pop("send", ()), options.pop("stdin", None))
        if "code" not in options:
            earlier = validate(JobCode, await self._link.call("code"))
            options["code"] = code_of_retry(earlier, codec.unpack(codec.pack(options)), parcel.paths)

        def request(delivered: dict[str, Any]) -> Awaitable[dict[str, Any]]:
            return self._link.call("retry", options=options | delivered)

        answer = validate(Retried, await parcel.deliver(self._link.connection, request))
        if answer.job == self.id:
            self._link.connection.notify(
                f"every item of job {self.id} succeeded, so there is nothing to retry"
            )
            return self
        return AsyncJob(JobLink.accepted(self._link.connection, answer))

    async def endpoints(self, *, wait: bool = False, timeout: float | None = None) -> list[str]:
        """The URLs of a service's ready replicas. With `wait`, there are none only if the job has ended."""

        async def poll() -> Endpoints:
            later = validate(Endpoints, await self._link.call("endpoints", following=True, wait=POLL_SECONDS))
            self._link.tell(later.state, later.reason)
            return later

        now = validate(Endpoints, await self._link.call("endpoints"))
        return await ready_urls(now, poll, timeout) if wait else now.urls

    async def logs(
        self,
        index: int | None = None,
        *,
        attempt: int | None = None,
        rank: int | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[LogEntry, None]:
        """What the items, or one of them, have printed so far. With `follow`, until they end."""
        async for entries in following.log_pages(
            self._link, index, attempt=attempt, rank=rank, follow=follow
        ):
            for entry in entries:
                yield entry

    async def results(
        self, *, failed: bool = False, follow: bool = True
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Result records in item order: until the job ends, or without `follow` those there are now."""
        async for page in following.pages(self._link, failed=failed, follow=follow):
            for record in page.records():
                yield with_text(await following.whole(self._link, record))

    async def fetch(
        self, folder: fetching.Folder, *, failed: bool = False, follow: bool = True, checkpoint: bool = False
    ) -> int:
        """Writes collected files to `folder/<index>/`, as `results` gives items. Returns how many.

        They are those of the items that succeeded, or with `failed` those of the others' last attempts.
        With `checkpoint`, they are the latest checkpoints.
        """
        if checkpoint:
            return await fetching.Target(folder).save_checkpoints(self._link)
        pages = following.pages(self._link, failed=failed, follow=follow)
        target = fetching.Target(folder, failed=failed)
        return sum([await target.save(self._link, page) async for page in pages])

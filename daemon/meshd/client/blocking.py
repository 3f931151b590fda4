"""`Client` and `Job`: the asyncio classes behind blocking calls. Threads are crossed once a page."""

import atexit
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, Self, cast

from meshd.client import following
from meshd.client.async_client import AsyncClient, Notify, warn
from meshd.client.async_job import AsyncJob
from meshd.client.connection import Patience
from meshd.client.discovery import Address
from meshd.client.draft import Draft, Function
from meshd.client.fetching import Folder
from meshd.client.job_link import JobLink
from meshd.client.local_fleet import LocalFleet
from meshd.client.loop_thread import LoopThread
from meshd.client.submissions import Upload
from meshd_protocol.answers import ItemStatus, JobStatus, LogEntry
from meshd_protocol.fleet import MemberView
from meshd_protocol.results import with_text


class Values(chain[Any]):
    """What `map` returns. Unlike a generator, it runs no Python for each value."""

    _lists: Generator[list[Any], None, None]
    _cancel: Callable[[], None]

    @classmethod
    def _of(cls, lists: Generator[list[Any], None, None], cancel: Callable[[], None]) -> Self:
        values = cast(Self, cls.from_iterable(lists))
        values._lists, values._cancel = lists, cancel
        return values

    def close(self) -> None:
        """Cancels the rest."""
        # A generator that has not started has no clean-up to run.
        self._cancel()
        self._lists.close()
        deque(self, maxlen=0)


class Job:
    """A handle on one job. `Client` makes it."""

    def __init__(self, job: AsyncJob, thread: LoopThread) -> None:
        self.id = job.id
        self._job = job
        self._thread = thread

    def __repr__(self) -> str:
        return repr(self._job)

    @property
    def reason(self) -> str | None:
        """Why the job could not run when last heard of, or why it ended early."""
        return self._job.reason

    def status(self) -> JobStatus:
        return self._thread.run(self._job.status())

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns the final status, whichever it is. Raises `TimeoutError` if the job is still open."""
        return self._thread.run(self._job.wait(timeout))

    def cancel(self) -> JobStatus:
        """Returns at once; `wait` tells when its items have stopped. A job that has ended stays as it is."""
        return self._thread.run(self._job.cancel())

    def forget(self) -> None:
        """Deletes a job that has ended, with its results."""
        self._thread.run(self._job.forget())

    def explain(self) -> dict[str, Any]:
        """`job`, `state`, the `reason` why it waits, and `picks`, best first."""
        return self._thread.run(self._job.explain())

    def item(self, index: int) -> ItemStatus:
        """One item's state, and each of its runs: where, how it was started, and how it ended."""
        return self._thread.run(self._job.item(index))

    def retry(self, **changes: Any) -> "Job":
        """Submits the unsuccessful items again, with `changes` to the document, as a new job.

        Its results include the earlier successes. When every item has succeeded, it is this job.
        """
        return Job(self._thread.run(self._job.retry(**changes)), self._thread)

    def endpoints(self, *, wait: bool = False, timeout: float | None = None) -> list[str]:
        """The URLs of a service's ready replicas. With `wait`, there are none only if the job has ended."""
        return self._thread.run(self._job.endpoints(wait=wait, timeout=timeout))

    def logs(
        self,
        index: int | None = None,
        *,
        attempt: int | None = None,
        rank: int | None = None,
        follow: bool = False,
    ) -> Iterator[LogEntry]:
        """What the items, or one of them, have printed so far. With `follow`, until they end."""
        pages = following.log_pages(self._job._link, index, attempt=attempt, rank=rank, follow=follow)
        return chain.from_iterable(self._thread.iterate(pages))

    def results(self, *, failed: bool = False, follow: bool = True) -> Iterator[dict[str, Any]]:
        """Result records in item order: until the job ends, or without `follow` those there are now."""
        for page in self._thread.iterate(following.pages(self._job._link, failed=failed, follow=follow)):
            for record in page.records():
                stored = "stored" in record
                yield with_text(
                    self._thread.run(following.whole(self._job._link, record)) if stored else record
                )

    def fetch(
        self, folder: Folder, *, failed: bool = False, follow: bool = True, checkpoint: bool = False
    ) -> int:
        """Writes collected files to `folder/<index>/`, as `results` gives items. Returns how many.

        They are those of the items that succeeded, or with `failed` those of the others' last attempts.
        With `checkpoint`, they are the latest checkpoints.
        """
        return self._thread.run(self._job.fetch(folder, failed=failed, follow=follow, checkpoint=checkpoint))


class Client:
    """A connection to a fleet. With no `server`, it finds one as the commands do. Threads may share it.

    `notify` is told, in a sentence, when a job cannot run or the fleet has stopped answering.
    """

    def __init__(
        self,
        server: str | Address | None = None,
        *,
        fleet: str | None = None,
        patience: Patience | None = None,
        notify: Notify = warn,
    ) -> None:
        self._drive(AsyncClient(server, fleet=fleet, patience=patience, notify=notify))

    @classmethod
    def local(cls, *, notify: Notify = warn) -> Self:
        """Starts a private bus and member, which last until `close`."""
        return cls._owning(LocalFleet(), notify)

    @classmethod
    def _owning(cls, local: LocalFleet, notify: Notify) -> Self:
        client = cls.__new__(cls)
        client._drive(AsyncClient._owning(local, notify))
        return client

    def _drive(self, client: AsyncClient) -> None:
        self._client = client
        self._thread = LoopThread()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        try:
            self._thread.run(self._client.__aenter__())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels attached jobs that have not ended, and stops a private fleet. Other jobs run on."""
        atexit.unregister(self.close)
        if not self._thread.stopped:
            try:
                self._thread.run(self._client.close())
            finally:
                self._thread.stop()

    def submit(
        self, document: Mapping[str, Any] | None = None, /, *, attached: bool = False, **fields: Any
    ) -> Job:
        """Submits a job document, given as a mapping, as keywords or as both. `inputs` is any iterable.

        An `attached` job is cancelled if the client closes first, and starts no item while it is silent.
        """
        return Job(AsyncJob(self._submit(self._client._draft(document, fields, attached))), self._thread)

    def map(self, function: Function, inputs: Iterable[Any], **fields: Any) -> Values:
        """Submits now, and yields `function(input)` for each, in order. Leaving early cancels the rest."""
        job = self._submit(self._client._draft_for_map(function, inputs, fields))
        return Values._of(self._lists(job), partial(self._release, job))

    def job(self, job_id: int) -> Job:
        return Job(self._client.job(job_id), self._thread)

    def jobs(self) -> list[JobStatus]:
        return self._thread.run(self._client.jobs())

    def members(self) -> list[MemberView]:
        return self._thread.run(self._client.members())

    def cordon(self, member: str) -> None:
        """The member finishes what it runs and is given nothing new."""
        self._thread.run(self._client.cordon(member))

    def uncordon(self, member: str) -> None:
        self._thread.run(self._client.uncordon(member))

    def drain(self, member: str, timeout: float | None = None) -> None:
        """Cordons the member and waits until it is empty. Its items are evicted after `timeout` seconds."""
        self._thread.run(self._client.drain(member, timeout))

    def _submit(self, draft: Draft) -> JobLink:
        # Inputs are read on the caller's thread: a database cursor is tied to it, and so is Ctrl-C.
        upload = Upload(self._client._connection)
        try:
            for request in draft.uploads():
                self._thread.run(upload.add(request))
        except BaseException:
            self._thread.soon(upload.abandon)
            raise
        return self._thread.run(self._client._submissions.send(draft, upload))

    def _lists(self, job: JobLink) -> Generator[list[Any], None, None]:
        try:
            for lists in self._thread.iterate(following.value_lists(job)):
                yield from lists
        finally:
            self._release(job)

    def _release(self, job: JobLink) -> None:
        self._thread.soon(lambda: self._client._submissions.release(job))

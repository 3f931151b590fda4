"""`Client` and `Job`: blocking wrappers that run `AsyncClient` and `AsyncJob` on a thread.

Iterators cross between the threads once a page, not once a value.
"""

import atexit
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self, cast

from meshd.client.async_client import AsyncClient, warn
from meshd.client.async_job import AsyncJob
from meshd.client.builder import Function, JobBuilder
from meshd.client.connection import JobProxy, Notify, Patience
from meshd.client.download import Folder
from meshd.client.local_fleet import LocalFleet
from meshd.client.loop_thread import LoopThread
from meshd.client.results import ResultPage, value_lists
from meshd.client.session import ClientSession, InputUpload, Server
from meshd_protocol.answers import FleetEvent, ItemStatus, JobPage, JobStatus, LogEntry, StoreUse
from meshd_protocol.fleet import MemberView
from meshd_protocol.results import with_text, without_stored


class Values(chain[Any]):
    """The iterator that `map` returns. Unlike a generator, it runs no Python for each value."""

    def __new__(cls, lists: Generator[list[Any], None, None], cancel: Callable[[], None]) -> Self:
        return cast(Self, cls.from_iterable(lists))

    def __init__(self, lists: Generator[list[Any], None, None], cancel: Callable[[], None]) -> None:
        self._lists = lists
        self._cancel = cancel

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
        return chain.from_iterable(self.log_pages(index, attempt=attempt, rank=rank, follow=follow))

    def log_pages(
        self,
        index: int | None = None,
        *,
        attempt: int | None = None,
        rank: int | None = None,
        follow: bool = False,
    ) -> Iterator[list[LogEntry]]:
        """`logs`, a list at a time. With `follow` one comes every second, even if it is empty."""
        return self._thread.iterate(self._job.log_pages(index, attempt=attempt, rank=rank, follow=follow))

    def results(self, *, failed: bool = False, follow: bool = True) -> Iterator[dict[str, Any]]:
        """Result records in item order: until the job ends, or without `follow` those there are now."""
        for page in self.pages(failed=failed, follow=follow):
            for record in page.records():
                if "stored" in record:
                    outputs = {stream: b"".join(self.output(record, stream)) for stream in record["stored"]}
                    record = without_stored(record) | outputs
                yield with_text(record)

    def pages(self, *, failed: bool = False, follow: bool = True) -> Iterator[ResultPage]:
        """`results`, a page at a time. With `follow` one comes every second, even if it is empty."""
        return self._thread.iterate(self._job.pages(failed=failed, follow=follow))

    def output(self, record: dict[str, Any], stream: str) -> Iterator[bytes]:
        """The whole "stdout" or "stderr" of a page's record, in pieces."""
        return self._thread.iterate(self._job.output(record, stream))

    def record_json(self, index: int) -> Iterator[str]:
        """One item's whole record as JSON text, in pieces."""
        return self._thread.iterate(self._job.record_json(index))

    def fetch(
        self, folder: Folder, *, failed: bool = False, follow: bool = True, checkpoint: bool = False
    ) -> int:
        """Writes collected files to `folder/<index>/`, as `results` gives items. Returns how many.

        They are those of the items that succeeded, or with `failed` those of the others' last attempts.
        With `checkpoint`, they are the latest checkpoints.
        """
        return self._thread.run(self._job.fetch(folder, failed=failed, follow=follow, checkpoint=checkpoint))

    def fetch_page(self, page: ResultPage, folder: Folder, *, failed: bool = False) -> int:
        """`fetch`, for the items of one page."""
        return self._thread.run(self._job.fetch_page(page, folder, failed=failed))


class Client:
    """A connection to a fleet. With no `server`, it finds one as the commands do. Threads may share it.

    `notify` is told, in a sentence, when a job cannot run or the fleet has stopped answering.
    """

    def __init__(
        self,
        server: Server = None,
        *,
        fleet: str | None = None,
        patience: Patience | None = None,
        notify: Notify = warn,
    ) -> None:
        self._session = ClientSession(server, fleet, patience, notify)
        self._client = AsyncClient(self._session)
        self._thread = LoopThread()
        atexit.register(self.close)

    @classmethod
    def local(cls, *, notify: Notify = warn) -> Self:
        """Starts a private bus and member, which last until `close`."""
        return cls(LocalFleet(), notify=notify)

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
        builder = self._session.build({**(document or {}), **fields}, attached=attached)
        return Job(AsyncJob(self._submit(builder)), self._thread)

    def map(self, function: Function, inputs: Iterable[Any], **fields: Any) -> Values:
        """Submits now, and yields `function(input)` for each, in order. Leaving early cancels the rest."""
        job = self._submit(self._session.build_map(function, inputs, fields))
        return Values(self._lists(job), partial(self._release, job))

    def job(self, job_id: int) -> Job:
        return Job(self._client.job(job_id), self._thread)

    def jobs(self) -> list[JobStatus]:
        return self._thread.run(self._client.jobs())

    def members(self) -> list[MemberView]:
        return self._thread.run(self._client.members())

    def current_jobs(self) -> JobPage:
        """One page of jobs, however many there are: running ones, then waiting ones, then the last to end."""
        return self._thread.run(self._client.current_jobs())

    def events(self) -> list[FleetEvent]:
        """The latest events under this leader, oldest first."""
        return self._thread.run(self._client.events())

    def store_use(self) -> StoreUse:
        return self._thread.run(self._client.store_use())

    def size_model(self, model: Mapping[str, Any], members: Sequence[str]) -> dict[str, Any]:
        """A job's `model` field with its figures added, by one of `members` that has its files."""
        return self._thread.run(self._client.size_model(model, members))

    def cordon(self, member: str) -> None:
        """The member finishes what it runs and is given nothing new."""
        self._thread.run(self._client.cordon(member))

    def uncordon(self, member: str) -> None:
        self._thread.run(self._client.uncordon(member))

    def drain(self, member: str, timeout: float | None = None) -> None:
        """Cordons the member and waits until it is empty. Its items are evicted after `timeout` seconds."""
        self._thread.run(self._client.drain(member, timeout))

    def _submit(self, builder: JobBuilder) -> JobProxy:
        # Inputs are read on the caller's thread: a database cursor is tied to it, and so is Ctrl-C.
        upload = InputUpload(self._session.connection)
        try:
            for request in builder.uploads():
                self._thread.run(upload.add(request))
        except BaseException:
            self._thread.soon(upload.abandon)
            raise
        return self._thread.run(self._session.submit(builder, upload))

    def _lists(self, job: JobProxy) -> Generator[list[Any], None, None]:
        try:
            for lists in self._thread.iterate(value_lists(job)):
                yield from lists
        finally:
            self._release(job)

    def _release(self, job: JobProxy) -> None:
        self._thread.soon(lambda: self._session.release(job))

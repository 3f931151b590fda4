"""`Client` and `Job` run `AsyncClient` and `AsyncJob` on a thread. Iterators cross over once a page."""

import atexit
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from functools import partial, wraps
from itertools import chain
from queue import SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

from meshd.client.appending import Appender, InputReader
from meshd.client.async_client import AsyncClient, fed_outcomes, warn
from meshd.client.async_job import AsyncJob, whole_record
from meshd.client.builder import Function, JobBuilder, map_fields
from meshd.client.connection import JobProxy, Notify, Patience
from meshd.client.executor import Executor
from meshd.client.local_fleet import LocalFleet
from meshd.client.loop_thread import LoopThread
from meshd.client.outcomes import Outcomes, has_objects, values_for_map
from meshd.client.pickling import Shared
from meshd.client.session import ClientSession, InputUpload, Server
from meshd.runner.objects import CALLS
from meshd.scheduling.capacity import slots_for
from meshd_protocol.answers import LogEntry
from meshd_protocol.errors import invalid
from meshd_protocol.history import ItemRow
from meshd_protocol.results import with_text

Inner = TypeVar("Inner")
T = TypeVar("T")
P = ParamSpec("P")
# `map` reads an iterator for up to this long before it returns. Most have ended by then.
_FIRST_READ_SECONDS = 1.0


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


class _Wrapper(Generic[Inner]):
    def __init__(self, inner: Inner, thread: LoopThread) -> None:
        self._inner = inner
        self._thread = thread


def _waiting(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Wrapper[Inner], P], T]:
    """Makes a blocking method of a coroutine method, with its signature and docstring."""

    def call(self: _Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.run(method(self._inner, *args, **kwargs))

    return wraps(method)(call)


def _iterating(
    method: Callable[Concatenate[Inner, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[_Wrapper[Inner], P], Iterator[T]]:
    def call(self: _Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return self._thread.iterate(method(self._inner, *args, **kwargs))

    return wraps(method)(call)


class Job(_Wrapper[AsyncJob]):
    """A handle on one job. `Client` makes it."""

    status = _waiting(AsyncJob.status)
    wait = _waiting(AsyncJob.wait)
    cancel = _waiting(AsyncJob.cancel)
    hold = _waiting(AsyncJob.hold)
    release = _waiting(AsyncJob.release)
    update = _waiting(AsyncJob.update)
    live_logs = _waiting(AsyncJob.live_logs)
    terminal = _waiting(AsyncJob.terminal)
    input_pages = _iterating(AsyncJob.input_pages)
    item_page = _waiting(AsyncJob.item_page)
    timeline = _waiting(AsyncJob.timeline)
    log_page = _waiting(AsyncJob.log_page)
    archive = _iterating(AsyncJob.archive)
    forget = _waiting(AsyncJob.forget)
    append = _waiting(AsyncJob.append)
    close = _waiting(AsyncJob.close)
    explain = _waiting(AsyncJob.explain)
    item = _waiting(AsyncJob.item)
    service = _waiting(AsyncJob.service)
    endpoints = _waiting(AsyncJob.endpoints)
    fetch = _waiting(AsyncJob.fetch)
    fetch_page = _waiting(AsyncJob.fetch_page)
    log_pages = _iterating(AsyncJob.log_pages)
    pages = _iterating(AsyncJob.pages)
    output = _iterating(AsyncJob.output)
    record_json = _iterating(AsyncJob.record_json)

    def __init__(self, job: AsyncJob, thread: LoopThread) -> None:
        super().__init__(job, thread)
        self.id = job.id
        self._proxy = job._proxy  # noqa: SLF001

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

    def items(self) -> Iterator[ItemRow]:
        """Each item's state, and the time and memory that it took, in order."""
        after: int | None = 0
        while after is not None:
            page = self.item_page(after)
            yield from page.items
            after = page.next

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def reason(self) -> str | None:
        """Why the job could not run when last heard of, or why it ended early."""
        return self._inner.reason

    def retry(self, **changes: Any) -> "Job":
        """Submits the unsuccessful items again, with `changes` to the document, as a new job.

        Its results include the earlier successes. When every item has succeeded, it is this job.
        Sent files that have changed are sent again, and the other stages of its pipeline follow.
        """
        return Job(self._thread.run(self._inner.retry(**changes)), self._thread)

    def results(self, *, failed: bool = False, follow: bool = True) -> Iterator[dict[str, Any]]:
        """Result records in item order: until the job ends, or without `follow` those there are now."""
        for page in self.pages(failed=failed, follow=follow):
            for record in page.records():
                plain = "stored" not in record and not has_objects(record)
                yield with_text(record) if plain else self._thread.run(whole_record(self._proxy, record))


class Client(_Wrapper[AsyncClient]):
    """A connection to a fleet. With no `server`, it finds one as the commands do. Threads may share it.

    `notify` is told, in a sentence, when a job cannot run or the fleet has stopped answering.
    """

    jobs = _waiting(AsyncClient.jobs)
    find_job = _waiting(AsyncClient.find_job)
    services = _waiting(AsyncClient.services)
    members = _waiting(AsyncClient.members)
    current_jobs = _waiting(AsyncClient.current_jobs)
    usage = _waiting(AsyncClient.usage)
    events = _waiting(AsyncClient.events)
    store_use = _waiting(AsyncClient.store_use)
    size_model = _waiting(AsyncClient.size_model)
    cordon = _waiting(AsyncClient.cordon)
    uncordon = _waiting(AsyncClient.uncordon)
    drain = _waiting(AsyncClient.drain)
    invite = _waiting(AsyncClient.invite)
    revoke_member = _waiting(AsyncClient.revoke_member)
    forget_member = _waiting(AsyncClient.forget_member)
    whoami = _waiting(AsyncClient.whoami)
    token = _waiting(AsyncClient.token)
    users = _waiting(AsyncClient.users)
    add_user = _waiting(AsyncClient.add_user)
    set_user = _waiting(AsyncClient.set_user)
    remove_user = _waiting(AsyncClient.remove_user)

    def __init__(
        self,
        server: Server = None,
        *,
        fleet: str | None = None,
        patience: Patience | None = None,
        notify: Notify = warn,
    ) -> None:
        self._session = ClientSession(server, fleet, patience, notify)
        super().__init__(AsyncClient(self._session), LoopThread())
        atexit.register(self.close)

    @classmethod
    def local(cls, *, notify: Notify = warn) -> Self:
        """Starts a private bus and member, which last until `close`."""
        return cls(LocalFleet(), notify=notify)

    def __enter__(self) -> Self:
        try:
            self._thread.run(self._inner.__aenter__())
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
                self._thread.run(self._inner.close())
            finally:
                self._thread.stop()

    def submit(
        self, document: Mapping[str, Any] | None = None, /, *, attached: bool = False, **fields: Any
    ) -> Job:
        """Submits a job document, given as a mapping, as keywords or as both. `inputs` is any iterable.

        An `attached` job is cancelled if the client closes first, and starts no item while it is silent.
        """
        builder = self._session.build({**(document or {}), **fields}, attached=attached)
        return Job(
            AsyncJob(self._submit(builder), builder.pickler if builder.document.pickled else None),
            self._thread,
        )

    def map(
        self, function: Function, inputs: Iterable[Any], *, progress: bool | None = None, **fields: Any
    ) -> Values:
        """Submits now, and yields `function(input)` for each, in order. Leaving early cancels the rest."""
        builder = self._session.build(map_fields(function, inputs, fields), attached=True)
        iterator = iter(inputs) if builder.document.open else None
        job = self._submit(builder)
        if iterator is None:
            pages = self._thread.iterate(fed_outcomes(job, None, progress))
        else:
            pages = self._stream(job, builder, iterator, progress)
        return Values(self._lists(job, pages), partial(self._release, job))

    def put(self, value: Any) -> Shared:
        """Pickles a value once, to be given to many calls. Each member fetches it once."""
        return self._inner.put(value)

    def executor(self, max_workers: int | None = None, **fields: Any) -> Executor:
        """A `concurrent.futures.Executor`. `fields` are those of its job, such as `memory` or `gpus`."""
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if taken := {"function", "batch", "setup", "inputs", "results", "open"}.intersection(fields):
            raise invalid(f"an executor takes its calls from submit, and has no {min(taken)}")
        builder = self._session.build(_calls(fields, max_workers), attached=True)
        slots, job = self._slots(builder), self._submit(builder)
        appender = self._thread.run(_appender_for(job))
        return Executor(job, appender, builder.pickler, self._thread, slots, partial(self._release, job))

    def joblib_backend(self, **fields: Any) -> Any:
        """A backend for `joblib.parallel_config`. `fields` are as for `executor`."""
        from meshd.client.joblib_backend import MeshdBackend

        builder = self._session.build(_calls(fields, None), attached=True)
        return MeshdBackend(partial(self.executor, **fields), partial(self._slots, builder))

    def job(self, job_id: int | str) -> Job:
        """A handle on a job, by its id or as the caller's latest of that name."""
        if isinstance(job_id, str):
            job_id = self.find_job(job_id)
        return Job(self._inner.job(job_id), self._thread)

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

    def _slots(self, builder: JobBuilder) -> int:
        """How many of the job's items the fleet could run at once."""
        job = builder.document
        slots = sum(slots_for(job, member) for member in self.members())
        return max(1, min(slots, job.max_parallel or slots))

    def _stream(
        self, job: JobProxy, builder: JobBuilder, inputs: Iterator[Any], progress: bool | None
    ) -> Iterator[list[Outcomes]]:
        """Starts to feed an open job. Its inputs are read on the caller's thread, between its outcomes."""
        appender, arrived = (
            self._thread.run(_appender_for(job)),
            SimpleQueue[list[Outcomes] | BaseException | None](),
        )
        reader = InputReader(inputs, builder.pickler, appender, builder.document.batch or 1)
        stop = self._thread.pump(fed_outcomes(job, appender, progress), arrived)
        try:
            reader.read(_FIRST_READ_SECONDS)
        except BaseException:
            stop()
            self._release(job)
            raise

        def pages() -> Iterator[list[Outcomes]]:
            try:
                while True:
                    while reader.has_room and arrived.empty():
                        reader.read(_FIRST_READ_SECONDS, while_=arrived.empty)
                    if (ready := arrived.get()) is None:
                        return
                    if isinstance(ready, BaseException):
                        raise ready
                    yield ready
                    reader.on_delivered(sum(len(each.plain) for each in ready))
            finally:
                stop()

        return pages()

    def _lists(self, job: JobProxy, pages: Iterator[list[Outcomes]]) -> Generator[list[Any], None, None]:
        try:
            for values, error in map(values_for_map, chain.from_iterable(pages)):
                yield values
                if error:
                    raise error
        finally:
            if isinstance(pages, Generator):
                pages.close()
            self._release(job)

    def _release(self, job: JobProxy) -> None:
        self._thread.soon(lambda: self._session.release(job))


def _calls(fields: Mapping[str, Any], max_workers: int | None) -> dict[str, Any]:
    """The job of an executor. As in a process pool, a call that raises is not made again."""
    return {"attempts": 1, "max_parallel": max_workers, **fields, "function": CALLS, "open": True}


async def _appender_for(job: JobProxy) -> Appender:
    return Appender(job)

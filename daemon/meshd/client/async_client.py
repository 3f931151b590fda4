"""The client under asyncio. `blocking.py` runs this same code on a thread."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from meshd.client.async_job import AsyncJob
from meshd.client.connection import Connection, Patience
from meshd.client.discovery import Address, find_fleet
from meshd.client.draft import Draft, Function
from meshd.client.local_fleet import LocalFleet
from meshd_protocol.answers import Accepted, FleetEvent, FleetEvents, JobPage, JobStatus, SizedModel
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.fleet import MemberView
from meshd_protocol.limits import PAGE_ROWS
from meshd_protocol.models import validate
from meshd_protocol.placement import ModelSpec

Notify = Callable[[str], None]
warn: Notify = logging.getLogger("meshd").warning
# Long enough for a takeover.
_CANCEL_SECONDS = 6
_DRAIN_POLL_SECONDS = 0.2


class AsyncClient:
    """A connection to a fleet. With no `server`, it finds one as the commands do.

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
        address = server if isinstance(server, Address) else find_fleet(server, fleet)
        self._connection = Connection(address, patience or Patience(), notify)
        self._local: LocalFleet | None = None
        self._sending: set[asyncio.Task[AsyncJob]] = set()
        self._attached: dict[AsyncJob, asyncio.Task[None] | None] = {}

    @classmethod
    def local(cls, *, notify: Notify = warn) -> Self:
        """Starts a private bus and member, which last until `close`. It blocks until they are up."""
        return cls._owning(LocalFleet(), notify)

    @classmethod
    def _owning(cls, local: LocalFleet, notify: Notify) -> Self:
        try:
            address = validate(Address, {"bus": local.login()})
            # Nothing restarts a private fleet, so a long silence is the end of it.
            client = cls(address, patience=Patience(30, 30, 30), notify=notify)
        except BaseException:
            local.stop()
            raise
        client._local = local
        return client

    async def __aenter__(self) -> Self:
        try:
            await self._connection.open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels attached jobs that have not ended, and stops a private fleet. Other jobs run on."""
        try:
            if self._sending:
                await asyncio.wait(self._sending, timeout=_CANCEL_SECONDS / 3)
            for sending in self._sending:
                sending.cancel()
            if self._local is None:
                for job in list(self._attached):
                    self.release(job)
            await asyncio.gather(*filter(None, self._attached.values()))
            await self._connection.close()
        finally:
            local, self._local = self._local, None
            if local:
                local.stop()

    async def submit(
        self, document: Mapping[str, Any] | None = None, /, *, attached: bool = False, **fields: Any
    ) -> AsyncJob:
        """Submits a job document, given as a mapping, as keywords or as both. `inputs` is any iterable.

        An `attached` job is cancelled if the client closes first, and is never left waiting for a daemon.
        """
        return await self._submit(Draft({**(document or {}), **fields}), attached=attached)

    async def map(
        self, function: Function, inputs: Iterable[Any], **fields: Any
    ) -> AsyncGenerator[Any, None]:
        """Yields `function(input)` for each input, in order. Leaving early cancels the rest."""
        job = await self._submit(Draft.for_map(function, inputs, fields), attached=True)
        try:
            async for values in job.value_lists():
                for value in values:
                    yield value
        finally:
            self.release(job)

    def job(self, job_id: int) -> AsyncJob:
        return AsyncJob(self._connection, job_id)

    async def jobs(self) -> list[JobStatus]:
        return [validate(JobStatus, row) for row in await self._rows("jobs", "id")]

    async def current_jobs(self) -> JobPage:
        """One page, however many there are: running jobs first, then waiting ones, then the last to end."""
        return validate(JobPage, await self._connection.call("jobs", {"current": PAGE_ROWS}))

    async def events(self) -> list[FleetEvent]:
        """What has happened lately under this leader, oldest first."""
        return validate(FleetEvents, await self._connection.call("events", {})).events

    async def members(self) -> list[MemberView]:
        return [_member(row) for row in await self._rows("members", "name")]

    async def size(self, model: ModelSpec, members: Sequence[str] | None = None) -> ModelSpec:
        """The model with its figures, from a member that has its files."""
        request = {"model": model.model_dump(exclude_defaults=True), "members": members}
        return validate(SizedModel, await self._connection.call("size", request)).model

    async def cordon(self, member: str) -> None:
        """The member finishes what it runs and is given nothing new."""
        await self._connection.call("cordon", {"member": member})

    async def uncordon(self, member: str) -> None:
        await self._connection.call("uncordon", {"member": member})

    async def drain(self, member: str, timeout: float | None = None) -> None:
        """Cordons the member and waits until it is empty. Its items are evicted after `timeout` seconds."""
        # Sent once: the fleet keeps the time of eviction, and a repeat would put it off.
        row: dict[str, Any] | None = await self._connection.call(
            "drain", {"member": member, "timeout": timeout}
        )
        while row and row["slots"] != 0:
            if not row["cordoned"]:
                raise invalid(f"{member} was uncordoned before it was empty")
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            rows = await self._rows("members", "name", following=True)
            row = next((each for each in rows if each["name"] == member), None)

    async def upload(self, request: bytes) -> None:
        """Sends one of `Draft.uploads()`."""
        await self._connection.call("upload", request)

    async def send(self, draft: Draft, *, attached: bool) -> AsyncJob:
        """Submits a draft whose uploads have been sent."""
        if not attached:
            return await self._send(draft, attached=False)
        # If the caller is interrupted now, `close` still has to learn the id in order to cancel the job.
        sending = asyncio.create_task(self._send(draft, attached=True))
        self._sending.add(sending)
        sending.add_done_callback(self._sent)
        return await asyncio.shield(sending)

    def release(self, job: AsyncJob) -> None:
        """Starts to cancel an attached job, unless it has ended. `close` waits for that."""
        if job.ended:
            self._attached.pop(job, None)
        elif job in self._attached and self._attached[job] is None:
            self._attached[job] = asyncio.create_task(self._cancel(job))

    async def _submit(self, draft: Draft, *, attached: bool) -> AsyncJob:
        for request in draft.uploads():
            await self.upload(request)
        return await self.send(draft, attached=attached)

    async def _send(self, draft: Draft, *, attached: bool) -> AsyncJob:
        answer = await draft.parcel.deliver(
            self._connection, lambda send: self._connection.submit(draft.packed(send), or_store=not attached)
        )
        job = AsyncJob.accepted(self._connection, validate(Accepted, answer))
        if attached:
            self._attached[job] = None
        return job

    def _sent(self, sending: asyncio.Task[AsyncJob]) -> None:
        self._sending.discard(sending)
        # A failure that nobody waits for any more would be logged with a traceback.
        with suppress(asyncio.CancelledError):
            sending.exception()

    async def _cancel(self, job: AsyncJob) -> None:
        try:
            await asyncio.wait_for(job.cancel(), _CANCEL_SECONDS)
        except (TimeoutError, MeshdError) as error:
            if isinstance(error, TimeoutError) or error.code == ErrorCode.UNAVAILABLE:
                self._connection.notify(
                    f"job {job.id} may still be running; stop it with `meshd cancel {job.id}`"
                )
        finally:
            self._attached.pop(job, None)

    async def _rows(self, verb: str, key: str, *, following: bool = False) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        while True:
            page = await self._connection.call(
                verb, {"after": rows[-1][key]} if rows else {}, following=following
            )
            rows += page[verb]
            if not page["more"]:
                return rows


def _member(row: dict[str, Any]) -> MemberView:
    """A newer leader may describe more than this client knows."""
    return validate(MemberView, {key: row[key] for key in row.keys() & MemberView.model_fields.keys()})

"""Sends jobs. It keeps the attached ones running, and cancels those that are left when the client closes."""

import asyncio
import contextlib
from typing import Any

from meshd.client.ahead import begun, give_up
from meshd.client.connection import Connection
from meshd.client.draft import Draft
from meshd.client.job_link import JobLink
from meshd_protocol.answers import Accepted, Attended
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.models import validate

# Long enough for a takeover.
_CANCEL_SECONDS = 6
_FIRST_ATTENDANCE_SECONDS = 0.5


class Upload:
    """One job's `Draft.uploads()`. Each travels while the next is read."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._last: asyncio.Task[dict[str, Any]] | None = None

    async def add(self, request: bytes) -> None:
        await self.finish()
        self._last = await begun(self._connection.call("upload", request))

    async def finish(self) -> None:
        if self._last:
            await self._last

    def abandon(self) -> None:
        give_up(self._last)


class Submissions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending: set[asyncio.Task[JobLink]] = set()
        self._attached: dict[JobLink, asyncio.Task[None] | None] = {}
        self._attending: asyncio.Task[None] | None = None

    async def send(self, draft: Draft, upload: Upload) -> JobLink:
        await upload.finish()
        if not draft.document.attached:
            return await self._send(draft, attached=False)
        # If the caller is interrupted now, `close` still has to learn the id in order to cancel the job.
        sending = asyncio.create_task(self._send(draft, attached=True))
        self._sending.add(sending)
        sending.add_done_callback(self._sending.discard)
        sending.add_done_callback(give_up)
        return await asyncio.shield(sending)

    def release(self, job: JobLink) -> None:
        """Starts to cancel an attached job, or to delete the values that a map has given. `close` waits."""
        if job.consumed and not job.keyed:
            job.consumed = False
            self._attached[job] = asyncio.create_task(self._free(job))
        elif job.ended and not self._attached.get(job):
            self._attached.pop(job, None)
        elif job in self._attached and self._attached[job] is None:
            self._attached[job] = asyncio.create_task(self._cancel(job))

    async def close(self, *, cancel: bool) -> None:
        if self._sending:
            await asyncio.wait(self._sending, timeout=_CANCEL_SECONDS / 3)
        for sending in self._sending:
            sending.cancel()
        give_up(self._attending)
        for job in list(self._attached) if cancel else ():
            self.release(job)
        await asyncio.gather(*filter(None, self._attached.values()))

    async def _send(self, draft: Draft, *, attached: bool) -> JobLink:
        answer = await draft.parcel.deliver(
            self._connection,
            lambda fields: self._connection.submit(draft.packed(fields), or_store=not attached),
        )
        job = JobLink.accepted(self._connection, validate(Accepted, answer))
        job.keyed = draft.document.idempotency_key is not None
        if attached:
            self._attached[job] = None
            if self._attending is None or self._attending.done():
                self._attending = asyncio.create_task(self._attend())
        return job

    async def _attend(self) -> None:
        """Tells the leader again and again that this client is there, whether or not it reads results."""
        await asyncio.sleep(_FIRST_ATTENDANCE_SECONDS)
        while jobs := [job for job, cancelling in self._attached.items() if not cancelling]:
            try:
                reply = await self._connection.call("attend", {"jobs": [job.id for job in jobs]})
                answer = validate(Attended, reply)
            except MeshdError:
                answer = Attended(again_in=_FIRST_ATTENDANCE_SECONDS, ended=[])
            ended = set(answer.ended)
            for job in jobs:
                if job.id in ended and not self._attached.get(job):
                    self._attached.pop(job, None)
            await asyncio.sleep(answer.again_in)

    async def _free(self, job: JobLink) -> None:
        try:
            with contextlib.suppress(TimeoutError, MeshdError):
                await asyncio.wait_for(job.call("forget", keep_status=True), _CANCEL_SECONDS)
        finally:
            self._attached.pop(job, None)

    async def _cancel(self, job: JobLink) -> None:
        try:
            await asyncio.wait_for(job.cancel(), _CANCEL_SECONDS)
        except (TimeoutError, MeshdError) as error:
            if isinstance(error, TimeoutError) or error.code == ErrorCode.UNAVAILABLE:
                self._connection.notify(
                    f"job {job.id} may still be running; stop it with `meshd cancel {job.id}`"
                )
        finally:
            self._attached.pop(job, None)

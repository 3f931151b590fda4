"""Sends jobs, and cancels the attached ones that are left when the client closes."""

import asyncio
from typing import Any

from meshd.client.ahead import begun, give_up
from meshd.client.connection import Connection
from meshd.client.draft import Draft
from meshd.client.job_link import JobLink
from meshd_protocol.answers import Accepted
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.models import validate

# Long enough for a takeover.
_CANCEL_SECONDS = 6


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

    async def send(self, draft: Draft, upload: Upload, *, attached: bool) -> JobLink:
        await upload.finish()
        if not attached:
            return await self._send(draft, attached=False)
        # If the caller is interrupted now, `close` still has to learn the id in order to cancel the job.
        sending = asyncio.create_task(self._send(draft, attached=True))
        self._sending.add(sending)
        sending.add_done_callback(self._sending.discard)
        sending.add_done_callback(give_up)
        return await asyncio.shield(sending)

    def release(self, job: JobLink) -> None:
        """Starts to cancel an attached job, unless it has ended. `close` waits for that."""
        if job.ended:
            self._attached.pop(job, None)
        elif job in self._attached and self._attached[job] is None:
            self._attached[job] = asyncio.create_task(self._cancel(job))

    async def close(self, *, cancel: bool) -> None:
        if self._sending:
            await asyncio.wait(self._sending, timeout=_CANCEL_SECONDS / 3)
        for sending in self._sending:
            sending.cancel()
        for job in list(self._attached) if cancel else ():
            self.release(job)
        await asyncio.gather(*filter(None, self._attached.values()))

    async def _send(self, draft: Draft, *, attached: bool) -> JobLink:
        answer = await draft.parcel.deliver(
            self._connection, lambda send: self._connection.submit(draft.packed(send), or_store=not attached)
        )
        job = JobLink.accepted(self._connection, validate(Accepted, answer))
        if attached:
            self._attached[job] = None
        return job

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

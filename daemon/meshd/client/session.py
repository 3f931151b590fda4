"""One client's state: its connection, its private fleet if it has one, and the jobs attached to it."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any
from uuid import uuid4

from meshd.client.builder import JobBuilder
from meshd.client.connection import Connection, JobProxy, Notify, Patience, abandon, start_request
from meshd.client.discovery import Address, find_fleet
from meshd.client.local_fleet import LocalFleet
from meshd_protocol.answers import Accepted, Attended
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.models import validate

Server = str | Address | LocalFleet | None
# Long enough for a takeover.
_CANCEL_SECONDS = 6
_FIRST_ATTENDANCE_SECONDS = 0.5
_CUT_SHORT = (
    "a function's process, or one that it started, was still running after the job's grace and was killed, "
    "so what it was writing may be cut short; end it in an `atexit` handler, or raise grace"
)


class InputUpload:
    """Sends one job's `JobBuilder.uploads()`. Each request travels while the next is read."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._last: asyncio.Task[dict[str, Any]] | None = None

    async def add(self, request: bytes) -> None:
        await self.finish()
        self._last = await start_request(self._connection.call("upload", request))

    async def finish(self) -> None:
        if self._last:
            await self._last

    def abandon(self) -> None:
        abandon(self._last)


class ClientSession:
    """Submits jobs, keeps the attached ones running, and cancels those that are left when it closes."""

    def __init__(self, server: Server, fleet: str | None, patience: Patience | None, notify: Notify) -> None:
        self._local: LocalFleet | None = None
        self._defaults: dict[str, Any] = {}
        if isinstance(server, LocalFleet):
            self._local, self._defaults = server, {"export_env": True}
            address = _address_of(server)
            # Nothing restarts a private fleet, so a long silence is the end of it.
            patience = patience or Patience(30, 30, 30)
        else:
            address = server if isinstance(server, Address) else find_fleet(server, fleet)
        self.address = address
        self.connection = Connection(address, patience or Patience(), notify)
        self._runner_key = uuid4().hex
        self._sending: set[asyncio.Task[JobProxy]] = set()
        # Each attached job, with the task that cancels or frees it once that has begun.
        self._attached: dict[JobProxy, asyncio.Task[None] | None] = {}
        self._attending: asyncio.Task[None] | None = None

    def build(self, fields: Mapping[str, Any], *, attached: bool) -> JobBuilder:
        given = {**self._defaults, **fields}
        return JobBuilder(given | {"attached": True} if attached else given, self._runner_key)

    async def submit(self, builder: JobBuilder, upload: InputUpload) -> JobProxy:
        """Submits the job. The caller has added all of `builder.uploads()` to `upload`."""
        await upload.finish()
        if not builder.document.attached:
            return await self._send(builder, attached=False)
        # If the caller is interrupted now, `close` still has to learn the id in order to cancel the job.
        sending = asyncio.create_task(self._send(builder, attached=True))
        self._sending.add(sending)
        sending.add_done_callback(self._sending.discard)
        sending.add_done_callback(abandon)
        return await asyncio.shield(sending)

    def release(self, job: JobProxy) -> None:
        """Starts to cancel an attached job, or to delete the values that a map has given. `close` waits."""
        if job.consumed and not job.keyed:
            job.consumed = False
            self._attached[job] = asyncio.create_task(self._free(job))
        elif job.ended and not self._attached.get(job):
            self._attached.pop(job, None)
        elif job in self._attached and self._attached[job] is None:
            self._attached[job] = asyncio.create_task(self._cancel(job))

    async def close(self) -> None:
        try:
            await self._release_all()
            await self.connection.close()
        finally:
            local, self._local = self._local, None
            if local:
                local.stop()
                if local.cut_short:
                    self.connection.notify(_CUT_SHORT)

    async def _release_all(self) -> None:
        if self._sending:
            await asyncio.wait(self._sending, timeout=_CANCEL_SECONDS / 3)
        for sending in self._sending:
            sending.cancel()
        abandon(self._attending)
        # A private fleet's jobs end with it.
        if self._local is None:
            for job in list(self._attached):
                self.release(job)
        await asyncio.gather(*filter(None, self._attached.values()))

    async def _send(self, builder: JobBuilder, *, attached: bool) -> JobProxy:
        await builder.look_up_jobs(self.connection)
        submit = partial(self.connection.submit, or_store=not attached)
        answer = await builder.files.deliver(self.connection, lambda fields: submit(builder.packed(fields)))
        job = JobProxy.accepted(self.connection, validate(Accepted, answer))
        job.keyed, job.is_open = builder.document.idempotency_key is not None, builder.document.open
        # A key may lead to an earlier job, which on a bus with no accounts can be anyone's.
        if not job.keyed:
            job.mark_own()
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
                reply = await self.connection.call("attend", {"jobs": [job.id for job in jobs]})
                answer = validate(Attended, reply)
            except MeshdError:
                answer = Attended(again_in=_FIRST_ATTENDANCE_SECONDS, ended=[])
            ended = set(answer.ended)
            for job in jobs:
                if job.id in ended and not self._attached.get(job):
                    self._attached.pop(job, None)
            await asyncio.sleep(answer.again_in)

    async def _free(self, job: JobProxy) -> None:
        try:
            with contextlib.suppress(TimeoutError, MeshdError):
                await asyncio.wait_for(job.call("forget", keep_status=True), _CANCEL_SECONDS)
        finally:
            self._attached.pop(job, None)

    async def _cancel(self, job: JobProxy) -> None:
        try:
            await asyncio.wait_for(job.cancel(), _CANCEL_SECONDS)
        except (TimeoutError, MeshdError) as error:
            if isinstance(error, TimeoutError) or error.code == ErrorCode.UNAVAILABLE:
                notice = f"job {job.id} may still be running; stop it with `meshd cancel {job.id}`"
                self.connection.notify(notice)
        finally:
            self._attached.pop(job, None)


def _address_of(local: LocalFleet) -> Address:
    """Waits for a private fleet's bus, and stops the fleet if that fails."""
    try:
        return validate(Address, {"bus": local.login()})
    except BaseException:
        local.stop()
        raise

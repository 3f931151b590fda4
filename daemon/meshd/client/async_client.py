"""The client under asyncio. `blocking.py` runs this same code on a thread."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from itertools import chain
from typing import Any, Self
from uuid import uuid4

from meshd.client.async_job import AsyncJob
from meshd.client.connection import Connection, Patience
from meshd.client.discovery import Address, find_fleet
from meshd.client.draft import Draft, Function
from meshd.client.following import value_lists
from meshd.client.job_link import JobLink
from meshd.client.local_fleet import LocalFleet
from meshd.client.submissions import Submissions, Upload
from meshd_protocol.answers import JobStatus
from meshd_protocol.errors import invalid
from meshd_protocol.fleet import MemberView
from meshd_protocol.models import validate

Notify = Callable[[str], None]
warn: Notify = logging.getLogger("meshd").warning
_DRAIN_POLL_SECONDS = 0.2
_CUT_SHORT = (
    "a function's process, or one that it started, was still running after the job's grace and was killed, "
    "so what it was writing may be cut short; end it in an `atexit` handler, or raise grace"
)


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
        self._submissions = Submissions(self._connection)
        self._local: LocalFleet | None = None
        self._runner_key = uuid4().hex
        self._defaults: dict[str, Any] = {}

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
        client._local, client._defaults = local, {"export_env": True}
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
            await self._submissions.close(cancel=self._local is None)
            await self._connection.close()
        finally:
            local, self._local = self._local, None
            if local:
                local.stop()
                if local.cut_short:
                    self._connection.notify(_CUT_SHORT)

    async def submit(
        self, document: Mapping[str, Any] | None = None, /, *, attached: bool = False, **fields: Any
    ) -> AsyncJob:
        """Submits a job document, given as a mapping, as keywords or as both. `inputs` is any iterable.

        An `attached` job is cancelled if the client closes first, and starts no item while it is silent.
        """
        return AsyncJob(await self._submit(self._draft(document, fields, attached)))

    async def map(
        self, function: Function, inputs: Iterable[Any], **fields: Any
    ) -> AsyncGenerator[Any, None]:
        """Yields `function(input)` for each input, in order. Leaving early cancels the rest."""
        job = await self._submit(self._draft_for_map(function, inputs, fields))
        try:
            async for lists in value_lists(job):
                for value in chain.from_iterable(lists):
                    yield value
        finally:
            self._submissions.release(job)

    def job(self, job_id: int) -> AsyncJob:
        return AsyncJob(JobLink(self._connection, job_id))

    async def jobs(self) -> list[JobStatus]:
        return [validate(JobStatus, row) for row in await self._rows("jobs", "id")]

    async def members(self) -> list[MemberView]:
        return [_member(row) for row in await self._rows("members", "name")]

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

    def _draft(self, document: Mapping[str, Any] | None, fields: Mapping[str, Any], attached: bool) -> Draft:
        given = {**self._defaults, **(document or {}), **fields}
        return Draft(given | {"attached": True} if attached else given, self._runner_key)

    def _draft_for_map(self, function: Function, inputs: Iterable[Any], fields: Mapping[str, Any]) -> Draft:
        return Draft.for_map(
            function, inputs, {**self._defaults, **fields, "attached": True}, self._runner_key
        )

    async def _submit(self, draft: Draft) -> JobLink:
        upload = Upload(self._connection)
        try:
            for request in draft.uploads():
                await upload.add(request)
        except BaseException:
            upload.abandon()
            raise
        return await self._submissions.send(draft, upload)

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

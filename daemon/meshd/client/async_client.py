"""`AsyncClient`: the Python API under asyncio. `blocking.py` wraps it as `Client`."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

from meshd.client.appending import Appender, InputReader
from meshd.client.async_job import AsyncJob
from meshd.client.builder import Function, JobBuilder, map_fields
from meshd.client.connection import JobProxy, Notify, Patience, abandon
from meshd.client.discovery import Address
from meshd.client.local_fleet import LocalFleet
from meshd.client.outcomes import Outcomes, map_outcomes, values_for_map
from meshd.client.pickling import Pickler, Shared
from meshd.client.session import ClientSession, InputUpload, Server
from meshd.client.tokens import new_password, token_for
from meshd.client.tunnel import Tunnel
from meshd_protocol.answers import (
    Endpoint,
    Endpoints,
    FleetEvent,
    FleetEvents,
    JobPage,
    JobStatus,
    Login,
    People,
    Removed,
    SizedModel,
    StoreUse,
)
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.fleet import MemberView
from meshd_protocol.history import UsageKey, UsageTable
from meshd_protocol.limits import PAGE_ROWS
from meshd_protocol.membership import INVITATION_PREFIX
from meshd_protocol.models import validate
from meshd_protocol.people import PersonView

warn: Notify = logging.getLogger("meshd").warning
_DRAIN_POLL_SECONDS = 0.2
_READ_SECONDS = 0.01


class AsyncClient:
    """A connection to a fleet. With no `server`, it finds one as the commands do.

    `notify` is told, in a sentence, when a job cannot run or the fleet has stopped answering.
    """

    def __init__(
        self,
        server: Server | ClientSession = None,
        *,
        fleet: str | None = None,
        patience: Patience | None = None,
        notify: Notify = warn,
    ) -> None:
        # The blocking `Client` passes a session, which it shares with this one.
        if not isinstance(server, ClientSession):
            server = ClientSession(server, fleet, patience, notify)
        self._session = server
        self._connection = server.connection

    @classmethod
    def local(cls, *, notify: Notify = warn) -> Self:
        """Starts a private bus and member, which last until `close`. It blocks until they are up."""
        return cls(LocalFleet(), notify=notify)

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
        await self._session.close()

    async def submit(
        self, document: Mapping[str, Any] | None = None, /, *, attached: bool = False, **fields: Any
    ) -> AsyncJob:
        """Submits a job document, given as a mapping, as keywords or as both. `inputs` is any iterable.

        An `attached` job is cancelled if the client closes first, and starts no item while it is silent.
        """
        builder = self._session.build({**(document or {}), **fields}, attached=attached)
        return AsyncJob(await self._submit(builder), builder.pickler if builder.document.pickled else None)

    async def map(
        self, function: Function, inputs: Iterable[Any], *, progress: bool | None = None, **fields: Any
    ) -> AsyncGenerator[Any, None]:
        """Yields `function(input)` for each input, in order. Leaving early cancels the rest."""
        builder = self._session.build(map_fields(function, inputs, fields), attached=True)
        job, appender, reader = await self._submit(builder), None, None
        if builder.document.open:
            appender = Appender(job)
            reader = InputReader(iter(inputs), builder.pickler, appender, builder.document.batch or 1)
        try:
            async with aclosing(fed_outcomes(job, appender, progress, reader)) as pages:
                async for ready in pages:
                    for values, error in map(values_for_map, ready):
                        for value in values:
                            yield value
                        if error:
                            raise error
                        if reader:
                            reader.on_delivered(len(values))
        finally:
            self._session.release(job)

    def put(self, value: Any) -> Shared:
        """Pickles a value once, to be given to many calls. Each member fetches it once."""
        return Pickler({}).put(value)

    def job(self, job_id: int) -> AsyncJob:
        return AsyncJob(JobProxy(self._connection, job_id))

    async def find_job(self, name: str) -> int:
        """The id of the caller's latest job of this name."""
        return await self._connection.find_job(name)

    async def jobs(self, /, **filters: Any) -> list[JobStatus]:
        """Every job, by id. The filters are `user`, a list of `states`, and `since`, a Unix time."""
        return [validate(JobStatus, row) for row in await self._rows("jobs", "id", **filters)]

    async def members(self, max_age: float = 0) -> list[MemberView]:
        """With `max_age`, they may be that many seconds old, which spares the leader of a large fleet."""
        fields = {"max_age": max_age} if max_age else {}
        return [_member(row) for row in await self._rows("members", "name", following=False, **fields)]

    async def usage(self, by: UsageKey = "user", since: float = 0) -> UsageTable:
        """What has been used since the day of a Unix time, by `user`, `member` or `day`."""
        return validate(UsageTable, await self._connection.call("usage", {"by": by, "since": since}))

    async def services(self, wake: Iterable[int] = ()) -> list[Endpoints]:
        """The open services that the caller may call. Those in `wake` count as called, and start if idle."""
        rows = await self._rows("services", "job", following=True, wake=list(wake)[:PAGE_ROWS])
        return [validate(Endpoints, row) for row in rows]

    async def tunnel(self, service: Endpoints, replica: Endpoint) -> Tunnel:
        """Connects to a replica over the bus. Raises `ConnectionError` if it takes no connection."""
        await (tunnel := Tunnel(self._connection, service.ticket or "", replica)).open()
        return tunnel

    async def current_jobs(self, /, count: int = PAGE_ROWS, *, skip: int = 0, **filters: Any) -> JobPage:
        """One page of jobs, however many there are: running ones, then waiting ones, then the last to end."""
        request = {"current": count, **filters} | ({"skip": skip} if skip else {})
        return validate(JobPage, await self._connection.call("jobs", request))

    async def events(self) -> list[FleetEvent]:
        """The latest events under this leader, oldest first."""
        return validate(FleetEvents, await self._connection.call("events", {})).events

    async def store_use(self) -> StoreUse:
        return validate(StoreUse, await self._connection.call("store", {}))

    async def size_model(
        self, model: Mapping[str, Any], members: Sequence[str], hub_token: str | None = None
    ) -> dict[str, Any]:
        """A job's `model` field with its figures added, by one of `members` that has its files."""
        answer = await self._connection.call(
            "size", {"model": dict(model), "members": members, "hub_token": hub_token}
        )
        return validate(SizedModel, answer).model.model_dump(exclude_defaults=True)

    async def cordon(self, member: str) -> None:
        """The member finishes what it runs and is given nothing new."""
        await self._connection.call("cordon", {"member": member})

    async def uncordon(self, member: str) -> None:
        await self._connection.call("uncordon", {"member": member})

    async def drain(self, member: str, timeout: float | None = None) -> None:
        """Cordons the member and waits until it is empty. Its items are evicted after `timeout` seconds."""
        # Sent once: the fleet keeps the time of eviction, and a repeat would put it off.
        request = {"member": member, "timeout": timeout}
        row: dict[str, Any] | None = await self._connection.call("drain", request)
        while row and row["slots"] != 0:
            if not row["cordoned"]:
                raise invalid(f"{member} was uncordoned before it was empty")
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            rows = await self._rows("members", "name", following=True)
            row = next((each for each in rows if each["name"] == member), None)

    async def invite(self, *, expires: float | str = "24h", settings: str = "") -> str:
        """Returns a token with which one machine can `meshd join`. `settings` are for it, in TOML."""
        if not self._session.address.bus.ca:
            why = "this bus has no certificate authority to pin, so no machine can be invited to it"
            raise invalid(f"{why}; make a fleet for several machines with `sudo meshd init`")
        name, (password, hashed) = secrets.token_hex(6), new_password()
        request = {"id": name, "password_hash": hashed, "expires": expires, "settings": settings}
        await self._connection.call("invite", request)
        return token_for(self._address, INVITATION_PREFIX + name, password)

    async def revoke_member(self, member: str | None) -> None:
        """Ends a member's login, or with None the one that members share."""
        await self._connection.call("member_revoke", {"member": member})

    async def forget_member(self, member: str) -> None:
        """Removes a member that is down from the lists, and ends its login."""
        await self._connection.call("member_forget", {"member": member})

    async def whoami(self) -> PersonView:
        """The caller as the fleet knows them. `user` is None for a login that is no person's."""
        return validate(PersonView, await self._connection.call("whoami", {}))

    async def token(self) -> str:
        """The caller's own login token, for `meshd login` on another machine."""
        bus = self._session.address.bus
        if not (bus.user and bus.password and (await self.whoami()).user):
            raise invalid("this login is no person's, so it has no token; make one with `meshd user add`")
        return token_for(self._address, bus.user, bus.password.get_secret_value())

    async def users(self) -> list[PersonView]:
        return validate(People, await self._connection.call("users", {})).users

    async def add_user(self, name: str, *, admin: bool = False) -> str:
        """Gives someone a login unless they have one, and returns its token."""
        login = validate(Login, await self._connection.call("user_add", {"user": name, "admin": admin}))
        if members := ", ".join(login.one_account[:5]):
            risk = f"on {members}, {name}'s items run as the daemon does, and can read all that it can"
            self._connection.notify(f"{risk}; set [run] user there, as `meshd install` does")
        return token_for(self._address, login.user, login.password)

    async def set_user(self, /, name: str, **changes: Any) -> PersonView:
        """Changes `admin`, `max_cpus`, `max_gpus`, `max_bytes` or `max_priority`. None is the default."""
        return validate(PersonView, await self._connection.call("user_set", {**changes, "user": name}))

    async def remove_user(self, name: str) -> int:
        """Ends someone's login. Returns how many open jobs of theirs that cancelled."""
        return validate(Removed, await self._connection.call("user_remove", {"user": name})).cancelled

    @property
    def _address(self) -> Address:
        """With the servers that the connection has learned of."""
        return self._session.address.model_copy(update={"bus": self._connection.bus})

    async def _submit(self, builder: JobBuilder) -> JobProxy:
        upload = InputUpload(self._connection)
        try:
            for request in builder.uploads():
                await upload.add(request)
        except BaseException:
            upload.abandon()
            raise
        return await self._session.submit(builder, upload)

    async def _rows(
        self, verb: str, key: str, *, following: bool = False, **fields: Any
    ) -> list[dict[str, Any]]:
        """Collects every page of a listing. `key` is the field that the leader orders it by."""
        rows: list[dict[str, Any]] = []
        while True:
            request = fields | {"after": rows[-1][key]} if rows else fields
            page = await self._connection.call(verb, request, following=following)
            rows += page[verb]
            if not page["more"]:
                return rows


async def fed_outcomes(
    job: JobProxy, appender: Appender | None, progress: bool | None, reader: InputReader | None = None
) -> AsyncGenerator[list[Outcomes], None]:
    """A map's outcomes. Meanwhile its inputs are sent and, with a `reader`, read on this loop."""
    tasks = [asyncio.create_task(appender.send_all())] if appender else []
    tasks += [asyncio.create_task(_keep_reading(reader))] if reader else []
    try:
        async with aclosing(map_outcomes(job, progress)) as pages:
            async for ready in pages:
                yield ready
                for error in (task.exception() for task in tasks if task.done()):
                    # If the job has ended, its status says why.
                    if error and not (isinstance(error, MeshdError) and error.code == ErrorCode.CLOSED):
                        raise error
    finally:
        for task in tasks:
            abandon(task)


async def _keep_reading(reader: InputReader) -> None:
    while not reader.exhausted:
        reader.read(_READ_SECONDS)
        await asyncio.sleep(0 if reader.has_room else _READ_SECONDS)


def _member(row: dict[str, Any]) -> MemberView:
    """Parses a member, without the fields that only a newer leader knows."""
    return validate(MemberView, {key: row[key] for key in row.keys() & MemberView.model_fields.keys()})

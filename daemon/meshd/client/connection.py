"""Sends requests to the leader, and repeats them through leader changes and bus restarts.

Every request is safe to repeat. Waits are short polls, because a dead leader never answers a long one.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from uuid import uuid4

from meshd.base.paths import user_state
from meshd.bus.known_servers import learn_servers, with_known_servers
from meshd.bus.link import BusError, Link
from meshd.bus.stream import MESSAGE_ID, REQUEST_ID
from meshd.client.discovery import Address, login_name
from meshd_protocol import codec
from meshd_protocol.answers import Accepted, JobStatus
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.job import JobState
from meshd_protocol.limits import KIB
from meshd_protocol.membership import INVITATION_PREFIX
from meshd_protocol.models import validate
from meshd_protocol.services import TUNNEL_WAIT, TunnelReply, TunnelRequest
from meshd_protocol.subjects import Subjects

T = TypeVar("T")
Notify = Callable[[str], None]
POLL_SECONDS = 1.0
_FIRST_TIMEOUT, _MAX_TIMEOUT = 2.0, 10.0
_MAX_DOWNLOAD_TIMEOUT, _DOWNLOADS_AT_ONCE = 120.0, 2
_FIRST_PAUSE, _MAX_PAUSE = 0.02, 0.25
# An ordinary takeover ends sooner, and is not worth a message.
_QUIET_SECONDS = 5.0
_SECONDS_BEFORE_STORING = 1.0


@dataclass(frozen=True)
class Patience:
    """For how many seconds a request is repeated while the fleet does not answer."""

    first_contact: float = 8
    request: float = 30
    following: float = 900


class _RequestBackoff:
    """Paces one request's tries. Time counts from the first failure, so a suspended process loses none."""

    def __init__(self, patience: float) -> None:
        self.timeout = _FIRST_TIMEOUT
        self.waited = 0.0
        self._patience = patience
        self._pause = _FIRST_PAUSE
        self._since: float | None = None

    async def after(self, error: MeshdError) -> None:
        """Returns when it is time for the next try, or raises if there is to be none."""
        if error.code != ErrorCode.UNAVAILABLE:
            raise error
        self._since = self._since or time.monotonic()
        self.waited = time.monotonic() - self._since
        if self.waited >= self._patience:
            raise error
        if isinstance(error, BusError) and not error.no_responders:
            # The link may be slow rather than dead.
            self.timeout = min(self.timeout * 1.25, _MAX_TIMEOUT)
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, _MAX_PAUSE)


class Connection:
    """A client's link to the bus. It opens on first use."""

    def __init__(self, address: Address, patience: Patience, notify: Notify) -> None:
        self.notify = notify
        # The size of the next piece of an uploaded file. It follows the link's speed.
        self.piece_bytes = 32 * KIB
        self.downloading = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._download_timeout = _MAX_TIMEOUT
        self._subjects = Subjects(address.fleet)
        self._patience = patience
        self.bus = with_known_servers(address.bus, user_state())
        self._link = Link(self.bus)
        self._opening = asyncio.Lock()
        self._open = self._closed = self._contacted = False

    async def open(self) -> None:
        if self._closed:
            raise RuntimeError("the client is closed")
        async with self._opening:
            # A bus that is starting listens within moments. A wrong address should not take long to tell.
            backoff = _RequestBackoff(self._patience.first_contact / 4)
            while not self._open:
                try:
                    await self._link.open()
                except MeshdError as error:
                    await backoff.after(error)
                else:
                    self._open = True
                    # An invited machine may ask nothing else than to join.
                    if not (self.bus.user or "").startswith(INVITATION_PREFIX):
                        with contextlib.suppress(MeshdError):
                            self.bus = await learn_servers(self._link, self._subjects, self.bus, user_state())

    async def close(self) -> None:
        was_open, self._open, self._closed = self._open, False, True
        if was_open:
            await self._link.close()

    async def call(
        self, verb: str, request: dict[str, Any] | bytes, *, following: bool = False
    ) -> dict[str, Any]:
        """Makes a request. With `following` the leader may hold it, and a long outage is waited out."""
        data = request if isinstance(request, bytes) else codec.pack(request)
        backoff, notified = self._backoff(following=following), False
        held = POLL_SECONDS if following else 0
        headers = {MESSAGE_ID: uuid4().hex} if verb == "upload" else None
        while True:
            await self.open()
            try:
                if verb == "download":
                    answer = await self._download(data)
                else:
                    answer = await self._request(verb, data, backoff.timeout + held, headers)
            except MeshdError as error:
                await backoff.after(error)
                if following and self._contacted and not notified and backoff.waited > _QUIET_SECONDS:
                    notified = True
                    self.notify(f"{error}; still trying")
            else:
                if notified:
                    self.notify("the fleet answers again")
                return answer

    async def tunnel(self, member: str, request: TunnelRequest) -> TunnelReply:
        """Makes a request of a member's tunnel. It needs no leader."""
        subject, data = self._subjects.member("tunnel", member), codec.encode(request)
        backoff, held = self._backoff(following=False), 0 if request.received is None else TUNNEL_WAIT
        while True:
            await self.open()
            try:
                return codec.decode(
                    TunnelReply, await self._link.request(subject, data, timeout=backoff.timeout + held)
                )
            except MeshdError as error:
                # Another replica may do for a connection that has not begun.
                if request.port or request.close:
                    raise
                await backoff.after(error)

    async def find_job(self, name: str) -> int:
        """The id that a text stands for: its number, or else the caller's latest job of that name."""
        if name.isascii() and name.isdecimal():
            return int(name)
        return validate(JobStatus, await self.call("find", {"name": name, "user": login_name() or None})).id

    async def submit(self, document: bytes, *, or_store: bool) -> dict[str, Any]:
        """Submits a job to the leader. With `or_store` it goes to the store when nobody leads."""
        # One message id goes with every try, by either route, so they make one job.
        message_id = uuid4().hex
        backoff = self._backoff(following=False)
        while True:
            await self.open()
            try:
                return await self._request("submit", document, backoff.timeout, {MESSAGE_ID: message_id})
            except MeshdError as error:
                # To a submitter in an account of its own, a missing leader is a time-out.
                leaderless = isinstance(error, BusError) and self._link.connected
                due = or_store and leaderless and backoff.waited >= _SECONDS_BEFORE_STORING
                if due and (job := await self._store(document, message_id)):
                    return {"job": job, "reason": "no daemon is leading; it is stored, and runs when one is"}
                await backoff.after(error)

    def _backoff(self, *, following: bool) -> _RequestBackoff:
        if not self._contacted:
            return _RequestBackoff(self._patience.first_contact)
        return _RequestBackoff(self._patience.following if following else self._patience.request)

    async def _request(
        self, verb: str, data: bytes, timeout: float, headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        try:
            reply = await self._link.request(self._subjects.api(verb), data, timeout=timeout, headers=headers)
        except BusError as error:
            if error.no_responders:
                error.message = f"the bus answers, but no daemon leads the fleet {self._subjects.fleet!r}"
            elif self._link.connected:
                error.message += "; no daemon leads the fleet, or the link is slow"
            raise
        self._contacted = True
        answer: dict[str, Any] = codec.unpack(reply)
        if failure := answer.get("error"):
            raise MeshdError(failure["code"], failure["message"])
        return answer

    async def _download(self, request: bytes) -> dict[str, Any]:
        """Requests a chunk, with a timeout that follows the link's speed."""
        # A chunk crosses the leader's link twice. Asked for again too soon, it would only crowd that.
        began, timeout = time.monotonic(), self._download_timeout
        try:
            answer = await self._request("download", request, timeout)
        except BusError:
            if time.monotonic() - began >= timeout:
                self._download_timeout = min(2 * timeout, _MAX_DOWNLOAD_TIMEOUT)
            raise
        self._download_timeout = max(_MAX_TIMEOUT, 4 * (time.monotonic() - began), timeout / 2)
        return answer

    async def _store(self, document: bytes, message_id: str) -> int | None:
        """Publishes a job straight to the submissions stream. Returns its id, or None on failure."""
        headers = {REQUEST_ID if self._link.clustered else MESSAGE_ID: message_id}
        try:
            ack = codec.load_json(await self._link.request(self._subjects.submit, document, headers=headers))
        except BusError:
            return None
        # On a replicated bus, a submitter's request goes to the leader even by this subject.
        return None if "error" in ack else int(ack.get("seq") or ack["job"])


class JobProxy:
    """Makes requests about one job, and remembers what the answers have shown of it."""

    def __init__(self, connection: Connection, job_id: int) -> None:
        self.id = job_id
        self.connection = connection
        self.reason: str | None = None
        self.ended = False
        # Set by a `map` that has given all of its values, if they are worth deleting from the store.
        self.consumed = False
        # Set by a reader that will not ask again for the results that it has had, if its job is open.
        self.discarding = self.is_open = False
        self._own: bool | None = None
        # It has an idempotency key, so it may be asked for again.
        self.keyed = False
        self._notified_reason: str | None = None
        self._notified_warning: str | None = None
        self._submitted_at: float | None = None

    @classmethod
    def accepted(cls, connection: Connection, answer: Accepted) -> Self:
        """The proxy of a job that was just submitted. If the job cannot run, it notifies at once."""
        job = cls(connection, answer.job)
        job.reason = answer.reason
        job.notify_state(answer.state or JobState.WAITING, answer.reason)
        return job

    async def status(self) -> JobStatus:
        return self.observe(validate(JobStatus, await self.call("status")))

    def mark_own(self) -> None:
        self._own = True

    async def is_own(self) -> bool:
        """Whether it is the caller's job. Only then may its results be unpickled, which runs their code."""
        if self._own is None:
            caller, status = await self.connection.call("whoami", {}), await self.status()
            own = status.user is not None and status.user == (caller["user"] or login_name())
            if own and status.retry_of and caller["user"] and caller["admin"]:
                # An administrator may retry anyone's job, and the retry inherits its results.
                try:
                    own = await JobProxy(self.connection, status.retry_of).is_own()
                except MeshdError as error:
                    if error.code != ErrorCode.UNKNOWN_JOB:
                        raise
                    own = False
            self._own = own
        return self._own

    async def cancel(self) -> JobStatus:
        if self._submitted_at is not None:
            # The id must still be this job's, and not one that a wiped store gave to someone else.
            await self.status()
        return self.observe(validate(JobStatus, await self.call("cancel")))

    async def chunks(self, name: str, count: int) -> AsyncGenerator[bytes, None]:
        """Downloads a stored object. Only a few chunks travel at a time, over all of a client's downloads."""

        async def download(number: int) -> bytes:
            async with self.connection.downloading:
                answer = await self.call("download", following=True, object=name, chunk=number)
            return bytes(answer["data"])

        requests: deque[asyncio.Task[bytes]] = deque()
        try:
            for number in range(count):
                requests.append(asyncio.create_task(download(number)))
                if len(requests) == _DOWNLOADS_AT_ONCE:
                    yield await requests.popleft()
            while requests:
                yield await requests.popleft()
        finally:
            for each in requests:
                abandon(each)

    async def call(self, verb: str, *, following: bool = False, **fields: Any) -> dict[str, Any]:
        try:
            return await self.connection.call(verb, {"job": self.id, **fields}, following=following)
        except MeshdError as error:
            if following and error.code == ErrorCode.UNKNOWN_JOB and self._submitted_at is not None:
                self.ended = True
                why = f"the job is gone from the fleet ({error})"
                raise MeshdError(ErrorCode.RESULTS_LOST, why) from None
            raise

    def observe(self, status: JobStatus, *, following: bool = False) -> JobStatus:
        """Records a status and returns it. Raises if it is that of another job with this id."""
        if self._submitted_at not in (None, status.submitted_at):
            raise self.id_reused()
        if following:
            self.notify_state(status.state, status.reason)
            if status.warning not in (None, self._notified_warning):
                self._notified_warning = status.warning
                self.connection.notify(f"job {self.id}: {status.warning}")
        self._submitted_at, self.reason, self.ended = status.submitted_at, status.reason, status.state.final
        return status

    def notify_state(self, state: JobState, reason: str | None) -> None:
        if reason not in (None, self._notified_reason) and not state.final:
            self._notified_reason = reason
            self.connection.notify(f"job {self.id} is {state}: {reason}")

    def id_reused(self) -> MeshdError:
        self.ended = True
        why = f"job {self.id} is gone: the store was wiped or rolled back, and reused its id"
        return MeshdError(ErrorCode.RESULTS_LOST, why)


async def start_request(request: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs a request in the background, and returns its task once the request has been sent."""
    task = asyncio.create_task(request)
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        task.cancel()
        raise
    return task


def abandon(task: asyncio.Task[Any] | None) -> None:
    """Cancels a task whose outcome is no longer wanted."""
    if task and not task.cancel() and not task.cancelled():
        # A failure that nobody waits for any more would be logged with a traceback.
        task.exception()

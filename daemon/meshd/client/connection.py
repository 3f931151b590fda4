"""Requests to the leader, repeated through leader changes and bus restarts.

Every request is safe to repeat. Waits are short polls, because a dead leader never answers a long one.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from meshd.bus.link import BusError, Link
from meshd.client.discovery import Address
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.limits import KIB
from meshd_protocol.subjects import Subjects

POLL_SECONDS = 1.0
_FIRST_TIMEOUT, _LONGEST_TIMEOUT = 2.0, 10.0
_LONGEST_DOWNLOAD = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
# An ordinary takeover ends sooner, and is not worth a message.
_QUIET_SECONDS = 5.0
_SECONDS_BEFORE_STORING = 1.0


@dataclass(frozen=True)
class Patience:
    """For how many seconds a request is repeated while the fleet does not answer."""

    first_contact: float = 8
    request: float = 30
    following: float = 900


class _Retries:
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
            self.timeout = min(self.timeout * 1.25, _LONGEST_TIMEOUT)
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)


class Connection:
    def __init__(self, address: Address, patience: Patience, notify: Callable[[str], None]) -> None:
        self.notify = notify
        # Of the next piece of a file. It follows the link's speed.
        self.piece_bytes = 32 * KIB
        self.downloading = asyncio.Semaphore(2)
        self._download_timeout = _LONGEST_TIMEOUT
        self._subjects = Subjects(address.fleet)
        self._patience = patience
        self._link = Link(address.bus)
        self._opening = asyncio.Lock()
        self._open = self._closed = self._contacted = False

    async def open(self) -> None:
        if self._closed:
            raise RuntimeError("the client is closed")
        async with self._opening:
            # A bus that is starting listens within moments. A wrong address should not take long to tell.
            retries = _Retries(self._patience.first_contact / 4)
            while not self._open:
                try:
                    await self._link.open()
                    self._open = True
                except MeshdError as error:
                    await retries.after(error)

    async def close(self) -> None:
        was_open, self._open, self._closed = self._open, False, True
        if was_open:
            await self._link.close()

    async def call(
        self, verb: str, request: dict[str, Any] | bytes, *, following: bool = False
    ) -> dict[str, Any]:
        """With `following`, the leader may hold the request for `POLL_SECONDS`, and an outage is sat out."""
        data = request if isinstance(request, bytes) else codec.pack(request)
        retries, told = self._retries(following=following), False
        headers = {"Nats-Msg-Id": uuid4().hex} if verb == "upload" else None
        while True:
            await self.open()
            try:
                if verb == "download":
                    answer = await self._download(data)
                else:
                    answer = await self._ask(verb, data, retries.timeout + POLL_SECONDS * following, headers)
            except MeshdError as error:
                await retries.after(error)
                if following and self._contacted and not told and retries.waited > _QUIET_SECONDS:
                    told = True
                    self.notify(f"{error}; still trying")
            else:
                if told:
                    self.notify("the fleet answers again")
                return answer

    async def submit(self, document: bytes, *, or_store: bool) -> dict[str, Any]:
        """One message id goes with every try, by either route, so they make one job."""
        headers = {"Nats-Msg-Id": uuid4().hex}
        retries = self._retries(following=False)
        while True:
            await self.open()
            try:
                return await self._ask("submit", document, retries.timeout, headers)
            except MeshdError as error:
                # To a submitter in an account of its own, a missing leader is a time-out.
                leaderless = isinstance(error, BusError) and self._link.connected
                due = or_store and leaderless and retries.waited >= _SECONDS_BEFORE_STORING
                if due and (job := await self._store(document, headers)):
                    return {"job": job, "reason": "no daemon is leading; it is stored, and runs when one is"}
                await retries.after(error)

    def _retries(self, *, following: bool) -> _Retries:
        if not self._contacted:
            return _Retries(self._patience.first_contact)
        return _Retries(self._patience.following if following else self._patience.request)

    async def _ask(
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
        """A chunk crosses the leader's link twice. Asked for again too soon, it would only crowd that."""
        began, timeout = time.monotonic(), self._download_timeout
        try:
            answer = await self._ask("download", request, timeout)
        except BusError:
            if time.monotonic() - began >= timeout:
                self._download_timeout = min(2 * timeout, _LONGEST_DOWNLOAD)
            raise
        self._download_timeout = max(_LONGEST_TIMEOUT, 4 * (time.monotonic() - began), timeout / 2)
        return answer

    async def _store(self, document: bytes, headers: dict[str, str]) -> int | None:
        try:
            ack = codec.load_json(await self._link.request(self._subjects.submit, document, headers=headers))
        except BusError:
            return None
        # On a replicated bus, a submitter's request goes to the leader even by this subject.
        return None if "error" in ack else int(ack.get("seq") or ack["job"])

"""Lists jobs and members, a page at a time. People watch these all day, so they are made as they are sent."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from meshd.leader.handlers.access import public_member
from meshd.leader.handlers.status import StatusReader, describe, state_of
from meshd.leader.state.leader_state import LeaderState
from meshd.scheduling.score import natural
from meshd_protocol.api import JobsRequest, MembersRequest
from meshd_protocol.limits import PAGE_ROWS


class Lister:
    def __init__(self, state: LeaderState, reader: StatusReader) -> None:
        self._state = state
        self._reader = reader
        self._names: list[str] = []
        # By member and whether it is for an administrator: when the row was made, and the row.
        self._rows: dict[tuple[str, bool], tuple[float, dict[str, Any]]] = {}

    def jobs(self, request: JobsRequest, caller: str | None) -> dict[str, Any]:
        """A `JobPage`."""
        ledger, rows = self._state.ledger, request.current or PAGE_ROWS
        filtered = not (request.user is None and request.states is None and request.since is None)
        passing = list(self._passing(request)) if filtered else None
        if request.current:
            ordered = self._passing(request) if passing is None else passing
            ids = list(islice(ordered, request.skip, request.skip + rows + 1))
        else:
            every = ledger.ids if passing is None else sorted(passing)
            start = bisect_right(every, request.after)
            ids = every[start : start + rows + 1]
        return {
            "jobs": [self._reader.status_for(caller, ledger.known_job(each)) for each in ids[:rows]],
            "more": len(ids) > rows,
            "open": len(ledger.open),
            "finished": len(ledger.ids) - len(ledger.open),
            "matching": len(ledger.ids if passing is None else passing),
        }

    def _passing(self, request: JobsRequest) -> Iterator[int]:
        """The jobs that pass the filters: running ones, then waiting ones, then the last to end."""
        ledger, jobs, user = self._state.ledger, self._state.jobs.values(), request.user
        states = None if request.states is None else frozenset(request.states)
        if states is None or not all(each.final for each in states):
            for job in chain((job for job in jobs if job.leases), (job for job in jobs if not job.leases)):
                if (user is None or user == job.record.user) and (
                    not states or state_of(job.record, job) in states
                ):
                    yield job.id
        for archive in (ledger.finished, ledger.rejected):
            for entry in reversed(archive.entries.values()):
                if states is None or entry.state in states:
                    whose, ended_at, _ = archive.facts(entry)
                    if user in (None, whose) and ended_at >= (request.since or 0):
                        yield entry.job

    def members(self, request: MembersRequest, caller: str | None) -> dict[str, Any]:
        """A `MemberPage`."""
        members, admin = self._state.members, self._state.people.is_admin(caller)
        if set(members) != set(self._names):
            self._names, self._rows = sorted(members, key=natural), {}
        start = bisect_right(self._names, natural(request.after), key=natural)
        page = [
            self._member(name, request.max_age, admin=admin)
            for name in self._names[start : start + PAGE_ROWS]
        ]
        return {"members": page, "more": start + PAGE_ROWS < len(self._names)}

    def _member(self, name: str, max_age: float, *, admin: bool) -> dict[str, Any]:
        now = self._state.now
        if max_age and (kept := self._rows.get((name, admin))) and now - kept[0] < max_age:
            return kept[1]
        view = describe(self._state.members[name])
        row = (view if admin else public_member(view)).model_dump()
        if max_age:
            self._rows[name, admin] = now, row
        return row

"""Adds, changes and removes people, and keeps the bus's servers told of their logins.

The journal has the logins. Each server's supervisor reports the digest of those that it holds, and gets them
all again when that differs. A person is handed a password only once the servers accept it.
"""

from dataclasses import dataclass
from typing import Any

from meshd.base.effects import Publish
from meshd.leader.events import NewPassword
from meshd.leader.handlers.jobs import JobHandler
from meshd.leader.handlers.procedures import Procedure, Until
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import answers, api
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden, invalid, over_limit
from meshd_protocol.job import JobState
from meshd_protocol.journal import PersonChanged
from meshd_protocol.messages import LOGINS_REPORT_SECONDS, Logins, LoginsHeld
from meshd_protocol.people import ROOT, SHARED, Limits, Person

MAX_PEOPLE = 2000
# A server that has missed two reports is taken to be down.
_SERVER_SILENCE = 2.5 * LOGINS_REPORT_SECONDS
# A client repeats its request soon after this.
_PATIENCE_SECONDS = 1.5
_NO_LOGINS = (
    "this bus cannot be given logins, since meshd does not run it; "
    "use the bus of `meshd serve`, or one from `meshd init` and `meshd install`"
)


@dataclass(eq=False)
class PeopleHandler:
    _state: LeaderState
    _jobs: JobHandler

    def __post_init__(self) -> None:
        # By server, its last report and when that came.
        self._servers: dict[str, tuple[LoginsHeld, float]] = {}
        # Those whose logins the servers may not all hold yet. A new leader knows of none for sure.
        self._unconfirmed = set(self._state.ledger.people)
        self._elected_at = self._state.now
        self._logins = self._current_logins()

    def on_logins_held(self, report: LoginsHeld) -> None:
        self._servers = self._live_servers() | {report.server: (report, self._state.now)}
        if report.digest != self._logins.digest:
            self._publish()
        elif self._servers_agree():
            self._unconfirmed.clear()

    def listed(self) -> answers.People:
        people = self._state.people
        shared = [SHARED] if any(report.shared for report, _ in self._servers.values()) else []
        names = sorted(filter(people.find, {*self._state.ledger.people, *shared}))
        return answers.People(users=list(map(people.view, names)))

    def add(self, request: api.AddUserRequest, caller: str | None) -> Procedure[dict[str, Any]]:
        """Gives a person's login, and makes it if need be. So a repeat of the request is safe."""
        if (known := self._state.people.find(request.user)) and not known.password:
            raise invalid(f"the login of {SHARED} is in the client.toml that `meshd init` wrote")
        return (yield from self._login(request.user, caller, admin=request.admin))

    def log_in(self, request: api.LoginRequest) -> Procedure[dict[str, Any]]:
        """Gives the login of someone whom a member knows by their Unix account."""
        name, known = request.user, self._state.ledger.people.get(request.user)
        if name == SHARED:
            raise forbidden(f"{SHARED} is the name of the shared login, so no Unix account can have it")
        if known and known.removed and name != ROOT:
            raise forbidden(f"{name} was removed from this fleet; ask an administrator for `meshd user add`")
        return (yield from self._login(name, name, admin=name == ROOT))

    def change(self, request: api.SetUserRequest, caller: str | None) -> None:
        person = self._known(request.user)
        given = request.model_dump(include={*Limits.model_fields}, exclude_unset=True)
        admin = person.admin if request.admin is None else request.admin
        changed = {"limits": person.limits.model_copy(update=given), "admin": admin}
        self._record(person.model_copy(update=changed), "person changed", caller, admin=admin, **given)
        self._state.agenda.ask_for_dispatch(self._state.members.up)

    def remove(self, request: api.RemoveUserRequest, caller: str | None) -> Procedure[dict[str, Any]]:
        """Ends a person's login and their open jobs. What they have stored stays for its retention."""
        state, name = self._state, request.user
        if name not in state.ledger.people or state.people.find(name):
            self._known(name)
            self._record(Person(name=name, removed=True), "person removed", caller)
        jobs = [job for job in state.jobs.values() if job.owner == name]
        for job in jobs:
            self._jobs.stop(job, JobState.CANCELLED, "its owner was removed from the fleet")
        # The leader refuses them already, so a server that is late does no harm.
        yield Until(self._servers_agree, _PATIENCE_SECONDS)
        return answers.Removed(user=name, cancelled=len(jobs)).model_dump()

    def _login(self, name: str, caller: str | None, *, admin: bool) -> Procedure[dict[str, Any]]:
        state = self._state
        if not self._servers:
            yield from self._await_servers()
        password = "" if state.people.find(name) else (yield NewPassword())
        if not (person := state.people.find(name)):
            if name not in state.ledger.people and len(state.ledger.people) >= MAX_PEOPLE:
                raise over_limit(f"the fleet has had its limit of {MAX_PEOPLE:,} people")
            person = Person(name=name, password=password, admin=admin)
            self._record(person, "person added", caller, admin=admin)
        elif admin and not person.admin:
            self._record(person.model_copy(update={"admin": True}), "person changed", caller, admin=True)
        yield Until(lambda: name not in self._unconfirmed, _PATIENCE_SECONDS)
        # One server that is stuck must not keep everyone out of the others.
        if name in self._unconfirmed and self._logins.digest not in self._digests_held():
            why = "the bus has not taken the login yet; see `journalctl -u meshd-bus`"
            raise MeshdError(ErrorCode.UNAVAILABLE, why)
        members = state.members.up.items()
        shared = [name for name, each in members if each.inventory and not each.inventory.offer.accounts]
        return answers.Login(user=name, password=person.password, one_account=sorted(shared)).model_dump()

    def _await_servers(self) -> Procedure[None]:
        """Raises if no server reports. A new leader gives them a moment, and so does a fleet with people."""

        def expected() -> bool:
            return self._state.now < self._elected_at + _SERVER_SILENCE or bool(self._logins.passwords)

        if expected():
            self._publish()
            yield Until(lambda: self._servers, _PATIENCE_SECONDS)
        if not self._servers and not self._logins.passwords:
            raise MeshdError(ErrorCode.UNAVAILABLE if expected() else ErrorCode.NO_LOGINS, _NO_LOGINS)

    def _known(self, name: str) -> Person:
        if person := self._state.people.find(name):
            return person
        raise MeshdError(ErrorCode.UNKNOWN_USER, f"the fleet has nobody named {name}; see `meshd user list`")

    def _record(self, person: Person, event: str, caller: str | None, **fields: object) -> None:
        self._state.journal.record(PersonChanged(person=person))
        self._state.journal.log("info", event, person=person.name, user=caller, **fields)
        if (logins := self._current_logins()).digest != self._logins.digest:
            self._logins = logins
            self._unconfirmed.add(person.name)
            self._publish()

    def _current_logins(self) -> Logins:
        people = self._state.ledger.people
        passwords = {name: each.password for name, each in sorted(people.items()) if each.password}
        shared = self._state.people.find(SHARED)
        return Logins(passwords=passwords, shared=bool(shared and not shared.password))

    def _publish(self) -> None:
        # A deposed leader could bring back a login that its successor has removed.
        self._state.journal.writer.confirm()
        self._state.journal.emit(Publish(self._state.settings.subjects.logins, self._logins))

    def _live_servers(self) -> dict[str, tuple[LoginsHeld, float]]:
        since = self._state.now - _SERVER_SILENCE
        return {name: (report, heard) for name, (report, heard) in self._servers.items() if heard > since}

    def _digests_held(self) -> set[str]:
        return {report.digest for report, _ in self._live_servers().values()}

    def _servers_agree(self) -> bool:
        return self._digests_held() == {self._logins.digest}

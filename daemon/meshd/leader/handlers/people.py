"""Adds, changes and removes people."""

from dataclasses import dataclass
from typing import Any

from meshd.leader.events import NewPassword
from meshd.leader.handlers.jobs import JobHandler
from meshd.leader.handlers.logins import LoginKeeper
from meshd.leader.handlers.procedures import Procedure
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import answers, api
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden, invalid, over_limit
from meshd_protocol.job import JobState
from meshd_protocol.journal import PersonChanged
from meshd_protocol.people import ROOT, SHARED, Limits, Person

MAX_PEOPLE = 2000


@dataclass(eq=False)
class PeopleHandler:
    _state: LeaderState
    _jobs: JobHandler
    _logins: LoginKeeper

    def listed(self) -> answers.People:
        people = self._state.people
        shared = [SHARED] if self._logins.has_shared_login else []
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
        self._state.eligibility.on_limits_changed(person.name)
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
        yield from self._logins.await_agreement()
        return answers.Removed(user=name, cancelled=len(jobs)).model_dump()

    def _login(self, name: str, caller: str | None, *, admin: bool) -> Procedure[dict[str, Any]]:
        state = self._state
        yield from self._logins.await_servers()
        password = "" if state.people.find(name) else (yield NewPassword())
        if not (person := state.people.find(name)):
            if name not in state.ledger.people and len(state.ledger.people) >= MAX_PEOPLE:
                raise over_limit(f"the fleet has had its limit of {MAX_PEOPLE:,} people")
            person = Person(name=name, password=password, admin=admin)
            self._record(person, "person added", caller, admin=admin)
        elif admin and not person.admin:
            self._record(person.model_copy(update={"admin": True}), "person changed", caller, admin=True)
        yield from self._logins.await_accepted(name)
        members = state.members.up.items()
        shared = [name for name, each in members if each.inventory and not each.inventory.offer.accounts]
        return answers.Login(user=name, password=person.password, one_account=sorted(shared)).model_dump()

    def _known(self, name: str) -> Person:
        if person := self._state.people.find(name):
            return person
        raise MeshdError(ErrorCode.UNKNOWN_USER, f"the fleet has nobody named {name}; see `meshd user list`")

    def _record(self, person: Person, event: str, caller: str | None, **fields: object) -> None:
        self._state.journal.record(PersonChanged(person=person))
        self._state.journal.log("info", event, person=person.name, user=caller, **fields)
        self._logins.on_changed(person.name)

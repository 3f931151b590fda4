"""Who may make which request, and what is left out of the answers about other people's work.

`api.VERBS` gives each verb its rule.
"""

from collections.abc import Iterator
from typing import Any

from meshd.leader.log.job_record import JobRecord
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import api
from meshd_protocol.api import Access
from meshd_protocol.errors import forbidden
from meshd_protocol.fleet import MemberView

_VERB_OF = {verb.request: name for name, verb in api.VERBS.items()}
# Of a status, the fields that can quote its job's document or output.
_PRIVATE_FIELDS = ("name", "program", "reason", "warning")
_PUBLIC_EVENT_FIELDS = ("job", "user", "member", "state", "items", "succeeded", "failed", "index", "count")


def check_caller(state: LeaderState, caller: str | None) -> None:
    if caller is not None and not state.people.find(caller):
        raise forbidden(f"{caller} has no login on this fleet; ask an administrator for `meshd user add`")


def check_request(state: LeaderState, caller: str | None, request: api.Request) -> None:
    if caller is None:
        return
    verb = _VERB_OF[type(request)]
    rule = api.VERBS[verb].access
    if isinstance(request, api.StatusRequest) and request.index is not None:
        rule = Access.OWNER
    if rule is Access.MEMBER:
        raise forbidden(f"{verb} needs a member's own login; use sudo on a member")
    if rule is Access.ADMIN and not state.people.is_admin(caller):
        fix = "ask one, or use sudo on a member"
        raise forbidden(f"{verb} is for administrators, and {caller} is not one; {fix}")
    for record in _jobs_named(state, request) if rule in (Access.OWNER, Access.CALLER) else ():
        if not (state.people.may_call if rule is Access.CALLER else state.people.may_read)(caller, record):
            whose = f"job {record.admitted.job} belongs to {record.user or 'an administrator'}"
            raise forbidden(f"{whose}; {verb} is for its owner and for administrators")


def _jobs_named(state: LeaderState, request: api.Request) -> Iterator[JobRecord]:
    if isinstance(request, api.JobRequest):
        yield state.ledger.known_job(request.job)
    elif isinstance(request, api.AttendRequest):
        yield from filter(None, map(state.ledger.job, request.jobs))


def public_status(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | dict.fromkeys(_PRIVATE_FIELDS)


def public_event(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name in _PUBLIC_EVENT_FIELDS}


def public_member(member: MemberView) -> MemberView:
    """Leaves out ad-hoc programs, whose keys quote their commands, and why a program failed."""
    named = set(member.programs)
    public = {
        "warm": [program for program in member.warm if program in named],
        "failed": {program: "its items failed" for program in member.failed if program in named},
        "item_seconds": {program: each for program, each in member.item_seconds.items() if program in named},
    }
    return member.model_copy(update=public)

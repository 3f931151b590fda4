"""A `model` job: getting its figures from a member, and turning a placement into claims."""

from collections.abc import Mapping
from dataclasses import dataclass

from meshd.base.effects import Publish
from meshd.leader.books import Job, Member
from meshd.leader.members import selection, views
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd.scheduling.capacity import Capacity
from meshd.scheduling.filter import PASSING, has_engine, rejections
from meshd.scheduling.picks import grouped, shortfall_of
from meshd.scheduling.score import natural
from meshd.serving import placement
from meshd_protocol.claims import Claim, DeviceClaim
from meshd_protocol.fleet import MemberView
from meshd_protocol.messages import Sized, SizeRequest
from meshd_protocol.placement import Candidate

_SIZING_SECONDS = 10.0
_WAITING_SECONDS = 1.0
_SHOWN = 20


@dataclass(frozen=True)
class Seats:
    candidate: Candidate
    claims: list[tuple[Member, Claim]]


def ask_for_size(term: Term, job: Job) -> None:
    """One member at a time, since the file may be on a shared disk that is slow."""
    model = job.document.model
    # A job that it comes after may be the one that makes the file.
    if model is None or job.model or job.blockers or term.timers.is_set(Alarm.SIZING, job.id):
        return
    if not (mains := {name for name in job.eligible if _may_be_main(job, term.members[name])}):
        # Nothing else touches the job when a member that could be asked joins those that cannot.
        if job.eligible:
            term.timers.set(term.now + _WAITING_SECONDS, Alarm.SIZING, job.id)
        return
    if mains.issubset(job.asked):
        job.asked.clear()
    job.asked.append(name := min(mains.difference(job.asked)))
    request = SizeRequest(job=job.id, token=job.token, model=model)
    term.emit(Publish(term.setting.subjects.member("size", name), request))
    term.timers.set(term.now + _SIZING_SECONDS, Alarm.SIZING, job.id)


def hear_size(term: Term, sized: Sized) -> None:
    job = term.open_job(sized.job, sized.token)
    if job is None or job.model or sized.member.name not in job.asked:
        return
    if sized.model and sized.model.sized:
        job.model = sized.model
    elif sized.refusal:
        job.refusals[sized.member.name] = sized.refusal
        selection.reshape(term, job)
    else:
        return
    term.timers.cancel(Alarm.SIZING, job.id)
    term.touch(job)


def place(term: Term, job: Job, rooms: Mapping[str, Capacity]) -> Seats | None:
    """The best candidate among the members of `rooms`, given what is claimed in each."""
    for candidate in _candidates(term, job, rooms, limit=1):
        claims = [(term.members[each.member], _claim(job, each)) for each in candidate.parts]
        if all(rooms[member.name].admits(claim, member.standing.devices) for member, claim in claims):
            return Seats(candidate, claims)
    return None


def candidates_of(term: Term, job: Job) -> list[Candidate]:
    return _candidates(term, job, {name: term.members[name].room for name in job.eligible}, limit=_SHOWN)


def refused_everywhere(term: Term, job: Job) -> str | None:
    """Members that lack the file stay eligible as subordinates, but one of them all has to be the main."""
    members = term.listening.values()
    if not job.refusals or job.leases or any(_may_be_main(job, member) for member in members):
        return None
    return shortfall_of(grouped({name: refusal.why for name, refusal in job.refusals.items()}))


def obstacle(term: Term, job: Job) -> str | None:
    if not any(_may_be_main(job, term.members[name]) for name in job.eligible):
        return "no member can run it: those that are eligible can only be subordinates"
    if job.model is None:
        return "a member is reading the model's size"
    members = _views(term, job, {name: term.members[name].room for name in job.eligible})
    if placement.candidates(job.document, job.model, members, limit=1):
        return None
    return placement.shortfall(job.document, job.model, members)


def _may_be_main(job: Job, member: Member) -> bool:
    causes = {each.cause for each in rejections(job.document, member.standing)}
    return member.name not in job.refusals and has_engine(job.document, member.standing) and causes <= PASSING


def _candidates(term: Term, job: Job, rooms: Mapping[str, Capacity], limit: int) -> list[Candidate]:
    """On the idle members if it fits there, and else on all."""
    if job.model is None:
        return []
    own = {
        name: [
            [each.key for each in slot.claim.devices]
            for slot in term.members[name].slots.values()
            if slot.job is job
        ]
        for name in job.slots
    }
    members = _views(term, job, rooms)
    idle = [member for member in members if not member.busy]
    found = placement.candidates(job.document, job.model, idle, own, limit=limit)
    if found or len(idle) == len(members):
        return found
    return placement.candidates(job.document, job.model, members, own, limit=limit)


def _views(term: Term, job: Job, rooms: Mapping[str, Capacity]) -> list[MemberView]:
    members = (views.claimed(term.members[name], rooms[name]) for name in sorted(rooms, key=natural))
    return [
        each.model_copy(update={"engines": []}) if each.name in job.refusals else each for each in members
    ]


def _claim(job: Job, part: Candidate) -> Claim:
    devices = [DeviceClaim(backend=part.backend, index=at, memory=part.vram[at]) for at in part.gpu_indexes]
    return Claim(millicpus=job.document.needs.millicpus, memory=part.ram, devices=devices)

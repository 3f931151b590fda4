"""Keeps each open job's eligible members up to date, and publishes picks when they change."""

from meshd.effects import Publish
from meshd.leader.term import Job, Member, Term
from meshd.scheduling.filter import rejections
from meshd.scheduling.picks import pick
from meshd_protocol.fleet import MemberView, Pick
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.messages import Picks

# Each is about 300 bytes, and they go out in one message.
MOST_PICKS = 2000
_JOINING = "joining: the leader has not heard all of its report yet"
_MEASUREMENTS = {"memory_available", "others_cpu", "cpu_pressure", "memory_pressure", "warm", "item_seconds"}


def refresh(term: Term, member: Member) -> None:
    """Call it after any change to a member. Only a change that can affect eligibility visits the jobs."""
    before, member.view = member.view, _view(term, member)
    if before.model_dump(exclude=_MEASUREMENTS) != member.view.model_dump(exclude=_MEASUREMENTS):
        term.freed_members.add(member.name)
        for job in term.jobs.values():
            eligible = set(job.eligible)
            reconsider(term, job, [member])
            if eligible == job.eligible and _standing(job, before) == _standing(job, member.view):
                continue
            term.repicked_jobs[job.id] = job


def reconsider(term: Term, job: Job, members: list[Member]) -> None:
    for member in members:
        if any(rejections(job.document, member.view, job.refusals.get(member.name))):
            job.able.discard(member.name)
        else:
            job.able.add(member.name)
    eligible = {name for name in job.able if not term.members[name].view.busy} or set(job.able)
    if eligible != job.eligible:
        term.freed_members |= eligible | job.eligible
        job.eligible = eligible
    if job.reserved not in eligible:
        job.reserved = None
    term.touch(job)


def picks_of(term: Term, job: Job) -> list[Pick]:
    return pick(job.document, (member.view for member in term.members.values()), job.refusals)[:MOST_PICKS]


def publish_picks(term: Term) -> None:
    for job_id, job in list(term.repicked_jobs.items()):
        # During adoption every member is still joining, which says nothing about the job.
        if not term.adopting(job):
            del term.repicked_jobs[job_id]
            picks = Picks(job=job_id, epoch=term.epoch, picks=picks_of(term, job))
            term.emit(Publish(term.setting.subjects.picks(job_id), picks))


def _standing(job: Job, view: MemberView) -> object:
    return next(rejections(job.document, view, job.refusals.get(view.name)), None) or bool(view.busy)


def _view(term: Term, member: Member) -> MemberView:
    record, heartbeat, inventory = member.record, member.heartbeat, member.inventory
    fields = {
        "name": member.name,
        "up": record.up,
        "leader": record.incarnation == term.setting.me,
        "cordoned": record.cordoned,
        "failed": {program: mark.why for program, mark in record.marks.items()},
        "item_seconds": member.item_seconds,
        "busy": member.availability.busy,
        "unavailable": member.availability.unavailable,
    }
    if inventory:
        fields |= inventory.offer.model_dump(exclude={"job_fields", "electable", "ports"})
        fields["unknown_fields"] = sorted(set(KNOWN_FIELDS) - set(inventory.offer.job_fields))
    if heartbeat:
        fields |= {**dict(heartbeat.load), "warm": heartbeat.warm}
    complete = heartbeat and inventory and heartbeat.inventory == inventory.digest
    if record.up and not (complete and member.reconciled is not None):
        fields["unavailable"] = _JOINING
    return MemberView.model_validate(fields)


def joining(member: Member) -> bool:
    return member.view.unavailable == _JOINING

"""Grants leases on the members that the current event has freed.

Free slots are filled first, one at a time, so that the order among users is reconsidered after each.
Then a second lease is queued behind short items, so that their slots never wait for the leader.
"""

from bisect import bisect_left, bisect_right

from meshd.leader import leases
from meshd.leader.retries import Work, next_work, suspect
from meshd.leader.term import Job, Lease, Member, Term
from meshd.scheduling.lease_size import lease_size
from meshd.scheduling.score import ranked
from meshd_protocol.job import Needs
from meshd_protocol.journal import Pulse
from meshd_protocol.messages import Grant, Holding
from meshd_protocol.ranges import Ranges

# These keep heartbeats, which list every lease, and a member's memory small.
_MOST_SPANS = 16
_MOST_CHUNKS = 4
# Items that were on a lost member go out in smaller leases, to narrow down which one took it down.
_SUSPECT_DIVISOR = 16


def dispatch(term: Term) -> None:
    members = {name: term.members[name] for name in sorted(term.freed_members) if name in term.listening}
    term.freed_members.clear()
    # A stray's slot is not on the books, so the member would refuse what seems to fit.
    members = {name: member for name, member in members.items() if not member.strays}
    orders: dict[int, list[Member]] = {}
    while choice := _next_slot(term, members, orders):
        _grant(term, *choice)
    for member in members.values():
        _queue_second_leases(term, member)


def _next_slot(
    term: Term, members: dict[str, Member], orders: dict[int, list[Member]]
) -> tuple[Job, Member, Work] | None:
    """The first job that fits somewhere, and its best member. `orders` caches each job's ranking."""
    room = {name: free for name, member in members.items() if (free := _room(member))[0] > 0}
    for job_id in term.backlog.in_order(term.now):
        if not room:
            break
        job = term.jobs[job_id]
        if _at_cap(job):
            continue
        if job_id not in orders:
            views = [member.view for name, member in members.items() if name in job.eligible]
            orders[job_id] = [members[score.member.name] for score in ranked(job.document, views)]
        for member in orders[job_id]:
            if member.name in room and (work := next_work(job, member)):
                if _fits(job.document.needs, room[member.name]):
                    return job, member, work
                job.reserved = job.reserved or (None if job.slots else member.name)
        if job.reserved in room:
            # Later jobs may have only what is left once this one has started there.
            millicpus, memory = room.pop(job.reserved)
            needs = job.document.needs
            if millicpus > needs.millicpus:
                room[job.reserved] = millicpus - needs.millicpus, max(0, memory - needs.memory)
    return None


def _queue_second_leases(term: Term, member: Member) -> None:
    if member.view.busy:
        return
    for slot_id, slot in list(member.slots.items()):
        job, pace = slot.job, slot.job.paces.get(member.name)
        if len(slot.leases) > 1 or slot.leases[0].revoked or not (pace and pace.short):
            continue
        # The last few items are better left for whichever slot comes free first.
        if len(job.queue) > job.slots.total() and _first_in_line(term, job, member):
            work = next_work(job, member)
            if work and not work.isolated:
                _grant(term, job, member, work, slot_id)


def _first_in_line(term: Term, job: Job, member: Member) -> bool:
    """If another job is ahead, the slot is left to drain and goes to that job."""
    for job_id in term.backlog.in_order(term.now):
        other = term.jobs[job_id]
        if member.name in other.eligible and (other is job or not _at_cap(other)):
            return other is job
    return False


def _grant(term: Term, job: Job, member: Member, work: Work, slot: str | None = None) -> None:
    items = work.items.first_spans(_MOST_SPANS).slice(0, _size(job, member, work))
    chunks = job.record.admitted.chunks
    if chunks:
        first = bisect_right(chunks, items.first) - 1
        chunks = chunks[first : first + _MOST_CHUNKS + 1]
        items &= Ranges.span(0, chunks[-1])
        chunks = chunks[: bisect_left(chunks, items.bounds[-1]) + 1]
    term.leases_granted += 1
    number = term.leases_granted
    slot = slot or f"{term.epoch.token}-{number}"
    holding = Holding(epoch=term.epoch, number=number, job=job.id, token=job.token, slot=slot, items=items)
    leases.hold(term, Lease(holding, job, member, items))
    if job.reserved:
        term.freed_members.add(job.reserved)
        job.reserved = None
    if not job.queue:
        term.backlog.discard(job.id)
    draft = term.draft(member)
    draft.grants.append(Grant(lease=holding, attempt=work.attempt, start=work.start, chunks=chunks))
    draft.specs[job.token] = job.record.admitted.spec
    if job.document.no_overlap and draft.answers is None:
        term.record(Pulse())
        draft.answers = member.reconciled


def _size(job: Job, member: Member, work: Work) -> int:
    distrusted = suspect(job, member.name) and bool(job.record.by_member)
    if member.view.busy or work.isolated or distrusted:
        return 1
    size = lease_size(
        job.paces.get(member.name), queued=len(job.queue), members=len(job.eligible), slots=job.slots.total()
    )
    return max(1, size // _SUSPECT_DIVISOR) if work.crashes else size


def _at_cap(job: Job) -> bool:
    cap = job.document.max_parallel
    return cap is not None and job.slots.total() >= cap


def _room(member: Member) -> tuple[int, int]:
    view = member.view
    return round((view.cpus or 0) * 1000) - member.used_millicpus, (view.memory or 0) - member.used_memory


def _fits(needs: Needs, room: tuple[int, int]) -> bool:
    return needs.millicpus <= room[0] and needs.memory <= room[1]

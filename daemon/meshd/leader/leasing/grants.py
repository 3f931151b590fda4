"""Turns a decision into leases, and into the grants that tell their holders."""

from collections.abc import Mapping
from itertools import chain
from zlib import crc32

from meshd.leader.books import Job, Lease, Member, Slot
from meshd.leader.leasing import leases
from meshd.leader.leasing.retries import Work, suspect
from meshd.leader.leasing.seating import Seating
from meshd.leader.term import Term
from meshd.scheduling.lease_size import (
    TARGET_SECONDS,
    busy_floor,
    lease_size,
    overrun_seconds,
    slots_like,
    target_seconds,
    within_chunks,
)
from meshd_protocol.claims import Claim, Part, Peer
from meshd_protocol.journal import Pulse
from meshd_protocol.limits import ITEMS
from meshd_protocol.messages import Grant, Holding
from meshd_protocol.ranges import Ranges

# It keeps heartbeats, which list every lease, small.
_MOST_SPANS = 128
# Items that were on a lost member go out in smaller leases, to narrow down which one took it down.
_SUSPECT_DIVISOR = 16
# With more members on a job than this, weighing each for every lease would cost too much.
_MOST_WEIGHED = 64


def grant(term: Term, seating: Seating) -> None:
    job, work, document = seating.job, seating.work, seating.job.document
    if not document.needs_port:
        member, claim = seating.claims[0]
        _lease(
            term, job, member, work, _items(term, job, member, work), claim=claim if claim.devices else None
        )
        return
    gang = _next_id(term)
    size = len(seating.claims)
    ports = [_port(member, f"{gang}-{rank}") for rank, (member, _) in enumerate(seating.claims)]
    peers = [
        Peer(member=member.name, address=member.standing.address, port=port)
        for (member, _), port in zip(seating.claims, ports, strict=True)
    ]
    # A slice of one host is still a gang to its program.
    in_gang = size > 1 or document.gang != 1
    extras = {"peers": peers if in_gang else [], "model": job.model, "placement": seating.placement}
    for rank, (member, claim) in enumerate(seating.claims):
        part = Part(gang=gang, rank=rank, size=size) if in_gang else None
        claim = claim.model_copy(update={"port": ports[rank]})
        _lease(term, job, member, work, work.items, claim=claim, part=part, extras=extras)


def grant_behind(term: Term, member: Member, slot: Slot, work: Work) -> None:
    first = slot.leases[0].holding
    items = _items(term, slot.job, member, work)
    _lease(term, slot.job, member, work, items, claim=first.claim, slot=first.slot)


def pulling(job: Job, member: Member) -> float:
    """The job's slots, counted in slots as fast as this member's."""
    pace = job.paces.get(member.name)
    return slots_like(pace, job.slots, job.paces) if pace and len(job.slots) <= _MOST_WEIGHED else job.running


def _lease(
    term: Term,
    job: Job,
    member: Member,
    work: Work,
    items: Ranges,
    *,
    claim: Claim | None,
    slot: str | None = None,
    part: Part | None = None,
    extras: Mapping[str, object] | None = None,
) -> None:
    admitted, chunks = job.record.admitted, job.record.admitted.chunks
    if chunks:
        items, chunks = within_chunks(items, chunks, job.document.batch or 1)
    slot = slot or _next_id(term)
    term.leases_granted += 1
    holding = Holding(
        epoch=term.epoch,
        number=term.leases_granted,
        job=job.id,
        token=job.token,
        slot=slot,
        items=items,
        claim=claim,
        part=part,
        waiting=part is not None,
    )
    leases.hold(term, Lease(holding, job, member, items))
    told = Grant(
        lease=holding,
        attempt=work.attempt,
        start=work.start,
        quota=term.job_bytes,
        chunks=chunks,
        lineage=admitted.lineage,
        overrun=overrun_seconds(job.paces.get(member.name), len(items), target_seconds(term.slots_held)),
    )
    draft = term.draft(member)
    draft.grants.append(told.model_copy(update=extras) if extras else told)
    draft.specs[job.token] = admitted.spec
    if job.document.no_overlap and draft.answers is None:
        term.record(Pulse())
        draft.answers = member.reconciled


def _next_id(term: Term) -> str:
    return f"{term.epoch.token}-{term.leases_granted + 1}"


def _items(term: Term, job: Job, member: Member, work: Work) -> Ranges:
    batch = job.document.batch or 1
    if work.isolated:
        size = 1
    elif suspect(job, member.name) and job.record.by_member:
        size = batch
    else:
        size = _size(job, member, target_seconds(term.slots_held))
        if member.standing.busy:
            size = min(size, busy_floor(job.paces.get(member.name), batch))
    size = max(1, size // _SUSPECT_DIVISOR) if work.crashes else size
    return work.items.first_spans(_MOST_SPANS).slice(0, size)


def _size(job: Job, member: Member, target: float) -> int:
    pace, batch = job.paces.get(member.name), job.document.batch or 1
    size = lease_size(
        pace,
        queued=len(job.queue),
        members=len(job.eligible),
        slots=pulling(job, member),
        batch=batch,
        target=target,
    )
    if target > TARGET_SECONDS:
        # In a large fleet the leader's message rate comes before a short tail, and before a fresh start
        # on each member. The floor rises from nothing as the fleet grows.
        floor = (target - TARGET_SECONDS) / 2
        size = max(
            size, lease_size(pace or job.pace, queued=ITEMS, members=1, slots=1, batch=batch, target=floor)
        )
    return size


def _port(member: Member, seed: str) -> int:
    """Scattered, since the leader cannot see what else listens there. A port that is taken is handed back."""
    ports = member.ports
    at = crc32(seed.encode()) % len(ports)
    return next((port for port in chain(ports[at:], ports[:at]) if port not in member.room.ports), ports[at])

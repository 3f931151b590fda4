"""The interface between the leader and a kind of job.

The scheduler and the handlers know only `Workload`. A kind has to say how it is granted a slot; every other
method has a default that suits independent items.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from meshd.leader.log.job_record import Folded
from meshd.leader.state.entities import Lease, Member, OpenJob, Slot
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.state.lease_states import LeaseState
from meshd.leader.state.leases import uncontested
from meshd.leader.workloads.placer import Placement, Placer, Target, target_on
from meshd.scheduling.capacity import Capacity, others_hold
from meshd.scheduling.lease_size import Pace, overrun_seconds, target_seconds, within_appended, within_chunks
from meshd.scheduling.shares import Holdings
from meshd_protocol.answers import Endpoint
from meshd_protocol.chunks import AppendedChunk
from meshd_protocol.job import JobState
from meshd_protocol.journal import Evicted
from meshd_protocol.messages import Eviction, Grant, Sized
from meshd_protocol.placement import Candidate
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.resources import Claim, Part
from meshd_protocol.results import ResultBatch

# How many members are compared for a reservation, beyond those needed.
CHOICE = 16
_FEW_RETRIES = 8


@dataclass(frozen=True)
class Work:
    """Items that can go into one lease, because they share their history."""

    items: Ranges
    attempt: int = 1
    start: int = 1
    # The evidence that they take members down.
    crashes: int = 0
    # What they get in place of `needs.memory`, which they have outgrown.
    memory: int = 0


class Workload(ABC):
    """How one open job is run. It lives as long as the job is open under this leader."""

    def __init__(self, state: LeaderState, job: OpenJob) -> None:
        self.state = state
        self.job = job

    # Scheduling.

    @property
    def leasable(self) -> Ranges:
        """The items that could be leased now. The job waits in the queue only while there are some."""
        job = self.job
        if job.record.earlier_stage is None:
            return job.pending
        if not (earlier := self.state.ledger.earlier_stage(job.record)):
            return NOTHING
        if job.document.after_each:
            return job.pending & earlier.succeeded
        return job.pending if earlier.final and earlier.outcome is JobState.DONE else NOTHING

    @property
    def fits_one_member(self) -> bool:
        """Whether a free slot on one member is all that it needs to start."""
        return True

    @property
    def starving(self) -> bool:
        """Whether a long wait should put it before other jobs."""
        return not self.job.running

    @property
    def called(self) -> bool:
        """Whether someone waits for an answer from it. It then goes before preemptible work."""
        return False

    @property
    def places_itself(self) -> bool:
        """Whether `placement_within` gives its claims, which do not follow from its `needs`."""
        return False

    def placement_within(self, free: Mapping[str, Capacity]) -> list[Placement]:
        """The claims of one more slot, if members had this much."""
        return []

    @abstractmethod
    def grant_slot(self, placer: Placer) -> list[Member]:
        """Grants the job's next slot, and returns the members that it is on: none if it fits nowhere."""

    def over_limit(self) -> str | None:
        """The limit of its owner's that keeps the job from another slot now."""
        state, owner = self.state, self.job.owner
        if not state.people.has_claim_limit(owner):
            return None
        if state.members.awaited:
            return "a new leader is counting what its owner holds"
        return state.people.claim_excess(owner, Holdings.least_for(self.job.document))

    def has_work_for(self, member: Member) -> bool:
        """Whether it would take a slot on that member."""
        return True

    def wants_prefetch(self, member: Member) -> bool:
        """Whether a second lease should wait behind the running one in the job's slots on this member."""
        return False

    def prefetch(self, member: Member, slot: Slot) -> None:
        """Grants that second lease."""

    def reservation_targets(self, members: Iterable[Member]) -> list[Target]:
        """Chooses which of `members` to hold for the job while their slots end."""
        # A job that is already served takes members over at a rising rate.
        count = min(len(self.leasable), max(1, self.job.running), CHOICE)
        targets = self._cheapest_targets(members, count + CHOICE)
        return [] if all(target.any_suffices for target in targets) else targets[:count]

    def retry_group(self) -> Hashable:
        """A value that is equal for jobs whose few pending retries suit the same members, or None."""
        job, retries = self.job, self.job.record.retries
        if not 0 < len(retries) <= _FEW_RETRIES or job.pending - Ranges.union(each.items for each in retries):
            return None
        waiting = (each for each in retries if each.items & job.pending)
        return frozenset((each.failed_on, job.record.on_last_attempt(each), each.crashes) for each in waiting)

    # Events.

    def review(self) -> None:
        """Acts on a change to the job or its leases, before the leader decides whether the job has ended."""

    def on_unqueued(self) -> None:
        """Called when a review finds that the job cannot start an item now."""

    def on_result(self, batch: ResultBatch, folded: Folded, lease: Lease | None) -> None:
        """Acts on a batch that the ledger has folded. `lease` is where it came from, if that is known."""
        if lease:
            self.state.leases.shrink(lease, lease.items - batch.items)

    def on_eviction(self, member: Member, eviction: Eviction) -> None:
        """Acts on a member's notice that it stopped items which had started."""
        job = self.job
        if not job.record.outcome and (items := eviction.items & job.record.unsettled):
            self._record_eviction(member, items)

    def blame_for_loss(self, lease: Lease) -> Ranges:
        """Returns the items that may have taken down the lost member on which this lease ran."""
        return NOTHING if lease.state is LeaseState.REVOKED else uncontested(lease, lease.items)

    def on_member_lost(self, lease: Lease) -> None:
        """Called for each lease of a member that is lost or has left, before the lease is released."""

    def on_called(self) -> None:
        """Acts on a caller's word that it has a request for the job."""

    def on_sized(self, sized: Sized) -> None:
        """Acts on a member's answer to the job's `SizeRequest`."""

    def on_end(self) -> None:
        """Called when the job has ended, and its leases are gone."""

    # Answers.

    def failure(self) -> str | None:
        """A reason of this kind's own for the whole job to fail."""
        return None

    def shortfall(self) -> str | None:
        """What the fleet lacks for the job, even if it were empty."""
        job, scheduling_class = self.job, self.job.scheduling_class
        return None if scheduling_class.able else scheduling_class.shortfall(job.document, job.refusals)

    def obstacle(self) -> str | None:
        """What keeps the job waiting, other than a full fleet."""
        members = self.state.members
        return self.shortfall() if members and members.all_reported else None

    def why_full(self) -> str:
        """Why a job with no obstacle gets no slot."""
        devices = (each for name in self.job.eligible for each in self.state.members[name].view.devices)
        if self.job.document.needs.vram and any(map(others_hold, devices)):
            return "every eligible member is full, counting the device memory that other people hold"
        return "every eligible member is full"

    def endpoints(self) -> list[Endpoint]:
        return []

    def candidates(self) -> list[Candidate]:
        """The placements that `explain` shows."""
        return []

    # For the kinds to use.

    def _grant(
        self,
        member: Member,
        work: Work,
        items: Ranges,
        claim: Claim | None,
        *,
        slot: str | None = None,
        part: Part | None = None,
        pace: Pace | None = None,
        extras: Mapping[str, object] | None = None,
    ) -> None:
        """Leases `items` of `work` to the member, and tells it. `extras` are more fields of the `Grant`."""
        state, admitted = self.state, self.job.record.admitted
        chunks, appended, batch = admitted.chunks, list[AppendedChunk](), self.job.document.batch or 1
        if items.first >= admitted.total:
            chunks, (items, appended) = [], within_appended(items, self.job.record.chunks, batch)
        else:
            items &= Ranges.span(0, admitted.total)
            if chunks:
                items, chunks = within_chunks(items, chunks, batch)
        lease = state.leases.grant(self.job, member, items, claim, slot, part)
        own_quota = state.people.limits(self.job.owner).max_bytes
        grant = Grant(
            lease=lease.holding,
            attempt=work.attempt,
            start=work.start,
            quota=state.job_quota if own_quota is None else min(own_quota, state.job_quota),
            chunks=chunks,
            appended=appended,
            lineage=admitted.lineage,
            uploaders=admitted.uploaders,
            earlier_stage=self.job.record.earlier_stage,
            memory=work.memory,
            without_cwd=self.job.without_cwd,
            secret=self.job.record.secret if self.job.document.service else "",
            overrun=overrun_seconds(pace, len(items), target_seconds(state.leases.slots_held)),
        )
        state.orders.grant(lease, grant.model_copy(update=extras) if extras else grant)

    def _record_eviction(self, member: Member, items: Ranges) -> None:
        job, journal = self.job, self.state.journal
        journal.record(Evicted(job=job.id, member=member.name, items=items))
        which = {"index": next(job.document.indexes.of(items)), "count": len(items)}
        journal.log("info", "items evicted", job=job.id, user=job.record.user, member=member.name, **which)

    def _cheapest_targets(self, members: Iterable[Member], limit: int | None) -> list[Target]:
        """Sorts the first `limit` members that could hold a slot of the job by how long that will take."""
        found = filter(None, (target_on(member, self.job, self.state.now) for member in members))
        return sorted(islice(found, limit), key=lambda target: target.cost)

"""Batch jobs: independent items, many to a lease.

Leases are sized by the pace measured on each member. Retries go first, and to a member that has not failed
them. A member whose failed items then succeed elsewhere is marked.
An item that outgrows its memory gets more.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from meshd.leader.log.job_record import Folded
from meshd.leader.log.retry_state import CRASH_LIMIT, RetryState
from meshd.leader.state.entities import Lease, Member, OpenJob, Slot
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.base import Work, Workload
from meshd.leader.workloads.placer import Placer
from meshd.scheduling import lease_size
from meshd.scheduling.capacity import claim_for
from meshd.scheduling.classes import with_memory
from meshd.scheduling.lease_size import TARGET_SECONDS, Pace
from meshd_protocol.limits import ITEMS
from meshd_protocol.ranges import Ranges
from meshd_protocol.resources import Claim
from meshd_protocol.results import ResultBatch, likeness

# It keeps heartbeats, which list every lease, small.
_MAX_SPANS = 128
# Items that were on a lost member go out in smaller leases, to narrow down which one took it down.
_CRASH_DIVISOR = 16
# One more loss fails items with this many crashes, so each is tried apart from the others.
_ISOLATE_AT = CRASH_LIMIT - 1
# With more members on a job than this, weighing each for every lease would cost too much.
_MAX_WEIGHED = 64
# A member that fails fast could otherwise spend an attempt of every item before one retry has finished.
_MAX_RETRIES_A_MEMBER = 64
# Fewer failures would mark a healthy member for one or two flaky items.
_FAILURES_TO_MARK = 3
# A job stops once this many first items have failed alike, if at least as many are left.
_FAILURES_TO_STOP = 20


@dataclass
class _FailureStreak:
    """A member's failures in the job since its last success there."""

    failed: int = 0
    succeeded_elsewhere: int = 0
    why: str = ""


@dataclass
class _FirstFailures:
    """The failures of a job in which nothing has succeeded."""

    error: str = ""
    alike: bool = True
    members: set[str] = field(default_factory=set)


class BatchWorkload(Workload):
    def __init__(self, state: LeaderState, job: OpenJob) -> None:
        super().__init__(state, job)
        self._batch = job.document.batch or 1
        # By member.
        self._paces: dict[str, Pace] = {}
        self._streaks: dict[str, _FailureStreak] = {}
        self._last_pace: Pace | None = None
        # A new leader has not seen the earlier ones.
        self._first_failures = _FirstFailures(alike=not job.record.settled)
        # What its scheduling class was last asked to wait for.
        self._memory = job.document.needs.memory

    def grant_slot(self, placer: Placer) -> list[Member]:
        fits_somewhere = False
        for placement in placer.best_first(self.job):
            if not self.state.people.admits(self.job.owner, [placement.claim]):
                continue
            fits_somewhere, member = True, placement.member
            if work := self._next_work(member):
                placer.prefer(self.job, member)
                claim = placement.claim if placement.claim.devices else None
                self._lease(member, work, self._claim(member, work.memory) if work.memory else claim)
                return [member]
        if not fits_somewhere:
            placer.give_up(self.job)
        return []

    def has_work_for(self, member: Member) -> bool:
        return self._next_work(member) is not None

    def wants_prefetch(self, member: Member) -> bool:
        target = lease_size.target_seconds(self.state.leases.slots_held)
        if not lease_size.worth_queueing(self._paces.get(member.name), self._batch, target):
            return False
        if self.job.document.max_memory and any(each.outgrew for each in self.job.record.retries):
            return False
        # The last few items are better left for whichever slot comes free first.
        return len(self.leasable) > self._equivalent_slots(member) * self._batch

    def prefetch(self, member: Member, slot: Slot) -> None:
        if (work := self._next_work(member)) and work.crashes < _ISOLATE_AT:
            running = slot.leases[0].holding
            self._lease(member, work, running.claim, running.slot)

    def retry_group(self) -> Hashable:
        retries = None if self.job.document.max_memory else super().retry_group()
        return None if retries is None else (retries, frozenset(filter(self._is_suspect, self._streaks)))

    def review(self) -> None:
        """Once only items that have outgrown their memory are left, the job waits for the least of theirs."""
        job = self.job
        if job.document.max_memory and (ready := self.leasable):
            sizes = [self._memory_for(each) for each in job.record.retries if each.items & ready]
            memory = job.document.needs.memory if self._untried() or 0 in sizes else min(sizes)
            if memory != self._memory:
                self._memory = memory
                self.state.eligibility.resize(job, memory)

    def failure(self) -> str | None:
        record, first = self.job.record, self._first_failures
        if record.retries and record.document.terminal:
            return "its member was lost, or taken back by its owner"
        if not first.alike or len(first.members) < 2 or record.by_member or record.document.open:
            return None
        count = len(record.failed) - sum(len(each.items) for each in record.dropped)
        if (
            not _FAILURES_TO_STOP <= count <= len(record.unsettled)
            or record.document.max_failures is not None
        ):
            return None
        alike = f"its first {count:,} items all failed alike, on {len(first.members)} members ({first.error})"
        return f"{alike}; to run the rest all the same, give max_failures"

    def shortfall(self) -> str | None:
        job, kind = self.job, self.job.scheduling_class
        return None if kind.able else kind.shortfall(with_memory(job.document, self._memory), job.refusals)

    def on_result(self, batch: ResultBatch, folded: Folded, lease: Lease | None) -> None:
        super().on_result(batch, folded, lease)
        if batch.items and not batch.outgrew:
            self._note_first_failure(batch)
            self._mark_broken_members(batch, folded)
            earlier = self._paces.get(batch.member)
            pace = lease_size.updated_pace(earlier, len(batch.items), batch.seconds, batch.size)
            self._last_pace = self._paces[batch.member] = pace

    def on_end(self) -> None:
        """Lets the runners exit that can serve no other job."""
        document = self.job.document
        if document.function and (document.in_scratch or not document.runner_key):
            for member in filter(None, map(self.state.members.up.get, self._paces)):
                self.state.orders.job_ended(member, self.job.token)

    def why_full(self) -> str:
        if self._untried():
            return super().why_full()
        if any(each.outgrew for each in self.job.record.retries):
            return "the items that outgrew their memory wait for a member with more of it free"
        return "its retries wait for a member that has not failed them"

    def _lease(self, member: Member, work: Work, claim: Claim | None, slot: str | None = None) -> None:
        items = work.items.first_spans(_MAX_SPANS).slice(0, self._lease_size(member, work))
        self._grant(member, work, items, claim, slot=slot, pace=self._paces.get(member.name))

    def _lease_size(self, member: Member, work: Work) -> int:
        if work.crashes >= _ISOLATE_AT:
            return 1
        if self._is_suspect(member.name) and self.job.record.by_member:
            size = self._batch
        else:
            size = self._size_by_pace(member)
            if member.profile.busy:
                size = min(size, lease_size.busy_floor(self._paces.get(member.name), self._batch))
        return max(1, size // _CRASH_DIVISOR) if work.crashes else size

    def _size_by_pace(self, member: Member) -> int:
        pace, target = self._paces.get(member.name), lease_size.target_seconds(self.state.leases.slots_held)
        size = lease_size.lease_size(
            pace,
            queued=len(self.leasable),
            members=len(self.job.eligible),
            slots=self._equivalent_slots(member),
            batch=self._batch,
            target=target,
        )
        if target <= TARGET_SECONDS:
            return size
        # In a large fleet the leader's message rate comes before a short tail, and before a fresh start
        # on each member. The floor rises from nothing as the fleet grows.
        pace, floor = pace or self._last_pace, (target - TARGET_SECONDS) / 2
        least = lease_size.lease_size(pace, queued=ITEMS, members=1, slots=1, batch=self._batch, target=floor)
        return max(size, least)

    def _equivalent_slots(self, member: Member) -> float:
        """The job's slots, counted in slots as fast as this member's."""
        job, pace = self.job, self._paces.get(member.name)
        if pace and len(job.slots) <= _MAX_WEIGHED:
            return lease_size.equivalent_slots(pace, job.slots, self._paces)
        return job.running

    def _next_work(self, member: Member) -> Work | None:
        """Chooses the items that this member gets next."""
        ready, retries = self.leasable, self.job.record.retries
        if not retries:
            return self._first_run(member, ready)
        for retry in retries:
            if (items := retry.items & ready) and self._may_retry_on(member, retry):
                work = Work(
                    items, retry.charged + 1, retry.starts + 1, retry.crashes, self._memory_for(retry)
                )
                fits = not work.memory or self._claim(member, work.memory)
                if fits and (work.crashes < _ISOLATE_AT or not _holds_isolated_item(member)):
                    return work
        if sum(member.name in retry.failed_on for retry in retries) >= _MAX_RETRIES_A_MEMBER:
            return None
        return self._first_run(member, self._untried())

    def _first_run(self, member: Member, untried: Ranges) -> Work | None:
        """Chooses among the items that have never run."""
        return Work(untried) if untried else None

    def _untried(self) -> Ranges:
        return self.leasable - Ranges.union(retry.items for retry in self.job.record.retries)

    def _memory_for(self, retry: RetryState) -> int:
        """Twice what the items have outgrown, or all of the largest member if that is still more."""
        if not retry.outgrew:
            return 0
        doubled = min(2 * retry.outgrew, self.job.document.max_memory or 0)
        largest = max((each.profile.memory or 0 for each in self.state.members.up.values()), default=0)
        return min(doubled, largest) if largest > retry.outgrew else doubled

    def _claim(self, member: Member, memory: int) -> Claim | None:
        capacity = self.state.queue.capacity_for(self.job, member)
        return claim_for(with_memory(self.job.document, memory), member.view, capacity)

    def _note_first_failure(self, batch: ResultBatch) -> None:
        first = self._first_failures
        if first.alike:
            first.error = first.error or batch.error or ""
            first.alike = batch.failed == batch.items and likeness(batch.error or "") == likeness(first.error)
            first.members.add(batch.member)

    def _may_retry_on(self, member: Member, retry: RetryState) -> bool:
        """Whether no other member is a safer place for these items."""
        last_attempt = self.job.record.on_last_attempt(retry)

        def risk(name: str) -> tuple[bool, bool]:
            return name in retry.failed_on, last_attempt and self._is_suspect(name)

        own = risk(member.name)
        no_safer = (own <= risk(name) or self._filled_by_replicas(name) for name in self.job.eligible)
        return not any(own) or all(no_safer)

    def _filled_by_replicas(self, name: str) -> bool:
        member = self.state.members[name]
        if not member.capacity.ports:
            return False
        capacity = member.capacity_without(slot for slot in member.slots.values() if not slot.permanent)
        return claim_for(self.job.scheduling_class.document, member.profile, capacity) is None

    def _is_suspect(self, name: str) -> bool:
        """Whether the member has failed items of this job and finished none."""
        return name in self._streaks and name not in self.job.record.by_member

    def _mark_broken_members(self, batch: ResultBatch, folded: Folded) -> None:
        """Tells a broken member from a broken item: the items that it failed succeed elsewhere."""
        if batch.failed == batch.items:
            streak = self._streaks.setdefault(batch.member, _FailureStreak())
            streak.failed += len(batch.failed)
            # A named program's mark is shown to everyone who uses that program.
            private = self.job.owner and self.job.document.program
            streak.why = f"items of job {self.job.id} fail" if private else batch.error or "its items fail"
        else:
            self._streaks.pop(batch.member, None)
        for name, count in sorted(folded.redeemed.items()):
            if name in self._streaks and name in self.state.members:
                streak = self._streaks[name]
                streak.succeeded_elsewhere += count
                if min(streak.failed, streak.succeeded_elsewhere) >= _FAILURES_TO_MARK:
                    self.state.eligibility.mark(self.state.members[name], self.job, streak.why)


def _holds_isolated_item(member: Member) -> bool:
    held = ((retry, lease) for lease in member.leases.values() for retry in lease.job.record.retries)
    return any(retry.crashes >= _ISOLATE_AT and retry.items & lease.items for retry, lease in held)

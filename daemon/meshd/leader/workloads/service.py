"""Services: each item is a replica, perhaps a gang, which is restarted with back-off whenever it ends.

With `idle_after`, each member says whether its replica is being called, and a gateway says so too. When none
has for that long, the replicas are stopped until the next call.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import partial

from meshd.leader.log.job_record import Folded
from meshd.leader.state.agenda import Timer
from meshd.leader.state.entities import Gang, Lease, OpenJob
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.state.lease_states import ACTIVE, BREAKING_UP, LeaseState
from meshd.leader.workloads.base import Work
from meshd.leader.workloads.gang import GangWorkload
from meshd_protocol.answers import Endpoint
from meshd_protocol.hosts import endpoint
from meshd_protocol.journal import Idled
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch

_MIN_BACKOFF = 0.5
_MAX_BACKOFF = 60.0
# A replica that was up this long has not been crashing in a loop.
_STABLE_SECONDS = 60.0


@dataclass(frozen=True)
class CrashLoop:
    """How a replica last ended, and how many times in a row it has ended soon after its start."""

    member: str
    why: str
    streak: int


class ServiceWorkload(GangWorkload):
    def __init__(self, state: LeaderState, job: OpenJob) -> None:
        super().__init__(state, job)
        # By replica.
        self._crash_loops: dict[int, CrashLoop] = {}
        self._backing_off = NOTHING
        # When it was last known to be in use, and whether it was at the last review.
        self._used_at, self._in_use = state.now, False
        self._called = False

    @property
    def leasable(self) -> Ranges:
        return NOTHING if self.job.record.idle else super().leasable - self._backing_off

    @property
    def called(self) -> bool:
        return self._called and not self.job.running

    @property
    def starving(self) -> bool:
        """Its running replicas never end, and so never make room for a missing one."""
        return True

    def review(self) -> None:
        if self.job.document.idle_after and not self.job.record.outcome:
            self._stop_if_idle(self.job.document.idle_after)
        super().review()

    def on_called(self) -> None:
        state, job = self.state, self.job
        self._used_at, self._called = state.now, job.document.idle_after is not None
        if job.record.idle and not job.record.outcome:
            self._set_idle(idle=False)
            state.agenda.ask_for_reservations()

    def on_end(self) -> None:
        self.state.timers.cancel(Timer.IDLE, self.job.id)

    def on_result(self, batch: ResultBatch, folded: Folded, lease: Lease | None) -> None:
        if lease and batch.items and lease.state is not LeaseState.REVOKED:
            gang = self._gang_of(lease)
            if gang is None:
                self._back_off(lease, batch)
            elif gang.state not in BREAKING_UP:
                self.state.leases.break_gang(self.job, gang)
                self._back_off(lease, batch)
        super().on_result(batch, folded, lease)

    def failure(self) -> str | None:
        limit = self.job.document.max_failures
        if limit is not None and (exits := sum(count for count, _ in self.job.record.exits.values())) > limit:
            return f"its replicas ended {exits:,} times, more than max_failures ({limit:,})"
        return None

    def obstacle(self) -> str | None:
        if self.job.record.idle:
            return "it is idle, and starts at the next request"
        if not self._backing_off:
            return super().obstacle()
        loop = self._crash_loops[replica := self._backing_off.first]
        times = f" {loop.streak + 1} times in a row, last" if loop.streak else ""
        return f"replica {replica} ended{times} on {loop.member} ({loop.why}); it starts again soon"

    def endpoints(self) -> list[Endpoint]:
        found = []
        for lease in self._mains():
            member, holding = lease.member, lease.holding
            url = f"http://{endpoint(member.profile.address or member.name, lease.port or 0)}"
            found.append(Endpoint(index=lease.items.first, member=member.name, url=url, ready=holding.ready))
        return sorted(found, key=lambda each: each.index)

    def _mains(self) -> list[Lease]:
        """The leases that take requests, or are about to."""
        active = (each for each in self.job.leases.values() if each.state in ACTIVE and each.port)
        return [each for each in active if not (each.holding.part and each.holding.part.rank)]

    def _stop_if_idle(self, idle_after: float) -> None:
        state, job, mains = self.state, self.job, self._mains()
        # A replica that is loading is not idle.
        was_in_use, self._in_use = self._in_use, not all(each.holding.idle for each in mains)
        if not job.started or state.jobs.adopting(job) or (was_in_use and not mains):
            self._used_at = state.now
        if job.started and not (job.record.idle or self._in_use):
            if (due := self._used_at + idle_after) > state.now:
                state.timers.set(due, partial(state.agenda.ask_for_review, job), Timer.IDLE, job.id)
            else:
                self._called = False
                self._set_idle(idle=True)
        for lease in job.leases.values() if job.record.idle else ():
            state.leases.revoke(lease)

    def _set_idle(self, *, idle: bool) -> None:
        state, job = self.state, self.job
        state.journal.record(Idled(job=job.id, idle=idle))
        state.journal.log(
            "info", "service idle" if idle else "service called", job=job.id, user=job.record.user
        )
        state.agenda.ask_for_review(job)

    def _work(self, item: int) -> Work:
        attempt = self.job.record.next_attempt(item)
        return Work(Ranges.of([item]), attempt, attempt + self._retry_state(item).starts)

    def _shunned(self, item: int) -> Set[str]:
        loop = self._crash_loops.get(item)
        return {loop.member} if loop and loop.streak else set()

    def _spread(self) -> Mapping[str, int]:
        sign = -1 if self.job.document.strategy == "binpack" else 1
        return {name: sign * replicas for name, replicas in self.job.slots.items()}

    def _excuse(self, gang: Gang) -> None:
        """A replica has no attempts to be charged."""

    def _back_off(self, lease: Lease, batch: ResultBatch) -> None:
        """Delays the next start of a replica whose program has exited."""
        state, job, replica, why = self.state, self.job, lease.items.first, batch.error or "exit code 0"
        last = self._crash_loops.get(replica)
        streak = last.streak + 1 if last and state.now - lease.since < _STABLE_SECONDS else 0
        self._crash_loops[replica] = CrashLoop(batch.member, why, streak)
        self._backing_off |= lease.items
        rest = min(_MAX_BACKOFF, _MIN_BACKOFF * 2 ** min(streak, 16))
        restart = partial(self._end_backoff, replica)
        state.timers.set(state.now + rest, restart, Timer.BACKOFF, job.id, replica)
        fields = {
            "job": job.id,
            "user": job.record.user,
            "index": replica,
            "member": batch.member,
            "why": why,
            "rest": rest,
        }
        state.journal.log("warning", "replica ended", **fields)

    def _end_backoff(self, replica: int) -> None:
        self._backing_off -= Ranges.of([replica])
        if self.state.jobs.is_open(self.job):
            self.state.agenda.ask_for_review(self.job)

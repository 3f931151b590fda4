"""Services: each item is a replica, perhaps a gang, which is restarted with back-off whenever it ends."""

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

    @property
    def leasable(self) -> Ranges:
        return super().leasable - self._backing_off

    @property
    def starving(self) -> bool:
        """Its running replicas never end, and so never make room for a missing one."""
        return True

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
        if not self._backing_off:
            return super().obstacle()
        loop = self._crash_loops[replica := self._backing_off.first]
        times = f" {loop.streak + 1} times in a row, last" if loop.streak else ""
        return f"replica {replica} ended{times} on {loop.member} ({loop.why}); it starts again soon"

    def endpoints(self) -> list[Endpoint]:
        found = []
        for lease in self.job.leases.values():
            member, holding = lease.member, lease.holding
            if lease.state in ACTIVE and lease.port and not (holding.part and holding.part.rank):
                host = member.profile.address or member.name
                url = f"http://[{host}]:{lease.port}" if ":" in host else f"http://{host}:{lease.port}"
                replica = lease.items.first
                found.append(Endpoint(index=replica, member=member.name, url=url, ready=holding.ready))
        return sorted(found, key=lambda each: each.index)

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

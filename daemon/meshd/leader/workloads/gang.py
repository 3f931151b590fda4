"""Gangs: each item runs on several members at once, as one part on each, and every part has a port.

The parts start once all hold their claims, and all stop when one is gone. A part often fails only because a
peer has gone, so a failure is charged last, when every part has ended and none was evicted or lost.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain, groupby
from zlib import crc32

from meshd.leader.log.retry_state import RetryState
from meshd.leader.state.entities import Gang, Lease, Member
from meshd.leader.state.lease_states import BREAKING_UP, GangState, LeaseState
from meshd.leader.workloads.base import CHOICE, Work, Workload
from meshd.leader.workloads.placer import Placement, Placer, Target
from meshd.scheduling.picks import gang_shortfall, pick_gang
from meshd_protocol.journal import Judged
from meshd_protocol.messages import Eviction
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.resources import Part, Peer


class GangWorkload(Workload):
    """A replica is placed in the same way, so this also serves a size of one, whose lease has no `Part`."""

    @property
    def fits_one_member(self) -> bool:
        return self.job.document.gang_size == 1

    def grant_slot(self, placer: Placer) -> list[Member]:
        job, item, seen = self.job, self.leasable.first, dict[str, Placement]()
        enough = len(job.scheduling_class.may_fit) >= job.document.gang_size
        fitting = self._best_first(placer, self._shunned(item)) if enough else ()
        profiles = (seen.setdefault(each.member.name, each).member.profile for each in fitting)
        chosen = pick_gang(job.document, profiles)
        return self._grant_parts(placer, item, [seen[each.name] for each in chosen or ()], {})

    def reservation_targets(self, members: Iterable[Member]) -> list[Target]:
        document, members = self.job.document, filter(has_passing_port, members)
        if document.gang_size == 1:
            return super().reservation_targets(members)
        # Any one host may be the one that completes a slice.
        limit = None if document.slice_type else document.gang_size + CHOICE
        targets = self._cheapest_targets(members, limit)
        claims = {target.member.name: target.claim for target in targets}
        chosen = pick_gang(document, (target.member.profile for target in targets)) or ()
        return [Target(self.state.members[each.name], claims[each.name]) for each in chosen]

    def review(self) -> None:
        job, leases = self.job, self.state.leases
        if self.state.jobs.adopting(job):
            return
        for gang in leases.take_changed_gangs(job):
            if gang.state not in BREAKING_UP and not self._is_whole(gang):
                if gang.state is GangState.ADOPTED:
                    # What became of the missing parts was known only to an earlier leader.
                    self._excuse(gang)
                # A drain has stopped a part, and its peers may fail for want of it.
                for lease in [each for each in gang.parts.values() if each.state is LeaseState.REVOKED]:
                    self._evict(gang, lease.member)
                leases.break_gang(job, gang)
            if gang.state in BREAKING_UP:
                for lease in gang.parts.values():
                    leases.revoke(lease)
            else:
                leases.start_gang_if_ready(gang)
            if not gang.parts:
                self._end(gang)

    def on_eviction(self, member: Member, eviction: Eviction) -> None:
        if not eviction.gang:
            super().on_eviction(member, eviction)
        elif gang := self.job.gangs.get(eviction.gang):
            self._evict(gang, member)

    def blame_for_loss(self, lease: Lease) -> Ranges:
        if not (gang := self._gang_of(lease)):
            return super().blame_for_loss(lease)
        # Even a revoked part counts: a peer may have failed for want of it, before the loss was noticed.
        may_have_run = gang.started or lease.member.reconciled is None
        blamed = gang.items if may_have_run and gang.state is not GangState.INTERRUPTED else NOTHING
        self.state.leases.break_gang(self.job, gang, interrupted=True)
        return blamed

    def on_member_lost(self, lease: Lease) -> None:
        if gang := self._gang_of(lease):
            self.state.leases.break_gang(self.job, gang)
            self._excuse(gang)

    def shortfall(self) -> str | None:
        job, kind = self.job, self.job.scheduling_class
        if not kind.able or (kind.viable and not job.document.slice_type):
            return super().shortfall()
        lack = gang_shortfall(job.document, [self.state.members[name].profile for name in job.eligible])
        if lack and kind.rejected:
            others = kind.shortfall(job.document, job.refusals)
            return f"{lack} {others.removeprefix('no member can run it ')}"
        return lack

    def why_full(self) -> str:
        size = self.job.document.gang_size
        return f"it needs room on {size} members at once" if size > 1 else super().why_full()

    def _retry_state(self, item: int) -> RetryState:
        known = (each for each in self.job.record.retries if item in each.items)
        return next(known, RetryState(items=Ranges.of([item])))

    def _work(self, item: int) -> Work:
        return Work(Ranges.of([item]), self.job.record.next_attempt(item), self._retry_state(item).starts + 1)

    def _shunned(self, item: int) -> Set[str]:
        """The members that the item goes to last."""
        return self._retry_state(item).failed_on

    def _spread(self) -> Mapping[str, int]:
        """By member, a number that orders members before their score does: lower first, by default 0."""
        return {}

    def _best_first(self, placer: Placer, shunned: Set[str]) -> Iterator[Placement]:
        spread = self._spread()

        def tier(name: str) -> tuple[bool, int]:
            return name in shunned, spread.get(name, 0)

        if not (spread or shunned):
            yield from placer.best_first(self.job, None, has_free_port)
            return
        for _, names in groupby(sorted(self.job.scheduling_class.may_fit, key=tier), tier):
            yield from placer.best_first(self.job, set(names), has_free_port)

    def _grant_parts(
        self, placer: Placer, item: int, by_rank: list[Placement], extras: dict[str, object]
    ) -> list[Member]:
        if not by_rank or not self.state.people.admits(self.job.owner, (each.claim for each in by_rank)):
            placer.give_up(self.job)
            return []
        work, gang, members = self._work(item), self.state.leases.next_id, [each.member for each in by_rank]
        peers = [
            Peer(member=member.name, address=member.profile.address, port=_port(member, f"{gang}-{rank}"))
            for rank, member in enumerate(members)
        ]
        # A slice of one host is still a gang to its program.
        in_gang = len(members) > 1 or self.job.document.gang != 1
        extras = extras | {"peers": peers if in_gang else []}
        for rank, placement in enumerate(by_rank):
            part = Part(gang=gang, rank=rank, size=len(members)) if in_gang else None
            claim = placement.claim.model_copy(update={"port": peers[rank].port})
            self._grant(placement.member, work, work.items, claim, part=part, extras=extras)
        return members

    def _gang_of(self, lease: Lease) -> Gang | None:
        return self.job.gangs[lease.holding.part.gang] if lease.holding.part else None

    def _is_unsettled(self, gang: Gang) -> bool:
        return bool(gang.items - self.job.record.settled)

    def _is_whole(self, gang: Gang) -> bool:
        """Whether the gang is still wanted, and each of its parts is running or has succeeded."""
        run = self.job.record.gangs.get(gang.token)
        if (run and (run.failure or run.judged)) or not self._is_unsettled(gang):
            return False
        states = (other.state for other in self.job.gangs.values() if other.items == gang.items)
        if gang.state is GangState.ADOPTED and not {GangState.WAITING, GangState.RUNNING}.isdisjoint(states):
            return False
        running = {rank for rank, lease in gang.parts.items() if lease.state is not LeaseState.REVOKED}
        return len(running.union(run.succeeded if run else ())) == gang.size

    def _evict(self, gang: Gang, member: Member) -> None:
        """Counts an eviction once, though members repeat it and several parts may report it."""
        job = self.job
        if gang.state is not GangState.INTERRUPTED and not job.record.outcome:
            if gang.started and self._is_unsettled(gang):
                self._record_eviction(member, gang.items)
            self.state.leases.break_gang(job, gang, interrupted=True)
            self._excuse(gang)

    def _excuse(self, gang: Gang) -> None:
        """Records that the gang broke through no fault of its item, so that no attempt is charged."""
        run = self.job.record.gangs.get(gang.token)
        if not (run and run.judged) and self._is_unsettled(gang):
            excused = Judged(job=self.job.id, gang=gang.token, items=gang.items, charged=False)
            self.state.journal.record(excused)

    def _end(self, gang: Gang) -> None:
        """Closes a gang with no part left, and charges an attempt if one failed and nothing excused it."""
        job, run = self.job, self.job.record.gangs.get(gang.token)
        self.state.leases.end_gang(job, gang)
        if run and run.failure and not run.judged and not job.record.outcome and self._is_unsettled(gang):
            self.state.journal.record(Judged(job=job.id, gang=gang.token, items=gang.items, charged=True))
            self.state.leases.drop_settled(job, job.record.settled)


def has_free_port(member: Member) -> bool:
    return len(member.capacity.ports) < len(member.ports)


def has_passing_port(member: Member) -> bool:
    """Whether the member has a port that is free or will be: replicas do not hold them all."""
    return sum(slot.permanent for slot in member.slots.values()) < len(member.ports)


def _port(member: Member, seed: str) -> int:
    """Picks a scattered port, since the leader cannot see which are taken. A member hands those back."""
    ports = member.ports
    at = crc32(seed.encode()) % len(ports)
    free = (port for port in chain(ports[at:], ports[:at]) if port not in member.capacity.ports)
    return next(free, ports[at])

"""Members come and go: heartbeats, restarts, rivals for a name, silence, and cordons."""

import math
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush

from meshd.leader.events import CatchUpResults
from meshd.leader.handlers.objects import ObjectLifetime
from meshd.leader.log.writer import StepDown
from meshd.leader.state.agenda import Timer
from meshd.leader.state.eligibility import MARK_SECONDS
from meshd.leader.state.entities import Lease, Member
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.state.lease_states import ACTIVE, LeaseState
from meshd.leader.workloads.registry import Workloads
from meshd_protocol import api
from meshd_protocol.journal import Cordoned, Lost
from meshd_protocol.messages import Busy, Heartbeat, Incarnation, Inventory, Perf
from meshd_protocol.ranges import NOTHING, Ranges

# After this long under one item, a sleep or a cut link is the likelier cause of a loss.
_LONG_RUN_SECONDS = 120
# With any of these, a program that does not start may be the job's own fault.
_JOBS_OWN_FIELDS = frozenset(
    ("args", "setup", "setup_timeout", "batch", "env", "cwd", "stdin", "send", "collect", "needs.memory")
)


class MemberHandler:
    def __init__(self, state: LeaderState, workloads: Workloads, objects: ObjectLifetime) -> None:
        self._state = state
        self._workloads = workloads
        self._objects = objects
        self._last_echo = state.now
        self._listening_since = -math.inf
        self.deferred = DeferredHeartbeats(state, self._reconcile)
        for member in state.members.values():
            state.leases.restore_unconfirmed(member)
            self._evict_when_due(member)

    def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        state = self._state
        if state.ledger.member_logins.hashes.get(heartbeat.member.name, "") is None:
            # It is revoked, and a server that is late in cutting it off does not keep it in the fleet.
            return
        self._hear_refusals(heartbeat)
        if heartbeat.epoch != state.epoch:
            self._greet(heartbeat)
        elif member := self._sender(heartbeat):
            if member.heartbeat and _others_freed_vram(member.heartbeat, heartbeat):
                state.agenda.ask_for_dispatch([member.name])
            # Before the heartbeat gives the items back, so that their next grant has the new count.
            self._hear_evictions(member, heartbeat)
            state.members.hear(member, heartbeat)
            state.orders.repair(member, heartbeat)
            self.deferred.add(member, heartbeat)
            state.eligibility.refresh(member)

    def on_report(self, report: Busy | Inventory | Perf) -> None:
        if member := self._state.members.find(report.member):
            self._state.members.hear_report(member, report)
            self._state.eligibility.refresh(member)

    def on_echo(self, sent: float) -> None:
        """Loses the silent members. The bus returned a beacon, so it delivered any earlier heartbeat."""
        state, timings = self._state, self._state.settings.timings
        if state.now - self._last_echo > timings.deaf_after:
            self._listening_since = state.now
        self._last_echo = state.now
        silent = []
        for member in state.members.up.values():
            if sent - max(member.heard_at, self._listening_since) < timings.lost_after:
                break
            silent.append(member)
        for member in silent:
            if member not in self.deferred:
                self._lose(member, "member lost")

    def cordon(self, member: Member, request: api.MemberRequest, caller: str | None) -> None:
        """Carries out a cordon, an uncordon or a drain."""
        state, cordoned = self._state, not isinstance(request, api.UncordonRequest)
        evict_at = member.record.evict_at if cordoned else None
        if isinstance(request, api.DrainRequest):
            evict_at = None if request.timeout is None else state.journal.clock + request.timeout
        state.journal.record(Cordoned(member=member.name, cordoned=cordoned, evict_at=evict_at))
        event = "member cordoned" if cordoned else "member uncordoned"
        state.journal.log("info", event, member=member.name, user=caller)
        state.eligibility.refresh(member)
        if isinstance(request, api.DrainRequest):
            for lease in member.leases.values():
                if member.slots[lease.holding.slot].permanent:
                    state.leases.revoke(lease)
        self._evict_when_due(member)

    def renew_no_overlap_leases(self) -> None:
        jobs = self._state.jobs.no_overlap.values()
        leases = [each for job in jobs for each in job.leases.values() if each.state in ACTIVE]
        self._state.orders.renew(leases)

    def _evict_when_due(self, member: Member) -> None:
        state = self._state
        if member.record.evict_at is None:
            return
        if (due := state.journal.local_time(member.record.evict_at)) > state.now:
            state.timers.set(due, partial(self._evict_when_due, member), Timer.EVICT, member.name)
        else:
            for lease in member.leases.values():
                state.leases.revoke(lease)

    def _hear_refusals(self, heartbeat: Heartbeat) -> None:
        state = self._state
        if not heartbeat.refusals or not (member := state.members.find(heartbeat.member)):
            return
        for refusal in heartbeat.refusals:
            job = state.jobs.find(refusal.job, refusal.token)
            if job is None or member.name in job.refusals or (refusal.cwd and job.without_cwd):
                continue
            where = {"job": job.id, "user": job.record.user, "member": member.name}
            state.journal.log("warning", "member cannot run the job", **where, why=refusal.why)
            state.eligibility.refuse(job, member.name, refusal)
            if refusal.kind == "start":
                forget = partial(state.eligibility.forget_refusal, job, member.name)
                state.timers.set(state.now + MARK_SECONDS, forget, Timer.REFUSAL, job.id, member.name)
                if job.document.program and not job.document.fields_used & _JOBS_OWN_FIELDS:
                    state.eligibility.mark(member, job, refusal.why)

    def _hear_evictions(self, member: Member, heartbeat: Heartbeat) -> None:
        if any(each.number for notices in (heartbeat.refusals, heartbeat.evictions) for each in notices):
            # A member repeats its notices until orders say that they were heard.
            self._state.orders.notify(member)
        for eviction in heartbeat.evictions:
            job = self._state.jobs.find(eviction.job, eviction.token)
            if job and not 0 < eviction.number <= member.last_notice:
                self._workloads[job].on_eviction(member, eviction)

    def _greet(self, heartbeat: Heartbeat) -> None:
        """Answers a daemon that follows another epoch, or none."""
        journal = self._state.journal
        if heartbeat.epoch and heartbeat.epoch.number >= self._state.epoch.number:
            # Members never go back to a lower epoch. If the journal is still ours, it was rolled back.
            journal.writer.confirm()
            journal.emit(StepDown("a member follows an epoch that the journal lacks", heartbeat.epoch.number))
        else:
            self._state.orders.greet(heartbeat.member)

    def _sender(self, heartbeat: Heartbeat) -> Member | None:
        """The member that this heartbeat speaks for, joined if need be. None if it is to be ignored."""
        sender = heartbeat.member
        member = self._state.members.get(sender.name)
        if member and member.record.incarnation == sender:
            if member.heartbeat and heartbeat.beat <= member.heartbeat.beat:
                return None
            if member.record.up:
                return member
        elif member and member.record.up:
            holder = member.record.incarnation
            if holder.id != sender.id or holder.start > sender.start:
                self._contest(member, sender)
                return None
            if member in self.deferred:
                return None
            self._lose(member, "member restarted")
        return None if heartbeat.leaving and not heartbeat.leases else self._join(sender)

    def _contest(self, member: Member, rival: Incarnation) -> None:
        """Refuses a second daemon under a name, once the holder is seen to live. It may just have died."""
        state = self._state
        if member.rival is None or member.rival[0] != rival:
            state.members.set_rival(member, rival)
        elif member.heard_at > member.rival[1] + state.settings.timings.heartbeat / 2:
            state.members.set_rival(member, None)
            state.journal.log("warning", "refused a second daemon under this name", member=member.name)
            state.orders.greet(rival, name_taken=True)

    def _join(self, daemon: Incarnation) -> Member:
        state = self._state
        for lease in [each for job in state.jobs.no_overlap.values() for each in job.leases.values()]:
            # A daemon gets its state directory only when the last one's items are dead.
            if lease.holder.id == daemon.id and lease.holder.start < daemon.start:
                self._expire(lease)
        if daemon.name in state.members:
            # While it was away, it may have held results of jobs that have been forgotten since.
            self._objects.sweep_soon()
        member = state.members.join(daemon)
        state.journal.log("info", "member joined", member=daemon.name)
        return member

    def _reconcile(self, member: Member, heartbeat: Heartbeat) -> None:
        first = member.reconciled is None
        self._state.leases.reconcile(member, heartbeat)
        if heartbeat.leaving and not heartbeat.leases:
            self._lose(member, "member left", clean=True)
        elif first:
            self._state.eligibility.refresh(member)
        self._stop_awaiting(member)

    def _lose(self, member: Member, event: str, *, clean: bool = False) -> None:
        """Records that a member fell silent, restarted or left, and frees what it held."""
        state, timings = self._state, self._state.settings.timings
        lost = self._loss_record(member, clean=clean)
        state.members.lose(member, lost)
        state.journal.log("info" if clean else "warning", event, member=member.name)
        # The last heartbeat that was answered was sent no later than it was heard.
        answered = state.now if member.reconciled is None else member.heard_at
        held = list(member.leases.values())
        for lease in held:
            self._workloads[lease.job].on_member_lost(lease)
            if lease.job.document.no_overlap and not clean:
                state.leases.let_expire(lease)
                due, expire = answered + timings.lease + timings.margin, partial(self._expire, lease)
                state.timers.set(due, expire, Timer.LEASE_EXPIRY, lease.job.id, lease.id)
            else:
                state.leases.release(lease)
        for job in map(state.jobs.__getitem__, lost.running):
            # The loss may have brought items to the crash limit.
            state.leases.drop_settled(job, job.record.settled)
            where = {"job": job.id, "user": job.record.user, "member": member.name}
            state.journal.log(
                "info", "items lost with their member", **where, count=len(lost.running[job.id])
            )
            state.agenda.ask_for_review(job)
        state.leases.forget_member(member, held)
        state.orders.discard(member)
        self.deferred.discard(member)
        state.eligibility.refresh(member)
        self._stop_awaiting(member)

    def _loss_record(self, member: Member, *, clean: bool) -> Lost:
        """Names the items at the head of each slot, any of which may have taken the member down."""
        running: dict[int, Ranges] = {}
        long_running: dict[int, Ranges] = {}
        for slot in () if clean else member.slots.values():
            lease, job = slot.leases[0], slot.job
            if items := self._workloads[job].blame_for_loss(lease):
                running[job.id] = running.get(job.id, NOTHING) | items
                if lease.since < self._state.now - _LONG_RUN_SECONDS:
                    long_running[job.id] = long_running.get(job.id, NOTHING) | items
        start = member.record.incarnation.label
        runs = (self._state.leases.unreported(slot, member.heard_at) for slot in member.slots.values())
        unreported = [run for run in runs if run]
        return Lost(
            member=member.name, running=running, long_running=long_running, start=start, unreported=unreported
        )

    def _expire(self, lease: Lease) -> None:
        if lease.state is LeaseState.EXPIRING:
            self._state.leases.release(lease)

    def _stop_awaiting(self, member: Member) -> None:
        if self._state.members.stop_awaiting(member):
            self._state.agenda.ask_for_review(*self._state.jobs.values())


def _others_freed_vram(before: Heartbeat, now: Heartbeat) -> bool:
    """Whether other people's processes have given up memory on a device."""
    pairs = ((before.device_loads.get(key, load), load) for key, load in now.device_loads.items())
    return any((new.others_memory or 0) < (old.others_memory or 0) for old, new in pairs)


class DeferredHeartbeats:
    """Holds a heartbeat back until the results that it names are folded, or it would requeue their items."""

    def __init__(self, state: LeaderState, reconcile: Callable[[Member, Heartbeat], None]) -> None:
        self._state = state
        self._reconcile = reconcile
        # How many catch-ups with the results stream have been asked for, and how many are done.
        self._catch_ups = self._caught_up = 0
        # Each heartbeat with the catch-up that covers it.
        self._waiting: dict[Member, list[tuple[Heartbeat, int]]] = {}
        # A heap of the results sequence that each member waits for.
        self._awaited: list[tuple[int, str]] = []
        self._believed: dict[Member, Heartbeat] = {}

    def __contains__(self, member: Member) -> bool:
        return member in self._waiting

    def add(self, member: Member, heartbeat: Heartbeat) -> None:
        # The oldest is kept, so that a leader that lags still gets to believe one of them.
        self._waiting.setdefault(member, [])[1:] = [(heartbeat, self._catch_ups + 1)]
        self._believe(member)
        self._catch_up()

    def discard(self, member: Member) -> None:
        self._waiting.pop(member, None)

    def on_caught_up(self) -> None:
        self._caught_up, self._awaited = self._catch_ups, []
        for member in list(self._waiting):
            self._believe(member)
        self._catch_up()

    def on_result(self) -> None:
        while self._awaited and self._awaited[0][0] <= self._state.ledger.results_seq:
            if member := self._state.members.get(heappop(self._awaited)[1]):
                self._believe(member)

    def _believe(self, member: Member) -> None:
        """Reconciles the member's heartbeats whose results have been folded."""
        while waiting := self._waiting.get(member):
            heartbeat, catch_up = waiting[0]
            folded = heartbeat.results_seq <= self._state.ledger.results_seq
            # That sequence never comes if it was purged, or belongs to a store that was wiped.
            if not (folded or catch_up <= self._caught_up or self._repeats(member, heartbeat)):
                heappush(self._awaited, (heartbeat.results_seq, member.name))
                return
            del waiting[0]
            self._believed[member] = heartbeat
            self._reconcile(member, heartbeat)
        self.discard(member)

    def _repeats(self, member: Member, new: Heartbeat) -> bool:
        """Whether it says what was last believed. The sequence alone cannot tell: a rollback reuses it."""
        old = self._believed.get(member)
        said = ("member", "results_seq", "serial", "leases")
        return old is not None and all(getattr(old, name) == getattr(new, name) for name in said)

    def _catch_up(self) -> None:
        if self._waiting and self._caught_up == self._catch_ups:
            self._catch_ups += 1
            self._state.journal.emit_now(CatchUpResults())

"""The leases that a member holds: their states, their slots, and every transition between those states.

    QUEUED ───┐            ┌◀─▶ READY ───┐
              ├─▶ RUNNING ─┼─────────────┼─▶ STOPPING ─▶ ENDED
    WAITING ──┘            └◀─▶ FROZEN ──┘

Any state can also go straight to ENDED. A slot is one claim on the machine, and runs its leases one after
another. It keeps the claim until its last lease has ended. An item is held from its grant until its result
is stored or it is handed back, so an ended lease stays listed until its results are stored.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from meshd.member.core.events import Discard, Effect, Extend, Freeze, Progress, Run, Stop
from meshd.member.core.inventory import LocalInventory
from meshd.member.core.workloads import WorkloadRules, rules_for
from meshd.scheduling.capacity import Capacity, claim_of
from meshd_protocol.fleet import Device
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Grant, Holding
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.resources import Claim
from meshd_protocol.results import ResultBatch

# A lease that is about to expire gets this long between TERM and the guard's KILL.
_EXPIRY_GRACE = 1.0
# A process can hang in a broken device's driver, where even KILL does not end it.
_DYING_SECONDS = 2.0


class LocalLeaseState(Enum):
    # Behind another lease in its slot.
    QUEUED = auto()
    # A gang's part that holds its claim, until the leader starts the gang.
    WAITING = auto()
    RUNNING = auto()
    # A replica whose port answers.
    READY = auto()
    # Suspended for the machine's owner.
    FROZEN = auto()
    # Its processes have been told to end.
    STOPPING = auto()
    # It has left its slot.
    ENDED = auto()


QUEUED, WAITING, RUNNING, READY, FROZEN, STOPPING, ENDED = LocalLeaseState
_TRANSITIONS = {
    QUEUED: (RUNNING, ENDED),
    WAITING: (RUNNING, ENDED),
    RUNNING: (READY, FROZEN, STOPPING, ENDED),
    READY: (RUNNING, STOPPING, ENDED),
    FROZEN: (RUNNING, STOPPING, ENDED),
    # It is stopped again to shorten its grace.
    STOPPING: (STOPPING, ENDED),
    ENDED: (),
}


@dataclass(eq=False)
class LocalLease:
    """One lease on this member. Only `LocalLeases` writes to it."""

    grant: Grant
    job: JobDocument
    rules: WorkloadRules
    state: LocalLeaseState
    # As they were at the grant, so that another card under the same index is noticed.
    devices: tuple[Device, ...]
    # Only a `no_overlap` lease expires.
    expires: float | None
    # When it is handed back if it is still WAITING.
    start_by: float
    # The items that have no result yet, and those whose results are not stored yet.
    pending: Ranges
    unstored: Ranges = NOTHING
    # When its grace ends, once it has been told to stop.
    kill_at: float = math.inf
    # When it is given up for dead, whether or not its processes have gone.
    abandon_at: float = math.inf
    # The leader's word, in any state: it wants the lease back; the job is ending, so results may be dropped.
    revoked: bool = False
    discarded: bool = False
    # It ran slowly or could not start, so no other lease may queue behind it.
    blocks_slot: bool = False
    idle: bool = False
    # It was stopped for the machine's owner.
    taken_back: bool = False

    @property
    def id(self) -> str:
        return self.grant.lease.id

    @property
    def active(self) -> bool:
        """Whether it may have processes."""
        return self.state in (RUNNING, READY, FROZEN, STOPPING)

    @property
    def stop_at(self) -> float:
        """When it has to be stopped, because it expires or was never started."""
        if self.state is STOPPING or not self.pending:
            return math.inf
        expiring = math.inf if self.expires is None else self.expires - _EXPIRY_GRACE
        return min(expiring, self.start_by) if self.state is WAITING else expiring


class LocalLeases:
    """The member's table of leases and slots. A method that changes a state returns the effects of that."""

    def __init__(self, inventory: LocalInventory) -> None:
        self.leases: dict[str, LocalLease] = {}
        # Asks for a heartbeat at once: the leader's account is out of date, and no result will correct it.
        self.changed = False
        # By lease, the gang parts that this member has stopped or handed back without being told to.
        self.withdrawn: dict[str, Holding] = {}
        self._inventory = inventory
        self._capacity = Capacity(inventory.offer.cpus, inventory.offer.memory)
        self._slots: dict[str, list[LocalLease]] = {}

    def find(self, ids: Iterable[str]) -> list[LocalLease]:
        return [self.leases[each] for each in ids if each in self.leases]

    def listed(self) -> list[Holding]:
        """The leases as a heartbeat lists them."""
        holdings = []
        for held in self.leases.values():
            if items := held.pending | held.unstored:
                now = {
                    "items": items,
                    "waiting": held.state is WAITING,
                    "ready": held.state is READY,
                    "idle": held.idle,
                }
                holdings.append(held.grant.lease.model_copy(update=now))
        return holdings

    def timed(self) -> list[LocalLease]:
        """The leases that a clock can stop. Most are not, and a large machine holds hundreds."""
        every = self.leases.values()
        return [held for held in every if held.expires is not None or held.state is WAITING or held.devices]

    def fits(self, grant: Grant, job: JobDocument) -> bool:
        """Whether the grant fits the free capacity or, if its slot is in use, may queue there."""
        lease, claim = grant.lease, _claim(grant, job)
        if not (slot := self._slots.get(lease.slot)):
            return self._capacity.admits(claim, self._inventory.view.devices)
        first, inventory = slot[0], self._inventory
        return (
            first.grant.lease.token == lease.token
            and _claim(first.grant, first.job) == claim
            and not (first.blocks_slot or first.rules.has_peers or lease.waiting)
            and not any(inventory.why_broken(each) or inventory.why_reserved(each) for each in first.devices)
        )

    def validate(self) -> None:
        """Asserts that the states and the slots agree."""
        for first, *others in self._slots.values():
            assert first.active or first.state is WAITING
            assert all(each.state is QUEUED for each in others)
        for held in self.leases.values():
            assert (held.state is ENDED) != (held in self._slots.get(held.grant.lease.slot, ()))
            assert held.state is not ENDED or (held.unstored and not held.pending)

    def accept(self, grant: Grant, job: JobDocument, expires: float | None, start_by: float) -> list[Effect]:
        lease, claim = grant.lease, _claim(grant, job)
        state, devices = WAITING if lease.waiting else QUEUED, self._inventory.claimed(claim)
        rules = rules_for(job, lease.part)
        held = LocalLease(grant, job, rules, state, devices, expires, start_by, lease.items)
        self.leases[lease.id] = held
        self.changed |= lease.waiting
        if slot := self._slots.get(lease.slot):
            slot.append(held)
            return []
        self._slots[lease.slot] = [held]
        self._capacity.add(claim)
        return [] if lease.waiting else [self._run(held)]

    def start(self, ids: list[str]) -> list[Effect]:
        """Starts the gang parts that the leader names."""
        effects: list[Effect] = [self._run(held) for held in self.find(ids) if held.state is WAITING]
        self.changed |= bool(effects)
        return effects

    def renew(self, ids: list[str], expires: float) -> list[Effect]:
        effects: list[Effect] = []
        for held in self.find(ids):
            if held.expires is not None and held.expires < expires and held.kill_at == math.inf:
                held.expires = expires
                effects.append(Extend(held.id, expires))
        return effects

    def revoke(self, ids: list[str], now: float) -> list[Effect]:
        effects: list[Effect] = []
        for lease in ids:
            if held := self.leases.get(lease):
                held.revoked = True
                effects += self._stop(held, held.job.grace, now)
            else:
                self.changed = True
        return effects

    def discard(self, ids: list[str]) -> list[Effect]:
        fresh = [held for held in self.find(ids) if not held.discarded]
        for held in fresh:
            held.discarded = True
        return [Discard(held.id) for held in fresh if held.active]

    def evict(
        self, leases: Iterable[LocalLease], max_grace: float, now: float, *, for_owner: bool = True
    ) -> list[Effect]:
        effects: list[Effect] = []
        for held in list(leases):
            held.taken_back |= for_owner and held.state is not STOPPING
            effects += self._stop(held, min(held.job.grace, max_grace), now)
        return effects

    def expire(self, now: float) -> list[Effect]:
        due = [held for held in self.timed() if held.stop_at <= now]
        return [effect for held in due for effect in self._stop(held, _EXPIRY_GRACE, now)]

    def freeze(self, max_grace: float, now: float) -> list[Effect]:
        """Freezes the running leases, and evicts those that may not be frozen."""
        self.hand_back_queued()
        # Frozen, a `no_overlap` lease could not stop in good order when it runs out.
        evicted = (held for held in self.leases.values() if held.job.no_overlap or not held.rules.freezable)
        effects = self.evict(evicted, max_grace, now)
        return effects + [Freeze(held.id, frozen=True) for held in self._move_all(RUNNING, FROZEN)]

    def thaw(self) -> list[Effect]:
        return [Freeze(held.id, frozen=False) for held in self._move_all(FROZEN, RUNNING)]

    def hand_back_queued(self, slot_id: str | None = None) -> None:
        for slot in [self._slots[slot_id]] if slot_id else self._slots.values():
            for held in slot[1:]:
                self._end(held)

    def hand_back_waiting(self) -> None:
        for held in [held for held in self.leases.values() if held.state is WAITING]:
            self._end(held)

    def record_progress(self, held: LocalLease, progress: Progress) -> list[Effect]:
        """Applies an active lease's report. If the lease has ended, the next one in its slot starts."""
        for batch in progress.batches:
            held.pending -= batch.items
            held.unstored |= batch.items | batch.stopped
        self._hand_back(held, progress.unstarted)
        if progress.overran or progress.refusal:
            held.blocks_slot = True
            self.hand_back_queued(held.grant.lease.slot)
        if progress.ready is not None and held.state is (RUNNING if progress.ready else READY):
            self._move(held, READY if progress.ready else RUNNING)
            self.changed = True
        if progress.idle is not None:
            held.idle, self.changed = progress.idle, True
        if not progress.ended:
            return []
        self.changed |= held.revoked
        self._end(held)
        return [self._run(following) for following in self._slots.get(held.grant.lease.slot, [])[:1]]

    def record_stored(self, batch: ResultBatch) -> None:
        """Releases the items of a batch that has been stored or dropped."""
        # The lease may be gone: it does not wait for a batch that only reports a checkpoint.
        if held := self.leases.get(batch.lease):
            held.unstored -= batch.items | batch.stopped
            self.changed |= bool(batch.stopped)
            self._forget_if_done(held)

    def abandon_if_stuck(self, held: LocalLease) -> None:
        """Sets the time at which a lease that is stopping on a broken device is given up for dead."""
        # A `no_overlap` item has to be seen to be gone.
        if held.active and not held.job.no_overlap:
            held.abandon_at = held.kill_at + _DYING_SECONDS

    def abandon(self, held: LocalLease) -> None:
        """Ends a lease whose processes do not die."""
        self.changed = True
        # If its device has recovered, others may have queued behind it, and nothing would start them.
        self.hand_back_queued(held.grant.lease.slot)
        self._end(held)

    def _move(self, held: LocalLease, state: LocalLeaseState) -> None:
        assert state in _TRANSITIONS[held.state], (held.state, state)
        # The leader must stop sending clients to it.
        self.changed |= held.state is READY
        held.state = state

    def _move_all(self, old: LocalLeaseState, new: LocalLeaseState) -> list[LocalLease]:
        moved = [held for held, *_ in self._slots.values() if held.state is old]
        for held in moved:
            self._move(held, new)
        return moved

    def _run(self, held: LocalLease) -> Run:
        self._move(held, RUNNING)
        return Run(held.grant, held.job, held.expires, held.devices, tuple(self._inventory.offer.devices))

    def _stop(self, held: LocalLease, grace: float, now: float) -> list[Effect]:
        if held.state in (QUEUED, WAITING):
            self._end(held)
        elif held.active and now + grace < held.kill_at:
            if held.pending:
                self._withdraw(held)
            self._move(held, STOPPING)
            held.kill_at = now + grace
            return [Stop(held.id, grace)]
        return []

    def _end(self, held: LocalLease) -> None:
        """Takes the lease out of its slot, and hands back the items that have no result."""
        self._move(held, ENDED)
        held.abandon_at = math.inf
        slot = self._slots[held.grant.lease.slot]
        slot.remove(held)
        if not slot:
            del self._slots[held.grant.lease.slot]
            self._capacity.remove(_claim(held.grant, held.job))
        self._hand_back(held, held.pending)
        self._forget_if_done(held)

    def _hand_back(self, held: LocalLease, items: Ranges) -> None:
        if items:
            held.pending -= items
            self.changed = True
            self._withdraw(held)

    def _withdraw(self, held: LocalLease) -> None:
        if held.rules.has_peers and not held.revoked:
            self.withdrawn[held.id] = held.grant.lease
            self.changed = True

    def _forget_if_done(self, held: LocalLease) -> None:
        if held.state is ENDED and not held.unstored:
            self.leases.pop(held.id, None)


def _claim(grant: Grant, job: JobDocument) -> Claim:
    return grant.lease.claim or claim_of(job.needs)

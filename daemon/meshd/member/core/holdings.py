"""The leases that a member holds, and the slots that they run in.

An item is held from its grant until its result is acknowledged or it is handed back. A slot keeps its
claim until its processes are gone. A gang's part has a slot to itself, and waits in it to be started.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from meshd.member.core.events import Effect, Freeze, Run, Stop
from meshd.member.core.stock import LocalInventory
from meshd.scheduling.capacity import Capacity, claim_of
from meshd_protocol.claims import Claim
from meshd_protocol.fleet import Device
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Grant, Holding
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch

# A lease that is about to expire gets this long between TERM and the guard's KILL.
_LAST_GRACE = 1.0


@dataclass(eq=False)
class Held:
    grant: Grant
    job: JobDocument
    pending: Ranges
    expires: float | None
    # As they were at the grant, so that another card under the same index is noticed.
    devices: tuple[Device, ...]
    # When a part that has not been started is handed back. None once it has, and for any other lease.
    waits_until: float | None
    unstored: Ranges = NOTHING
    # When its grace ends, once it has been told to stop.
    killed_at: float = math.inf
    # When it is given up for dead, whether or not its processes have gone.
    abandon_at: float = math.inf
    frozen: bool = False
    revoked: bool = False
    discarded: bool = False
    overran: bool = False
    ready: bool = False

    @property
    def id(self) -> str:
        return self.grant.lease.id

    @property
    def stopping(self) -> bool:
        return self.killed_at < math.inf

    @property
    def waiting(self) -> bool:
        return self.waits_until is not None

    @property
    def stop_at(self) -> float:
        if self.stopping or not self.pending:
            return math.inf
        last_grace = math.inf if self.expires is None else self.expires - _LAST_GRACE
        return last_grace if self.waits_until is None else min(last_grace, self.waits_until)

    @property
    def freezable(self) -> bool:
        """Frozen, a lease cannot stop in good order when it runs out, and peers and clients would hang."""
        return not (self.job.no_overlap or self.job.service or self.grant.lease.part)


class LocalLeases:
    def __init__(self, stock: LocalInventory) -> None:
        self.leases: dict[str, Held] = {}
        # Set when the leader's account is out of date in a way that no result will correct.
        self.changed = False
        # By lease, the parts that this member has stopped or handed back without being told to.
        self.withdrawn: dict[str, Holding] = {}
        self._stock = stock
        self._room = Capacity(stock.offer.cpus, stock.offer.memory)
        # The first lease of each slot has its turn, and the others are queued behind it.
        self._slots: dict[str, list[Held]] = {}

    def listed(self) -> list[Holding]:
        return [
            held.grant.lease.model_copy(update={"items": items, "waiting": held.waiting, "ready": held.ready})
            for held in self.leases.values()
            if (items := held.pending | held.unstored)
        ]

    def timed(self) -> list[Held]:
        """The leases that a clock can stop. Most are not, and a large machine holds hundreds."""
        return [
            held
            for held in self.leases.values()
            if held.expires is not None or held.waits_until is not None or held.devices
        ]

    def running(self, held: Held) -> bool:
        return not held.waiting and held in self._slots.get(held.grant.lease.slot, [])[:1]

    def has_room(self, grant: Grant, job: JobDocument) -> bool:
        lease, claim = grant.lease, _claim(grant, job)
        if not (slot := self._slots.get(lease.slot)):
            return self._room.admits(claim, self._stock.view.devices)
        first = slot[0]
        return (
            first.grant.lease.token == lease.token
            and _claim(first.grant, first.job) == claim
            and not (first.overran or first.grant.lease.part or lease.waiting)
            and not any(self._stock.broken(each) or self._stock.kept(each) for each in first.devices)
        )

    def take(self, grant: Grant, job: JobDocument, expires: float | None, start_by: float) -> list[Effect]:
        lease, claim = grant.lease, _claim(grant, job)
        devices = self._stock.claimed(claim)
        held = Held(grant, job, lease.items, expires, devices, start_by if lease.waiting else None)
        self.leases[lease.id] = held
        self.changed |= held.waiting
        if slot := self._slots.get(lease.slot):
            slot.append(held)
            return []
        self._slots[lease.slot] = [held]
        self._room.add(claim)
        return [] if held.waiting else [self._run(held)]

    def start(self, held: Held) -> list[Effect]:
        if not held.waiting:
            return []
        held.waits_until, self.changed = None, True
        return [self._run(held)]

    def serve(self, held: Held) -> None:
        if not held.ready and not held.stopping:
            held.ready = self.changed = True

    def stop(self, held: Held, grace: float, now: float) -> list[Effect]:
        if not self.running(held):
            self.give_back(held, held.pending)
        elif now + grace < held.killed_at:
            if held.pending:
                self._withdraw(held)
            self.changed |= held.ready
            held.killed_at, held.frozen, held.ready = now + grace, False, False
            return [Stop(held.id, grace)]
        return []

    def evict(self, leases: Iterable[Held], most_grace: float, now: float) -> list[Effect]:
        return [
            effect
            for each in list(leases)
            for effect in self.stop(each, min(each.job.grace, most_grace), now)
        ]

    def freeze(self, most_grace: float, now: float) -> list[Effect]:
        self.give_back_queued()
        effects = self.evict((held for held in self.leases.values() if not held.freezable), most_grace, now)
        for held, *_ in self._slots.values():
            if not held.frozen and not held.stopping:
                held.frozen = True
                effects.append(Freeze(held.id, frozen=True))
        return effects

    def thaw(self) -> list[Effect]:
        frozen = [held for held, *_ in self._slots.values() if held.frozen]
        for held in frozen:
            held.frozen = False
        return [Freeze(held.id, frozen=False) for held in frozen]

    def expire(self, now: float) -> list[Effect]:
        due = [held for held in self.timed() if held.stop_at <= now]
        return [effect for held in due for effect in self.stop(held, _LAST_GRACE, now)]

    def give_back(self, held: Held, items: Ranges) -> None:
        if items:
            held.pending -= items
            self.changed = True
            self._withdraw(held)
        if not held.pending and not self.running(held):
            self._leave_slot(held)
        self._forget_if_empty(held)

    def give_back_queued(self, slot_id: str | None = None) -> None:
        for slot in [self._slots[slot_id]] if slot_id else self._slots.values():
            for held in slot[1:]:
                self.give_back(held, held.pending)

    def give_back_waiting(self) -> None:
        for held in [held for held in self.leases.values() if held.waiting]:
            self.give_back(held, held.pending)

    def end(self, held: Held) -> list[Effect]:
        """The running lease's processes are gone, so the next one in its slot can start."""
        self._leave_slot(held)
        self.changed |= held.revoked or held.ready
        held.ready, held.abandon_at = False, math.inf
        self.give_back(held, held.pending)
        return [self._run(following) for following in self._slots.get(held.grant.lease.slot, [])[:1]]

    def abandon(self, held: Held) -> None:
        """Like `end`, without word from the slot. Its device is broken, so nothing is queued there."""
        held.abandon_at, self.changed = math.inf, True
        self._leave_slot(held)
        self.give_back(held, held.pending)

    def release(self, batch: ResultBatch) -> None:
        # A lease does not wait for the word about a checkpoint.
        if held := self.leases.get(batch.lease):
            held.unstored -= batch.items | batch.stopped
            self.changed |= bool(batch.stopped)
            self._forget_if_empty(held)

    def _run(self, held: Held) -> Run:
        return Run(held.grant, held.job, held.expires, held.devices, tuple(self._stock.offer.devices))

    def _leave_slot(self, held: Held) -> None:
        slot = self._slots.get(held.grant.lease.slot, [])
        if held in slot:
            slot.remove(held)
            if not slot:
                del self._slots[held.grant.lease.slot]
                self._room.remove(_claim(held.grant, held.job))

    def _withdraw(self, held: Held) -> None:
        if held.grant.lease.part and not held.revoked:
            self.withdrawn[held.id] = held.grant.lease
            self.changed = True

    def _forget_if_empty(self, held: Held) -> None:
        if not held.pending and not held.unstored and not self.running(held):
            self.leases.pop(held.id, None)


def _claim(grant: Grant, job: JobDocument) -> Claim:
    return grant.lease.claim or claim_of(job.needs)

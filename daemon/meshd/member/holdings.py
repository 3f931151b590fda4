"""The leases that a member holds, and the slots that they run in.

An item is held from its grant until its result is acknowledged or it is handed back. A slot claims its
CPUs and memory until its processes are gone.
"""

import math
from dataclasses import dataclass

from meshd.member.events import Effect, Freeze, Run, Stop
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Grant, Holding, Offer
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
    unstored: Ranges = NOTHING
    # When its grace ends, once it has been told to stop.
    killed_at: float = math.inf
    frozen: bool = False
    revoked: bool = False
    overran: bool = False

    @property
    def id(self) -> str:
        return self.grant.lease.id

    @property
    def stopping(self) -> bool:
        return self.killed_at < math.inf

    @property
    def stop_at(self) -> float:
        return (
            math.inf
            if self.expires is None or self.stopping or not self.pending
            else self.expires - _LAST_GRACE
        )


class Holdings:
    def __init__(self, offer: Offer) -> None:
        self.leases: dict[str, Held] = {}
        # Set when the leader's account is out of date in a way that no result will correct.
        self.changed = False
        self._offer = offer
        # The first lease of each slot is running, and the others wait behind it.
        self._slots: dict[str, list[Held]] = {}

    def listed(self) -> list[Holding]:
        return [
            held.grant.lease.model_copy(update={"items": items})
            for held in self.leases.values()
            if (items := held.pending | held.unstored)
        ]

    def has_room(self, grant: Grant, job: JobDocument) -> bool:
        if slot := self._slots.get(grant.lease.slot):
            return slot[0].grant.lease.token == grant.lease.token and not slot[0].overran
        needs = [job.needs, *(slot[0].job.needs for slot in self._slots.values())]
        return (
            sum(each.millicpus for each in needs) <= round(self._offer.cpus * 1000)
            and sum(each.memory for each in needs) <= self._offer.memory
        )

    def take(self, grant: Grant, job: JobDocument, expires: float | None) -> list[Effect]:
        held = self.leases[grant.lease.id] = Held(grant, job, grant.lease.items, expires)
        slot = self._slots.setdefault(grant.lease.slot, [])
        slot.append(held)
        return [Run(grant, job, expires)] if len(slot) == 1 else []

    def stop(self, held: Held, grace: float, now: float) -> list[Effect]:
        if not self._running(held):
            self.give_back(held, held.pending)
        elif now + grace < held.killed_at:
            held.killed_at, held.frozen = now + grace, False
            return [Stop(held.id, grace)]
        return []

    def evict(self, most_grace: float, now: float) -> list[Effect]:
        held = list(self.leases.values())
        return [effect for each in held for effect in self.stop(each, min(each.job.grace, most_grace), now)]

    def freeze(self, most_grace: float, now: float) -> list[Effect]:
        self.give_back_queued()
        effects: list[Effect] = []
        for held, *_ in self._slots.values():
            if held.job.no_overlap:
                # A frozen process cannot stop in good order when its lease runs out.
                effects += self.stop(held, min(held.job.grace, most_grace), now)
            elif not held.frozen and not held.stopping:
                held.frozen = True
                effects.append(Freeze(held.id, frozen=True))
        return effects

    def thaw(self) -> list[Effect]:
        frozen = [held for held, *_ in self._slots.values() if held.frozen]
        for held in frozen:
            held.frozen = False
        return [Freeze(held.id, frozen=False) for held in frozen]

    def expire(self, now: float) -> list[Effect]:
        due = [held for held in self.leases.values() if held.stop_at <= now]
        return [effect for held in due for effect in self.stop(held, _LAST_GRACE, now)]

    def give_back(self, held: Held, items: Ranges) -> None:
        if items:
            held.pending -= items
            self.changed = True
        slot = self._slots.get(held.grant.lease.slot, [])
        if not held.pending and held in slot[1:]:
            slot.remove(held)
        self._forget_if_empty(held)

    def give_back_queued(self, slot_id: str | None = None) -> None:
        for slot in [self._slots[slot_id]] if slot_id else self._slots.values():
            for held in slot[1:]:
                self.give_back(held, held.pending)

    def end(self, held: Held) -> list[Effect]:
        """The running lease's processes are gone, so the next one in its slot can start."""
        slot = self._slots[held.grant.lease.slot]
        slot.remove(held)
        self.changed |= held.revoked
        self.give_back(held, held.pending)
        if slot:
            return [Run(slot[0].grant, slot[0].job, slot[0].expires)]
        del self._slots[held.grant.lease.slot]
        return []

    def release(self, batch: ResultBatch) -> None:
        held = self.leases[batch.lease]
        held.unstored -= batch.items
        self._forget_if_empty(held)

    def _running(self, held: Held) -> bool:
        return held in self._slots.get(held.grant.lease.slot, [])[:1]

    def _forget_if_empty(self, held: Held) -> None:
        if not held.pending and not held.unstored and not self._running(held):
            self.leases.pop(held.id, None)

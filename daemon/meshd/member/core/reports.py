"""What the member tells the leader, and when."""

import math
from collections import deque
from itertools import count
from typing import NamedTuple

from meshd.base.effects import Publish
from meshd.config.fleet import Timings
from meshd.member.core.events import Sensed
from meshd.member.core.holdings import LocalLeases
from meshd.member.core.speeds import Speeds
from meshd.member.core.stock import LocalInventory
from meshd_protocol.messages import (
    Availability,
    Busy,
    Epoch,
    Eviction,
    FromMember,
    Heartbeat,
    Holding,
    Incarnation,
    Inventory,
    Perf,
    Refusal,
    Transfer,
)
from meshd_protocol.ranges import Ranges
from meshd_protocol.subjects import Subjects

_MAX_UNHEARD = 1000


class Standing(NamedTuple):
    epoch: Epoch | None
    serial: int
    results_seq: int
    availability: Availability
    sensed: Sensed
    leaving: bool


class Reporter:
    def __init__(
        self,
        me: Incarnation,
        stock: LocalInventory,
        holdings: LocalLeases,
        subjects: Subjects,
        timings: Timings,
    ) -> None:
        self.wake_at = -math.inf
        # Set when the leader knows nothing of this member.
        self.introduce = True
        self.speeds = Speeds()
        self.transfers: list[Transfer] = []
        # Any heartbeat can be lost or overwritten, so each repeats what the leader has not acknowledged.
        self._unheard: deque[Refusal | Eviction] = deque(maxlen=_MAX_UNHEARD)
        self._numbers = count(1)
        self._me = me
        self._stock = stock
        self._holdings = holdings
        self._subjects = subjects
        self._timings = timings
        self._announced: Availability | None = None
        self._offered = stock.offer
        self._beat = 0
        self._beats_sent: dict[int, float] = {}
        self._withdrawn_until: dict[str, float] = {}

    def sent_at(self, beat: int | None) -> float:
        return self._beats_sent.get(beat or 0, -math.inf)

    def evicted(self, lease: Holding, items: Ranges) -> None:
        # A gang restarts once, however many of its parts were running: see `_withdrawals`.
        if items and not lease.part:
            number = next(self._numbers)
            self._unheard.append(Eviction(job=lease.job, token=lease.token, items=items, number=number))

    def refused(self, refusal: Refusal) -> None:
        self._unheard.append(refusal.model_copy(update={"number": next(self._numbers)}))

    def heard(self, number: int) -> None:
        while self._unheard and self._unheard[0].number <= number:
            self._unheard.popleft()

    def report(self, standing: Standing, now: float) -> list[Publish]:
        messages: list[FromMember] = []
        availability, offer, holdings = standing.availability, self._stock.offer, self._holdings
        if self.introduce or availability != self._announced:
            self._announced = availability
            messages.append(Busy(member=self._me, availability=availability))
        if self.introduce or offer is not self._offered:
            # The heartbeat brings the new devices' moving figures.
            self._offered, holdings.changed = offer, True
            messages.append(Inventory(member=self._me, digest=offer.digest, offer=offer))
        due = now >= self.wake_at
        if self.introduce or (due and self.speeds.changed):
            messages.append(Perf(member=self._me, item_seconds=self.speeds.publish()))
        if due or holdings.changed or (standing.leaving and not holdings.leases):
            messages.append(self._heartbeat(standing, now))
        self.introduce = holdings.changed = False
        return [Publish(self._subjects.member(each.topic, self._me.name), each) for each in messages]

    def _heartbeat(self, standing: Standing, now: float) -> Heartbeat:
        self._beat += 1
        self.wake_at = now + self._timings.heartbeat
        self._beats_sent[self._beat] = now
        while self._beats_sent[oldest := next(iter(self._beats_sent))] < now - self._timings.lease:
            del self._beats_sent[oldest]
        refusals = [each for each in self._unheard if isinstance(each, Refusal)]
        evictions = [each for each in self._unheard if isinstance(each, Eviction)]
        return Heartbeat(
            member=self._me,
            beat=self._beat,
            epoch=standing.epoch,
            serial=standing.serial,
            results_seq=standing.results_seq,
            leases=self._holdings.listed(),
            refusals=refusals,
            evictions=evictions + self._withdrawals(now),
            availability=standing.availability,
            load=standing.sensed.load,
            device_loads=self._stock.loads,
            inventory=self._stock.offer.digest,
            warm=standing.sensed.warm,
            transfers=self.transfers,
            leaving=standing.leaving,
        )

    def _withdrawals(self, now: float) -> list[Eviction]:
        """Were one missed, the gang would be charged for its peers' failures. So each is repeated, until
        the leader has either heard a heartbeat without the part or lost this member."""
        parts, until = self._holdings.withdrawn, self._withdrawn_until
        for lease in list(parts):
            if lease in self._holdings.leases or lease not in until:
                until[lease] = now + self._timings.lost_after + self._timings.heartbeat
            elif until[lease] < now:
                del parts[lease], until[lease]
        return [
            Eviction(job=each.job, token=each.token, items=each.items, gang=each.part and each.part.gang)
            for each in parts.values()
        ]

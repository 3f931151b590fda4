"""What the member sends, and when: its messages to the leader, and its result batches to the store."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from meshd.base.effects import Publish
from meshd.config.fleet import Timings
from meshd.member.core.events import NotStored, Sensed, StoreBatch
from meshd.member.core.inventory import LocalInventory
from meshd.member.core.leases import LocalLease, LocalLeases
from meshd_protocol import messages
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import ResultBatch
from meshd_protocol.subjects import Subjects

_MAX_PROGRAMS = 64
_WEIGHT_OF_NEW = 0.3
_NOTABLE_RATIO = 1.2
_MAX_UNACKNOWLEDGED = 1000
_RETRY_SECONDS = 0.25


class ItemTimes:
    """A moving average of the seconds that an item takes here, by program."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._published: dict[str, float] = {}

    def add(self, program: str, item_seconds: float) -> None:
        earlier = self._seconds.pop(program, item_seconds)
        self._seconds[program] = max(1e-9, earlier + _WEIGHT_OF_NEW * (item_seconds - earlier))
        if len(self._seconds) > _MAX_PROGRAMS:
            del self._seconds[next(iter(self._seconds))]

    @property
    def changed(self) -> bool:
        ratios = (self._published.get(program, 0) / seconds for program, seconds in self._seconds.items())
        return any(not 1 / _NOTABLE_RATIO < ratio < _NOTABLE_RATIO for ratio in ratios)

    def publish(self) -> dict[str, float]:
        self._published = dict(self._seconds)
        return self._published


class HeartbeatState(NamedTuple):
    """What the state machine contributes to a heartbeat."""

    epoch: messages.Epoch | None
    serial: int
    results_seq: int
    availability: messages.Availability
    sensed: Sensed
    leaving: bool


@dataclass(eq=False)
class LeaderReporter:
    _me: messages.Incarnation
    _inventory: LocalInventory
    _leases: LocalLeases
    _subjects: Subjects
    _timings: Timings

    def __post_init__(self) -> None:
        self.wake_at = -math.inf
        # Set when the leader knows nothing of this member.
        self.needs_introduction = True
        self.item_times = ItemTimes()
        self.transfers: list[messages.Transfer] = []
        # Any heartbeat can be lost or overwritten, so each repeats what the leader has not acknowledged.
        self._unacknowledged: deque[messages.Refusal | messages.Eviction] = deque(maxlen=_MAX_UNACKNOWLEDGED)
        self._numbers = count(1)
        self._announced: messages.Availability | None = None
        self._announced_offer = self._inventory.offer
        self._beat = 0
        self._beats_sent: dict[int, float] = {}
        self._withdrawn_until: dict[str, float] = {}

    def sent_at(self, beat: int | None) -> float:
        return self._beats_sent.get(beat or 0, -math.inf)

    def add_eviction(self, held: LocalLease, items: Ranges) -> None:
        # A gang restarts once, however many of its parts were running: see `_withdrawals`.
        if items and not held.rules.has_peers:
            lease, number = held.grant.lease, next(self._numbers)
            eviction = messages.Eviction(job=lease.job, token=lease.token, items=items, number=number)
            self._unacknowledged.append(eviction)

    def add_refusal(self, refusal: messages.Refusal) -> None:
        self._unacknowledged.append(refusal.model_copy(update={"number": next(self._numbers)}))

    def acknowledge(self, number: int) -> None:
        while self._unacknowledged and self._unacknowledged[0].number <= number:
            self._unacknowledged.popleft()

    def report(self, state: HeartbeatState, now: float) -> list[Publish]:
        """The messages that are due now."""
        outgoing: list[messages.FromMember] = []
        availability, offer, leases = state.availability, self._inventory.offer, self._leases
        if self.needs_introduction or availability != self._announced:
            self._announced = availability
            outgoing.append(messages.Busy(member=self._me, availability=availability))
        if self.needs_introduction or offer is not self._announced_offer:
            # The heartbeat brings the new devices' loads.
            self._announced_offer, leases.changed = offer, True
            outgoing.append(messages.Inventory(member=self._me, digest=offer.digest, offer=offer))
        due = now >= self.wake_at
        if self.needs_introduction or (due and self.item_times.changed):
            outgoing.append(messages.Perf(member=self._me, item_seconds=self.item_times.publish()))
        if due or leases.changed or (state.leaving and not leases.leases):
            outgoing.append(self._heartbeat(state, now))
        self.needs_introduction = leases.changed = False
        return [Publish(self._subjects.member(each.topic, self._me.name), each) for each in outgoing]

    def _heartbeat(self, state: HeartbeatState, now: float) -> messages.Heartbeat:
        self._beat += 1
        self.wake_at = now + self._timings.heartbeat
        self._beats_sent[self._beat] = now
        while self._beats_sent[oldest := next(iter(self._beats_sent))] < now - self._timings.lease:
            del self._beats_sent[oldest]
        refusals = [each for each in self._unacknowledged if isinstance(each, messages.Refusal)]
        evictions = [each for each in self._unacknowledged if isinstance(each, messages.Eviction)]
        return messages.Heartbeat(
            member=self._me,
            beat=self._beat,
            epoch=state.epoch,
            serial=state.serial,
            results_seq=state.results_seq,
            leases=self._leases.listed(),
            refusals=refusals,
            evictions=evictions + self._withdrawals(now),
            availability=state.availability,
            load=state.sensed.load,
            device_loads=self._inventory.loads,
            inventory=self._inventory.offer.digest,
            warm=state.sensed.warm,
            transfers=self.transfers,
            leaving=state.leaving,
        )

    def _withdrawals(self, now: float) -> list[messages.Eviction]:
        """The gang parts that this member has stopped or handed back of its own accord.

        Were one missed, the gang would be charged for its peers' failures. So each is repeated, until
        the leader has either heard a heartbeat without the part or lost this member.
        """
        parts, until = self._leases.withdrawn, self._withdrawn_until
        for lease in list(parts):
            if lease in self._leases.leases or lease not in until:
                until[lease] = now + self._timings.lost_after + self._timings.heartbeat
            elif until[lease] < now:
                del parts[lease], until[lease]
        return [
            messages.Eviction(
                job=each.job, token=each.token, items=each.items, gang=each.part and each.part.gang
            )
            for each in parts.values()
        ]


class ResultOutbox:
    """Queues result batches for the results stream, and retries an append that fails.

    One append is in flight at a time, so the last acknowledged sequence covers every earlier result.
    The queue is bounded by the leases held: the leader grants no more until these are stored.
    """

    def __init__(self) -> None:
        self.acknowledged = 0
        self.full: str | None = None
        self._batches: deque[ResultBatch] = deque()
        self._in_flight = False
        self._not_before = -math.inf

    @property
    def wake_at(self) -> float:
        return self._not_before if self._batches and not self._in_flight else math.inf

    def add(self, batch: ResultBatch) -> None:
        self._batches.append(batch)

    def next(self, now: float) -> list[StoreBatch]:
        if now < self.wake_at:
            return []
        self._in_flight = True
        return [StoreBatch(self._batches[0])]

    def stored(self, seq: int) -> ResultBatch:
        self.acknowledged, self.full, self._in_flight = seq, None, False
        return self._batches.popleft()

    def not_stored(self, event: NotStored, now: float) -> None:
        self.full, self._in_flight, self._not_before = event.full, False, now + _RETRY_SECONDS

    def drop(self, unwanted: Callable[[ResultBatch], bool]) -> list[ResultBatch]:
        """Removes and returns the unwanted batches. Call it only between appends."""
        dropped = [batch for batch in self._batches if unwanted(batch)]
        self._batches = deque(batch for batch in self._batches if not unwanted(batch))
        if not self._batches:
            self.full = None
        return dropped

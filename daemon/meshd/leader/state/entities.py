"""The leader's soft state: members, open jobs, and the leases, slots and gangs between them.

None of it is journalled; the next leader learns it from heartbeats. Anybody may read these fields. Each is
written by the one table that is named above it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from typing import TypeVar

from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.ledger import MemberRecord
from meshd.leader.state.lease_states import GangState, LeaseState
from meshd.scheduling.backlog import Age
from meshd.scheduling.capacity import Capacity
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.shares import Holdings
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Availability, Heartbeat, Holding, Incarnation, Inventory, Refusal
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.resources import Claim

Key = TypeVar("Key")
Row = TypeVar("Row")


class Table(Mapping[Key, Row]):
    """Others may read a table as a mapping. Only its own methods change it."""

    _rows: dict[Key, Row]

    def __getitem__(self, key: Key) -> Row:
        return self._rows[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def values(self) -> ValuesView[Row]:
        return self._rows.values()


@dataclass(eq=False)
class Lease:
    """Some items of a job, given to one member."""

    id: str
    job: OpenJob
    member: Member
    # The daemon that took it. While a lease is `EXPIRING`, its member's name can pass to another.
    holder: Incarnation

    # Written by LeaseTable.
    state: LeaseState
    # As it was granted or adopted, with the `waiting`, `ready` and `idle` of the last heartbeat.
    holding: Holding
    # The items that have no result yet. Empty only once it has `ENDED`.
    items: Ranges
    # When it came to the head of its slot.
    since: float

    # Written by OrderBook.
    # The orders that granted it. A heartbeat from before them says nothing about it.
    serial: int = 0

    @property
    def port(self) -> int | None:
        return self.holding.claim.port if self.holding.claim else None


@dataclass(eq=False)
class Slot:
    """One claim on a member. Its leases run one after another."""

    job: OpenJob
    claim: Claim

    # Written by LeaseTable.
    # Never empty. The first one runs.
    leases: list[Lease] = field(default_factory=list)

    @property
    def permanent(self) -> bool:
        """Whether it holds a replica. That never finishes, so nothing should wait for its slot."""
        return self.job.document.service


@dataclass(eq=False)
class Gang:
    """One start of an item on several members."""

    token: str
    items: Ranges
    size: int

    # Written by LeaseTable.
    state: GangState
    # By rank.
    parts: dict[int, Lease] = field(default_factory=dict)
    # Whether any part may have run. It still matters once the gang is broken.
    started: bool = False


@dataclass(frozen=True)
class Reservation:
    """What a member sets aside for a waiting job."""

    job: OpenJob
    claim: Claim


@dataclass(eq=False)
class Member:
    """A member of the fleet, up or down."""

    name: str
    record: MemberRecord

    # Written by MemberTable.
    heard_at: float
    # All that the filter reads, and none of the measurements.
    profile: MemberView
    # What `profile` was made of. It is far quicker to compare than to make.
    profile_source: object = None
    cached_view: MemberView | None = None
    inventory: Inventory | None = None
    heartbeat: Heartbeat | None = None
    availability: Availability = field(default_factory=Availability)
    item_seconds: dict[str, float] = field(default_factory=dict)
    # The number of the last refusal or eviction that has been taken in.
    last_notice: int = 0
    # Another daemon that claims this name, and when it was first heard.
    rival: tuple[Incarnation, float] | None = None

    # Written by LeaseTable.
    # The last heartbeat whose leases were believed. Until there is one, the member gets no work.
    reconciled: int | None = None
    # The leases that it was lost with. A grant that was on its way may reach it after it is back.
    lost_leases: set[str] = field(default_factory=set)
    # Those that have a slot, which is all but the `EXPIRING`.
    leases: dict[str, Lease] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    # Its use is the sum of its slots' claims.
    capacity: Capacity = field(default_factory=lambda: Capacity(0, 0))
    # Leases of jobs that have ended, by id. Their slots are in use until the member has stopped them.
    orphans: list[str] = field(default_factory=list)

    # Written by OrderBook.
    # Of the last orders that it was sent, and of those that had been sent at its last heartbeat.
    serial: int = 0
    serial_at_last_beat: int = 0

    # Written by JobQueue.
    reservation: Reservation | None = None

    @property
    def ports(self) -> range:
        first, last = self.inventory.offer.ports if self.inventory else (1, 1)
        return range(first, max(first, last) + 1)

    @property
    def view(self) -> MemberView:
        """Its profile with the latest measurements. Made late: most heartbeats are never looked at."""
        if self.cached_view is None:
            fields: dict[str, object] = {"item_seconds": self.item_seconds}
            if heartbeat := self.heartbeat:
                loads = heartbeat.device_loads
                present = ((each, loads.get(each.key)) for each in self.profile.devices)
                devices = [each.model_copy(update=vars(load)) if load else each for each, load in present]
                fields |= {**vars(heartbeat.load), "warm": heartbeat.warm, "devices": devices}
            self.cached_view = self.profile.model_copy(update=fields)
        return self.cached_view

    def view_with_claims(self, capacity: Capacity | None = None) -> MemberView:
        """Its view, with what its slots claim, or with what is claimed in `capacity`."""
        capacity = capacity or self.capacity
        replicas = [slot for slot in self.slots.values() if slot.permanent]
        on_device = Counter(each.key for slot in replicas for each in slot.claim.devices)
        devices = []
        for device in self.view.devices:
            vram, millis = capacity.vram[device.key], capacity.millis[device.key]
            claimed = {"claimed": vram, "claimed_millis": millis, "replicas": on_device[device.key]}
            devices.append(device.model_copy(update=claimed) if vram or millis else device)
        claims = {"cpus_claimed": capacity.used_millicpus / 1000, "memory_claimed": capacity.used_memory}
        return self.view.model_copy(update={"devices": devices, "replicas": len(replicas), **claims})

    def capacity_without(self, slots: Iterable[Slot]) -> Capacity:
        """What it would have once these slots had ended."""
        capacity = self.capacity.copy()
        for slot in slots:
            capacity.remove(slot.claim)
        return capacity


@dataclass
class QueueEntry:
    """A job's wait for its next slot."""

    # Written by JobQueue.
    since: float
    reserved: list[Member] = field(default_factory=list)
    # When the reservation may move to other members, and how long the next one stands.
    review_at: float = 0
    patience: float = 0
    # No one slot's end would let it start.
    outsized: bool = False
    # It has starved, and goes before the other jobs of its priority.
    overdue: bool = False


@dataclass(eq=False)
class OpenJob:
    """A job that has not ended. Each of its items is settled in `record`, in `pending`, or in a lease."""

    id: int
    token: str
    document: JobDocument
    record: JobRecord
    # It was admitted in an earlier epoch, so members may hold leases that this leader has not seen.
    inherited: bool

    # Written by EligibilityTable.
    scheduling_class: SchedulingClass
    # By member.
    refusals: dict[str, Refusal] = field(default_factory=dict)
    # No member can enter its `cwd`, which is optional.
    without_cwd: bool = False

    # Written by JobTable.
    # It is `no_overlap`, and the last leader's leases may not have run out yet.
    held_back: bool = False
    was_queued: bool = False
    # The open jobs that it comes after.
    blockers: set[int] = field(default_factory=set)

    # Written by LeaseTable.
    # The unsettled items that no lease holds.
    pending: Ranges = NOTHING
    started: bool = False
    leases: dict[str, Lease] = field(default_factory=dict)
    # Items that more than one lease may hold.
    contested: Ranges = NOTHING
    # By member, how many slots it has there.
    slots: Counter[str] = field(default_factory=Counter)
    # Its slots, with each gang counted once.
    running: int = 0
    gangs: dict[str, Gang] = field(default_factory=dict)
    changed_gangs: dict[str, Gang] = field(default_factory=dict)

    # Written by JobQueue.
    # Set while it waits for a slot.
    entry: QueueEntry | None = None
    held: Holdings = field(default_factory=Holdings)

    @property
    def owner(self) -> str | None:
        return self.record.owner

    @property
    def user(self) -> str:
        """Whose share of the fleet it counts in."""
        return self.document.user or ""

    @property
    def age(self) -> Age:
        """A later stage goes before the earlier ones, so that an item moves on as soon as it can."""
        return self.record.first_stage or self.id, -self.record.depth, self.id

    @property
    def eligible(self) -> set[str]:
        return self.scheduling_class.eligible

    @property
    def unattended(self) -> bool:
        return self.record.unattended_since is not None

    @property
    def at_cap(self) -> bool:
        cap = self.document.max_parallel
        return cap is not None and self.running >= cap

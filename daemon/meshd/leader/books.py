"""The leader's soft state: members, open jobs, and the leases, slots and gangs between them.

None of it is journalled. The next leader learns it from heartbeats.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from meshd.leader.durable.job_record import JobRecord
from meshd.leader.durable.ledger import MemberRecord
from meshd.scheduling.capacity import Capacity
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.lease_size import Pace
from meshd_protocol.claims import Claim
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Availability, Heartbeat, Holding, Incarnation, Inventory, Refusal
from meshd_protocol.placement import ModelSpec
from meshd_protocol.ranges import NOTHING, Ranges


@dataclass(eq=False)
class Lease:
    holding: Holding
    job: Job
    member: Member
    items: Ranges
    # The orders that granted it. A heartbeat from before them says nothing about it.
    serial: int = 0
    revoked: bool = False
    # Known only from the journal: its holder led the last epoch and has not been heard since.
    presumed: bool = False
    # A heartbeat has listed it, and `holding` has that heartbeat's `waiting` and `ready`.
    listed: bool = False
    # A part that has been told to start since a heartbeat last listed it.
    told: bool = False
    # When it came to the head of its slot.
    since: float = 0
    # A lost member's `no_overlap` lease is kept, and meanwhile its name can pass to another daemon.
    holder: Incarnation = field(init=False)
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.holder, self.id = self.member.record.incarnation, self.holding.id


@dataclass(eq=False)
class Slot:
    """One claim on a member. Its leases run one after another."""

    job: Job
    claim: Claim
    leases: list[Lease] = field(default_factory=list)


@dataclass(eq=False)
class Gang:
    """One start of an item on several members."""

    token: str
    items: Ranges
    size: int
    parts: dict[int, Lease] = field(default_factory=dict)
    started: bool = False
    # It has lost a part, so the others are being stopped.
    broken: bool = False
    # Its parts came from heartbeats, and it has not yet been seen whole.
    adopted: bool = False
    # An eviction or a loss has been counted against its item. Each counts once, however many parts it hit.
    interrupted: bool = False


@dataclass(frozen=True)
class Reservation:
    job: Job
    claim: Claim


@dataclass(eq=False)
class Member:
    record: MemberRecord
    heard: float
    standing: MemberView = field(init=False)
    signature: object = None
    inventory: Inventory | None = None
    heartbeat: Heartbeat | None = None
    availability: Availability = field(default_factory=Availability)
    item_seconds: dict[str, float] = field(default_factory=dict)
    # Heartbeats that name results which are not folded yet, each with the catch-up that covers it.
    deferred: list[tuple[Heartbeat, int]] = field(default_factory=list)
    # The last heartbeat that was believed.
    checked: Heartbeat | None = None
    # The last heartbeat whose leases were reconciled. Until there is one, the member gets no work.
    reconciled: int | None = None
    serial: int = 0
    serial_at_last_beat: int = 0
    # The number of the last refusal or eviction that has been taken in.
    news: int = 0
    leases: dict[str, Lease] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    room: Capacity = field(default_factory=lambda: Capacity(0, 0))
    reservation: Reservation | None = None
    # Leases of jobs that have ended. Their slots are in use until the member has stopped them.
    strays: list[str] = field(default_factory=list)
    # The `no_overlap` leases that it held when it was lost.
    kept: list[Lease] = field(default_factory=list)
    # When another daemon was first heard under this name.
    rival: tuple[Incarnation, float] | None = None
    # Made when it is read: most heartbeats are followed by another before anyone does.
    measured: MemberView | None = None
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.record.incarnation.name
        self.standing = MemberView(name=self.name)

    @property
    def ports(self) -> range:
        first, last = self.inventory.offer.ports if self.inventory else (1, 1)
        return range(first, max(first, last) + 1)

    def room_without(self, slots: Iterable[Slot]) -> Capacity:
        room = self.room.copy()
        for slot in slots:
            room.remove(slot.claim)
        return room

    @property
    def view(self) -> MemberView:
        """Its standing, with the latest measurements."""
        if self.measured is None:
            fields: dict[str, object] = {"item_seconds": self.item_seconds}
            if heartbeat := self.heartbeat:
                loads = heartbeat.device_loads
                devices = [
                    each.model_copy(update=vars(loads[each.key])) if each.key in loads else each
                    for each in self.standing.devices
                ]
                fields |= {**vars(heartbeat.load), "warm": heartbeat.warm, "devices": devices}
            self.measured = self.standing.model_copy(update=fields)
        return self.measured


@dataclass
class Suspicion:
    """A member's failures in one job since its last success there."""

    failed: int = 0
    redeemed: int = 0
    why: str = ""


@dataclass(frozen=True)
class Relapse:
    """How a replica last ended, and how many times in a row it has ended soon after its start."""

    member: str
    why: str
    streak: int


@dataclass
class Wait:
    """A job's wait for its next slot."""

    since: float
    reserved: list[Member] = field(default_factory=list)
    # When the reservation may move to other members, and how long the next one stands.
    review_at: float = 0
    patience: float = 0
    # No one slot's end would let it start.
    outsized: bool = False
    overdue: bool = False


@dataclass(eq=False)
class Job:
    record: JobRecord
    queue: Ranges
    shape: SchedulingClass
    # It was admitted in an earlier epoch, so members may hold leases that this leader has not seen.
    inherited: bool
    started: bool = False
    held_back: bool = False
    # The open jobs that it comes after.
    blockers: set[int] = field(default_factory=set)
    # Set while it is in the backlog.
    wait: Wait | None = None
    leases: dict[str, Lease] = field(default_factory=dict)
    # Items that more than one lease may hold.
    contested: Ranges = NOTHING
    slots: Counter[str] = field(default_factory=Counter)
    # Its slots, with each gang counted once.
    running: int = 0
    gangs: dict[str, Gang] = field(default_factory=dict)
    changed_gangs: dict[str, Gang] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    paces: dict[str, Pace] = field(default_factory=dict)
    # The last pace measured on any member.
    pace: Pace | None = None
    suspicions: dict[str, Suspicion] = field(default_factory=dict)
    relapses: dict[int, Relapse] = field(default_factory=dict)
    # Replicas in the queue whose back-off has not passed.
    resting: Ranges = NOTHING
    # Its model once that has figures, and the members that have been asked for them.
    model: ModelSpec | None = None
    asked: list[str] = field(default_factory=list)
    id: int = field(init=False)
    token: str = field(init=False)
    document: JobDocument = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.token = self.record.admitted.job, self.record.admitted.token
        self.document = self.record.document

    @property
    def eligible(self) -> set[str]:
        return self.shape.eligible

    @property
    def leasable(self) -> Ranges:
        return self.queue - self.resting if self.resting else self.queue

    @property
    def unattended(self) -> bool:
        return self.record.unattended_since is not None

    @property
    def at_cap(self) -> bool:
        cap = self.document.max_parallel
        return cap is not None and self.running >= cap

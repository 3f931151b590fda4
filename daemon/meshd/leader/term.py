"""Everything that a leader knows during one epoch: the ledger, and the soft state around it.

Soft state (leases, slots, load, speeds) is never journalled. The next leader learns it from heartbeats.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Literal

from meshd.effects import Log
from meshd.leader.events import Effect
from meshd.leader.job_record import JobRecord
from meshd.leader.ledger import Ledger, MemberRecord
from meshd.leader.timers import Timers
from meshd.leader.writer import Writer
from meshd.quotas import Quotas
from meshd.scheduling.backlog import Backlog
from meshd.scheduling.lease_size import Pace
from meshd.timings import Timings
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.journal import Change, Record
from meshd_protocol.messages import (
    Availability,
    Epoch,
    Grant,
    Heartbeat,
    Holding,
    Incarnation,
    Inventory,
    Refusal,
)
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.subjects import Subjects

# Replaying a message costs about as much as reading this many more bytes.
_MESSAGE_WEIGHT = 64 * 1024


def weight(size: int) -> int:
    """What a message of this size adds to the cost of a replay."""
    return _MESSAGE_WEIGHT + size


@dataclass(frozen=True)
class Setting:
    me: Incarnation
    subjects: Subjects
    timings: Timings
    quotas: Quotas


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
    # A lost member's `no_overlap` lease is kept, and meanwhile its name can pass to another daemon.
    holder: Incarnation = field(init=False)

    def __post_init__(self) -> None:
        self.holder = self.member.record.incarnation

    @property
    def id(self) -> str:
        return self.holding.id


@dataclass(eq=False)
class Slot:
    """One claim on a member's CPUs and memory. Its leases run one after another."""

    job: Job
    leases: list[Lease] = field(default_factory=list)


@dataclass
class Draft:
    """The orders that a member gets at the end of this event."""

    grants: list[Grant] = field(default_factory=list)
    specs: dict[str, bytes] = field(default_factory=dict)
    answers: int | None = None
    renew: list[str] = field(default_factory=list)
    resend_inventory: bool = False


@dataclass(eq=False)
class Member:
    record: MemberRecord
    view: MemberView
    heard: float
    inventory: Inventory | None = None
    heartbeat: Heartbeat | None = None
    availability: Availability = field(default_factory=Availability)
    item_seconds: dict[str, float] = field(default_factory=dict)
    # Heartbeats that name results which are not folded yet, each with the catch-up that covers it.
    deferred: list[tuple[Heartbeat, int]] = field(default_factory=list)
    checked_seq: int = 0
    # The last heartbeat whose leases were reconciled. Until there is one, the member gets no work.
    reconciled: int | None = None
    serial: int = 0
    serial_at_last_beat: int = 0
    leases: dict[str, Lease] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    used_millicpus: int = 0
    used_memory: int = 0
    # Leases of jobs that have ended. Their slots are in use until the member has stopped them.
    strays: list[str] = field(default_factory=list)
    # When another daemon was first heard under this name.
    rival: tuple[Incarnation, float] | None = None

    @property
    def name(self) -> str:
        return self.record.incarnation.name


@dataclass
class Suspicion:
    """A member's failures in one job since its last success there."""

    failed: int = 0
    redeemed: int = 0
    why: str = ""


@dataclass(eq=False)
class Job:
    record: JobRecord
    queue: Ranges
    # It was admitted in an earlier epoch, so members may hold leases that this leader has not seen.
    inherited: bool
    held_back: bool = False
    leases: dict[str, Lease] = field(default_factory=dict)
    # Items that more than one lease may hold.
    contested: Ranges = NOTHING
    slots: Counter[str] = field(default_factory=Counter)
    started: bool = False
    # Members that pass the filter, and those of them that are served: the idle ones, if there are any.
    able: set[str] = field(default_factory=set)
    eligible: set[str] = field(default_factory=set)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    paces: dict[str, Pace] = field(default_factory=dict)
    suspicions: dict[str, Suspicion] = field(default_factory=dict)
    reserved: str | None = None

    @property
    def id(self) -> int:
        return self.record.admitted.job

    @property
    def token(self) -> str:
        return self.record.admitted.token

    @property
    def document(self) -> JobDocument:
        return self.record.document


@dataclass(eq=False)
class Term:
    setting: Setting
    epoch: Epoch
    ledger: Ledger
    writer: Writer
    now: float
    clock_offset: float
    # The cost of replaying what has happened since the last snapshot.
    debt: int
    jobs: dict[int, Job] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    # Members that are up, the longest silent first.
    listening: OrderedDict[str, Member] = field(default_factory=OrderedDict)
    # Members whose leases have to be adopted before an inherited job is leased.
    awaited: set[str] = field(default_factory=set)
    backlog: Backlog = field(default_factory=Backlog)
    timers: Timers = field(default_factory=Timers)
    leases_granted: int = 0

    # What the current event has touched. Dicts, because the order has to be repeatable.
    changed_jobs: dict[int, Job] = field(default_factory=dict)
    repicked_jobs: dict[int, Job] = field(default_factory=dict)
    freed_members: set[str] = field(default_factory=set)
    drafts: dict[str, Draft] = field(default_factory=dict)
    hosting_grew: bool = False
    # Effects that follow from no record, and so need not wait for the journal.
    at_once: list[Effect] = field(default_factory=list)

    @property
    def clock(self) -> float:
        return self.now + self.clock_offset

    def record(self, change: Change) -> None:
        record = Record(at=self.ledger.results_seq, clock=self.clock, change=change)
        self.ledger.apply(record)
        self.debt += weight(self.writer.append(record))

    def emit(self, effect: Effect) -> None:
        self.writer.hold(effect)

    def log(self, level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
        self.emit(Log(level, event, fields))

    def draft(self, member: Member) -> Draft:
        return self.drafts.setdefault(member.name, Draft())

    def touch(self, job: Job) -> None:
        self.changed_jobs[job.id] = job

    def open_job(self, job_id: int, token: str) -> Job | None:
        job = self.jobs.get(job_id)
        return job if job and job.token == token else None

    def adopting(self, job: Job) -> bool:
        return job.inherited and bool(self.awaited)

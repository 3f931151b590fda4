"""Everything that a leader knows during one epoch: the ledger, and the soft state around it."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from meshd.base.effects import Log
from meshd.config.fleet import Quotas, Timings
from meshd.leader.books import Job, Member
from meshd.leader.durable.ledger import Ledger
from meshd.leader.durable.writer import Writer
from meshd.leader.events import Effect
from meshd.leader.leasing.ranking import Ranking
from meshd.leader.timers import Timers
from meshd.scheduling.backlog import Backlog, QueueKey
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.sizes import Sizes
from meshd_protocol.journal import Change, Record
from meshd_protocol.messages import Epoch, Grant, Incarnation
from meshd_protocol.subjects import Subjects

# Replaying a message costs about as much as reading this many more bytes.
_MESSAGE_WEIGHT = 64 * 1024
_RECENT_EVENTS = 100


def weight(size: int) -> int:
    """What a message of this size adds to the cost of a replay."""
    return _MESSAGE_WEIGHT + size


@dataclass(frozen=True)
class Setting:
    me: Incarnation
    subjects: Subjects
    timings: Timings
    quotas: Quotas


@dataclass
class Draft:
    """The orders that a member gets at the end of this event."""

    grants: list[Grant] = field(default_factory=list)
    specs: dict[str, bytes] = field(default_factory=dict)
    start: list[str] = field(default_factory=list)
    answers: int | None = None
    renew: list[str] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    resend_inventory: bool = False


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
    # By job id, the open jobs that come after it.
    dependents: dict[int, list[Job]] = field(default_factory=dict)
    # Open jobs with `no_overlap`, and with a deadline.
    exclusive_jobs: dict[int, Job] = field(default_factory=dict)
    timed_jobs: set[int] = field(default_factory=set)
    members: dict[str, Member] = field(default_factory=dict)
    # Members that are up, the longest silent first.
    listening: OrderedDict[str, Member] = field(default_factory=OrderedDict)
    joining: set[str] = field(default_factory=set)
    # Members whose leases have to be adopted before an inherited job is leased.
    awaited: set[str] = field(default_factory=set)
    shapes: dict[Hashable, SchedulingClass] = field(default_factory=dict)
    # Shapes with no job, oldest first. A few are kept for the next job like the last.
    spare_shapes: dict[Hashable, None] = field(default_factory=dict)
    sizes: Sizes = field(default_factory=Sizes)
    # By program, the members that it has failed on.
    marked: dict[str, set[str]] = field(default_factory=dict)
    backlog: Backlog[SchedulingClass] = field(default_factory=Backlog)
    reserved: set[str] = field(default_factory=set)
    ranking: Ranking = field(default_factory=Ranking)
    timers: Timers = field(default_factory=Timers)
    store_room: int = 2**61
    # Jobs whose results have been read since the last record of that.
    delivered: dict[int, None] = field(default_factory=dict)
    # Members whose last heartbeat listed a transfer.
    transferring: dict[str, Member] = field(default_factory=dict)
    leases_granted: int = 0
    slots_held: int = 0
    # Jobs and shapes whose picks are out of date, and when the picks published so far are paid for.
    repicked_jobs: dict[int, Job] = field(default_factory=dict)
    repicked_shapes: dict[SchedulingClass, None] = field(default_factory=dict)
    picks_paid_at: float = 0
    recent: deque[tuple[float, Log]] = field(default_factory=lambda: deque(maxlen=_RECENT_EVENTS))

    # What the current event has touched. Dicts, because the order has to be repeatable.
    changed_jobs: dict[int, Job] = field(default_factory=dict)
    freed_members: set[str] = field(default_factory=set)
    # A job in the backlog may be able to start, though no member was freed.
    stirred: bool = False
    # The backlog has a new shape, whose first job may need a reservation.
    unreviewed: bool = False
    drafts: dict[str, Draft] = field(default_factory=dict)
    hosting_grew: bool = False
    # Effects that follow from no record, and so need not wait for the journal.
    at_once: list[Effect] = field(default_factory=list)

    @property
    def clock(self) -> float:
        return self.now + self.clock_offset

    @property
    def job_bytes(self) -> int:
        """A job's quota."""
        chosen = self.setting.quotas.job_bytes
        return self.store_room if chosen is None else chosen

    def record(self, change: Change) -> None:
        record = Record(at=self.ledger.results_seq, clock=self.clock, change=change)
        self.ledger.apply(record)
        self.debt += weight(self.writer.append(record))

    def emit(self, effect: Effect) -> None:
        self.writer.hold(effect)

    def log(self, level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
        self.emit(entry := Log(level, event, fields))
        if level != "debug":
            self.recent.append((self.now, entry))

    def draft(self, member: Member) -> Draft:
        if member.name not in self.drafts:
            self.drafts[member.name] = Draft()
        return self.drafts[member.name]

    def touch(self, job: Job) -> None:
        self.changed_jobs[job.id] = job

    def open_job(self, job_id: int, token: str) -> Job | None:
        job = self.jobs.get(job_id)
        return job if job and job.token == token else None

    def adopting(self, job: Job) -> bool:
        return job.inherited and bool(self.awaited)

    def turn(self, job: Job) -> QueueKey:
        return self.backlog.turn(job.id, job.document.priority, job.document.user or "", self.now)

"""The jobs that wait for a slot, in order, and the members that are reserved for them."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

from meshd.leader.state.agenda import Agenda
from meshd.leader.state.entities import Member, OpenJob, QueueEntry, Reservation
from meshd.leader.state.jobs import JobTable
from meshd.leader.state.journal import Journal
from meshd.leader.state.people import PeopleTable
from meshd.scheduling.backlog import Backlog, QueueKey
from meshd.scheduling.capacity import Capacity
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.shares import Holdings
from meshd_protocol.journal import Usage
from meshd_protocol.resources import Claim

# A review of reservations visits every class. Beyond these, a new one waits for the next that is due.
_FEW_CLASSES = 16
_FIRST_PATIENCE = 5.0


class JobQueue:
    def __init__(self, journal: Journal, agenda: Agenda, jobs: JobTable, people: PeopleTable) -> None:
        self._journal = journal
        self._agenda = agenda
        self._jobs = jobs
        self._backlog = Backlog[SchedulingClass](journal.ledger.usage, journal.now)
        self._people = people
        self.reserved: set[str] = set()

    @property
    def classes(self) -> Collection[SchedulingClass]:
        """The classes that have a waiting job."""
        return self._backlog.kinds

    def in_order(self, wanted: Callable[[SchedulingClass], object]) -> Iterator[OpenJob]:
        """Yields the waiting jobs, and leaves a class out once it is not `wanted`."""
        return map(self._jobs.__getitem__, self._backlog.in_order(self._journal.now, wanted))

    def key(self, job: OpenJob) -> QueueKey:
        """Where the job stands, or would stand if it were waiting. Lower goes first."""
        return self._backlog.key(job.age, job.document.priority, job.user, self._journal.now)

    def add(self, job: OpenJob, retry_group: Hashable) -> None:
        """Queues a job, or moves it. `retry_group` is from its workload."""
        kind, document = job.scheduling_class, job.document
        # Results change a job all the time. Only retries, which choose among members, make that worth a look.
        if job.entry is None or job.record.retries:
            self._agenda.ask_for_dispatch()
        if job.entry is None:
            job.entry = QueueEntry(self._journal.now)
            # A reservation that turned away the others of its class may not bind this one.
            kind.may_fit |= self.reserved & job.eligible
        if kind not in self.classes and len(self.classes) < _FEW_CLASSES:
            self._agenda.ask_for_reservations()
        user, overdue = job.user, job.entry.overdue
        self._backlog.add(job.age, document.priority, user, kind, overdue=overdue, group=retry_group)

    def remove(self, job: OpenJob) -> None:
        if job.entry:
            self.unreserve(job.entry)
            job.entry = None
            self._backlog.discard(job.id)

    def set_overdue(self, job: OpenJob, retry_group: Hashable, *, overdue: bool) -> None:
        if (entry := job.entry) and entry.overdue != overdue:
            entry.overdue = overdue
            self.add(job, retry_group)

    def served(self, job: OpenJob, members: list[Member]) -> None:
        """Restarts the wait of a job that has just got a slot on each of these members, and wants more."""
        if entry := job.entry:
            if entry.overdue or len(members) > 1 or len(entry.reserved) > len(job.pending):
                self.unreserve(entry)
            for member in filter(entry.reserved.__contains__, members):
                entry.reserved.remove(member)
                self._free(member)
            entry.since, entry.patience = self._journal.now, 0

    def charge(self, job: OpenJob, claim: Claim, sign: int) -> None:
        """Counts a slot that begins (1) or ends (-1) in its user's share of the fleet."""
        change = Holdings.of([claim]) * sign
        job.held += change
        self._people.count(job.owner, change)
        self._backlog.charge(job.user, change.weight, self._journal.now)

    def standing(self, user: str) -> float:
        """What the user holds now, plus their average of late."""
        return self._backlog.standing(user, self._journal.now)

    def record_usage(self) -> None:
        """Journals the users' averages, so that the next leader's fair share goes on from them."""
        self._journal.record(Usage(averages=self._backlog.averages(self._journal.now)))

    def reserve(
        self, job: OpenJob, entry: QueueEntry, claims: Mapping[Member, Claim], *, outsized: bool
    ) -> None:
        """Replaces the job's reservation. A job that had one of these members loses all of its own."""
        self.unreserve(entry)
        for member, claim in claims.items():
            if member.reservation and (other := member.reservation.job.entry):
                self.unreserve(other)
            member.reservation = Reservation(job, claim)
            self.reserved.add(member.name)
        if claims:
            entry.reserved, entry.outsized = list(claims), outsized
            # Each move throws away some draining. Doubling makes sure that one of them lasts long enough.
            entry.patience = 2 * entry.patience or _FIRST_PATIENCE
            entry.review_at = self._journal.now + entry.patience

    def unreserve(self, entry: QueueEntry) -> None:
        for member in entry.reserved:
            self._free(member)
        entry.reserved, entry.outsized = [], False

    def binding_reservation(self, job: OpenJob, member: Member) -> Reservation | None:
        """The member's reservation, if it is for a job that goes before this one."""
        held = member.reservation
        if held and member.name in held.job.eligible and self.key(held.job) < self.key(job):
            return held
        return None

    def capacity_for(self, job: OpenJob, member: Member, capacity: Capacity | None = None) -> Capacity:
        """What the job may use of the member's capacity, or of `capacity`, beside any reservation."""
        capacity = capacity or member.capacity
        if member.reservation and (held := self.binding_reservation(job, member)):
            return capacity.setting_aside(held.claim, member.profile.devices)
        return capacity

    def _free(self, member: Member) -> None:
        member.reservation = None
        self.reserved.remove(member.name)
        self._agenda.ask_for_dispatch([member.name])

"""The open jobs, and which of them wait for which."""

from collections import Counter

from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.ledger import Ledger
from meshd.leader.state.agenda import Agenda
from meshd.leader.state.entities import OpenJob, Table
from meshd.leader.state.members import MemberTable
from meshd.scheduling.classes import SchedulingClass


class JobTable(Table[int, OpenJob]):
    """Every open job, by id."""

    def __init__(self, ledger: Ledger, agenda: Agenda, members: MemberTable) -> None:
        self._ledger = ledger
        self._agenda = agenda
        self._members = members
        self._rows: dict[int, OpenJob] = {}
        # By job id, the jobs that come after it.
        self._dependents: dict[int, list[OpenJob]] = {}
        self.no_overlap: dict[int, OpenJob] = {}
        self.preemptible: dict[int, OpenJob] = {}
        self.services: dict[int, OpenJob] = {}
        self.with_deadline: set[int] = set()
        self.by_owner: Counter[str | None] = Counter()

    def find(self, job_id: int, token: str | None = None) -> OpenJob | None:
        """The open job with this id. A member's message also gives the token, since an id can be reused."""
        job = self._rows.get(job_id)
        return job if job and token in (None, job.token) else None

    def is_open(self, job: OpenJob) -> bool:
        return self._rows.get(job.id) is job

    def adopting(self, job: OpenJob) -> bool:
        """Whether members may hold leases of the job that they have not reported to this leader yet."""
        return job.inherited and bool(self._members.awaited)

    def add(self, record: JobRecord, scheduling_class: SchedulingClass, *, inherited: bool) -> OpenJob:
        admitted, document = record.admitted, record.document
        job = self._rows[admitted.job] = OpenJob(
            admitted.job,
            admitted.token,
            document,
            record,
            inherited,
            scheduling_class,
            # A member that this leader cannot hear may still run items under the last leader's answer.
            held_back=inherited and document.no_overlap,
            pending=record.unsettled,
            started=bool(record.last_seq),
        )
        if document.deadline is not None:
            self.with_deadline.add(job.id)
        if document.no_overlap:
            self.no_overlap[job.id] = job
        if document.may_be_preempted:
            self.preemptible[job.id] = job
        if document.service:
            self.services[job.id] = job
        self.by_owner[job.owner] += 1
        return job

    def first_queued(self, job: OpenJob) -> bool:
        """Notes that the job is in the queue, and returns whether that is new."""
        first, job.was_queued = not job.was_queued, True
        return first

    def update(self, job: OpenJob) -> None:
        """Takes in a document that the ledger has changed."""
        job.document = job.record.document
        self._agenda.ask_for_review(job)

    def wake_followers(self, record: JobRecord) -> None:
        """Has the jobs that take this one's files look at it again."""
        if record.later_stages and (followers := self._ledger.followers(record)):
            self._agenda.ask_for_review(*filter(None, map(self._rows.get, followers)))
            self._agenda.ask_for_dispatch()

    def stop_holding_back(self, job: OpenJob) -> None:
        job.held_back = False
        self._agenda.ask_for_review(job)

    def block_on_dependencies(self, job: OpenJob) -> None:
        """Makes the job wait for the open jobs that it comes after. Those are older, so there is no cycle."""
        for record in filter(None, map(self._ledger.job, (*job.document.after, *job.document.after_any))):
            if not record.final and record.admitted.job not in job.blockers:
                job.blockers.add(record.admitted.job)
                self._dependents.setdefault(record.admitted.job, []).append(job)

    def remove(self, job: OpenJob) -> list[OpenJob]:
        """Takes out a job that has ended, and returns the open jobs that waited for it."""
        del self._rows[job.id]
        self.no_overlap.pop(job.id, None)
        self.preemptible.pop(job.id, None)
        self.services.pop(job.id, None)
        self.by_owner[job.owner] -= 1
        self.with_deadline.discard(job.id)
        dependents = list(filter(self.is_open, self._dependents.pop(job.id, ())))
        for dependent in dependents:
            dependent.blockers.remove(job.id)
        self._agenda.ask_for_review(job, *dependents)
        return dependents

"""What goes out on `<fleet>.events.<job>`: each change of state at once, and progress now and then."""

from itertools import islice

from meshd.leader.answers.status import state_of, status_fields
from meshd.leader.durable.job_record import JobRecord
from meshd.leader.events import Announce
from meshd.leader.term import Term
from meshd_protocol.job import JobState

PROGRESS_SECONDS = 1.0
# With more jobs than this making progress, each is heard from less often.
_MOST_AT_ONCE = 200


class Announcer:
    def __init__(self, term: Term) -> None:
        self._term = term
        # A new leader does not know whether an item of a job has started, so it first announces nothing.
        self._states: dict[int, JobState | None] = dict.fromkeys(term.jobs)
        self._counts: dict[int, tuple[int, int, int]] = {}
        # Dicts, for their order.
        self._changed: dict[int, JobRecord] = {}
        self._moved: dict[int, None] = {}
        self._progress_at = term.now

    def job_changed(self, job_id: int) -> None:
        record = self._term.ledger.job(job_id)
        # A lease that outlives its job can touch it again, and its ending is announced once.
        if record and record.admitted.job == job_id and record.ended_clock in (None, self._term.clock):
            self._changed[job_id] = record

    def announce(self) -> None:
        """Call it once the event's consequences are complete."""
        changed, self._changed = self._changed, {}
        for job_id, record in changed.items():
            job = self._term.jobs.get(job_id)
            state = state_of(record, job)
            if job and self._term.adopting(job) and not record.outcome:
                continue
            inherited = self._states.get(job_id, state) is None and not record.outcome
            if inherited or self._states.get(job_id) is state:
                self._moved[job_id] = None
            else:
                self._emit(record, changed_state=True)
            self._states[job_id] = state
            if record.final:
                for known in (self._states, self._counts, self._moved):
                    known.pop(job_id, None)

    def beat(self) -> None:
        term = self._term
        if term.now >= self._progress_at + PROGRESS_SECONDS:
            self._progress_at = term.now
            for job_id in list(islice(self._moved, _MOST_AT_ONCE)):
                del self._moved[job_id]
                if job := term.jobs.get(job_id):
                    self._emit(job.record, changed_state=False)

    def _emit(self, record: JobRecord, *, changed_state: bool) -> None:
        status, job = status_fields(self._term, record), record.admitted.job
        counts = status["succeeded"], status["failed"], status["running"]
        if changed_state or counts != self._counts.get(job, (0, 0, 0)):
            self._counts[job] = counts
            event = status | {"event": "state" if changed_state else "progress", "job": job}
            self._term.emit(Announce(event))

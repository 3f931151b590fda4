"""Decides how long an ended job is kept, and forgets it."""

from meshd.leader.handlers.objects import ObjectLifetime
from meshd.leader.log.job_record import JobRecord
from meshd.leader.state.agenda import Timer
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol.journal import Emptied, Fetched, Forgotten


class Retention:
    def __init__(self, state: LeaderState, objects: ObjectLifetime) -> None:
        self._state = state
        self._objects = objects
        # Jobs whose results have been read since the last record of that.
        self._delivered: dict[int, None] = {}

    def forget(self, record: JobRecord) -> None:
        self._state.journal.record(Forgotten(job=record.admitted.job))
        self._objects.collect(() if record.emptied else record.tokens, record.owns)

    def empty(self, record: JobRecord) -> None:
        """Deletes what an ended job has stored, and keeps its status."""
        if not record.emptied and not record.admitted.rejected:
            owned = record.owns
            self._state.journal.record(Emptied(job=record.admitted.job))
            self._objects.collect(record.tokens, owned)
            self.expire()

    def expire(self) -> None:
        """Forgets the jobs whose time has come, and sets a timer for the next."""
        state = self._state
        while oldest := state.ledger.next_to_expire(state.settings.quotas):
            clock, record = oldest
            if (due := state.journal.local_time(clock)) > state.now:
                state.timers.set(due, self.expire, Timer.RETENTION)
                return
            self.forget(record)

    def on_delivered(self, job_id: int) -> None:
        self._delivered[job_id] = None

    def record_deliveries(self) -> None:
        """Journals which jobs have been read to their end. Those need not last for the whole retention."""
        records, self._delivered = filter(None, map(self._state.ledger.finished.get, self._delivered)), {}
        if jobs := [each.admitted.job for each in records if each.unfetched == "records"]:
            self._state.journal.record(Fetched(jobs=jobs))
            self.expire()

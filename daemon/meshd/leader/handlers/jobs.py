"""An open job's course: from its admission, through its results, to its one final state."""

from dataclasses import dataclass
from functools import partial

from meshd.leader.handlers.folders import FolderChecker
from meshd.leader.handlers.objects import Retention
from meshd.leader.log.job_record import JobRecord
from meshd.leader.scheduler.dispatch import Scheduler
from meshd.leader.state.agenda import Timer
from meshd.leader.state.entities import OpenJob
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.state.lease_states import LeaseState
from meshd.leader.workloads.registry import Workloads
from meshd.scheduling.filter import Outlook, outlook
from meshd_protocol.answers import Attended
from meshd_protocol.job import JobState
from meshd_protocol.journal import Attendance, Dropped, Ended, Stopped
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch
from meshd_protocol.units import format_size

# An attached job's client reports this often within `client_silence`. The job is held one period early,
# since the leases that members hold already go on starting items for a moment.
_CLIENT_REPORTS = 10
_WAYS_OUT = (
    "; ship the folder with `--send .`, run in an empty one with `--scratch`, "
    "or have items run as you with `[run] as_submitter`"
)


@dataclass(eq=False)
class JobHandler:
    _state: LeaderState
    _workloads: Workloads
    _scheduler: Scheduler
    _retention: Retention
    _folders: FolderChecker

    def open_inherited(self) -> None:
        """Takes up the jobs that earlier leaders left open."""
        state = self._state
        for record in state.ledger.open.values():
            self.open(record, inherited=True)
        if state.members.awaited:
            # Every job is reviewed when the last member has reported. Until then most have nothing to do.
            changed = state.agenda.take_changed_jobs()
            state.agenda.ask_for_review(*(job for job in changed if job.started or job.record.outcome))

    def open(self, record: JobRecord, *, inherited: bool) -> OpenJob:
        """Takes up a job of the ledger: one that was just admitted, or one from an earlier epoch."""
        state, document, timings = self._state, record.document, self._state.settings.timings
        job = state.jobs.add(record, state.eligibility.class_for(document), inherited=inherited)
        state.eligibility.add(job)
        self._workloads.add(job)
        if document.deadline is not None:
            due = state.journal.local_time(record.admitted_clock + document.deadline)
            why = f"its deadline of {document.deadline:g} s passed"
            expire = partial(self.stop, job, JobState.EXPIRED, why)
            state.timers.set(due, expire, Timer.DEADLINE, job.id)
        if document.attached:
            self._watch_client(job)
        if job.held_back:
            due = state.now + timings.lease + timings.margin
            state.timers.set(due, partial(state.jobs.stop_holding_back, job), Timer.OVERLAP_HOLD, job.id)
        state.jobs.wake_followers(record)
        if not job.started:
            state.jobs.block_on_dependencies(job)
            for job_id in document.after:
                # A forgotten dependency was already checked when it ended.
                if (earlier := state.ledger.job(job_id)) and earlier.final:
                    self._cancel_unless_done(job, job_id, earlier)
        return job

    def on_result(self, seq: int, batch: ResultBatch | None) -> None:
        state = self._state
        folded = state.journal.fold(seq, batch)
        if batch is None or folded is None:
            return
        job = state.jobs[batch.job]
        state.leases.drop_settled(job, folded.settled)
        self._workloads[job].on_result(batch, folded, None if batch.saving else job.leases.get(batch.lease))
        where = {"job": job.id, "user": job.record.user, "member": batch.member}
        spent = folded.settled & batch.failed
        again = batch.failed & job.record.unsettled if not job.document.service else NOTHING
        for event, failed in (("an attempt failed", again), ("items failed", spent)):
            if failed:
                which = {"index": next(job.document.indexes.of(failed)), "count": len(failed)}
                state.journal.log(
                    "warning", event, **where, **which, attempt=batch.attempt, error=batch.error
                )
        if job.owner and (batch.saving or not (batch.blank or job.document.service)) and job.record.unsettled:
            self._stop_if_over_limit(job)
        if batch.saving and batch.error:
            state.journal.log("warning", "a checkpoint was not saved", **where, why=batch.error)
        if batch.member in state.members:
            state.agenda.ask_for_dispatch([batch.member])
        state.agenda.ask_for_review(job)

    def review(self, job: OpenJob) -> None:
        """Moves a job on after a change: to its end, or into or out of the queue."""
        record = job.record
        self._workloads[job].review()
        self._state.jobs.wake_followers(record)
        if record.earlier_stage and record.outcome is None:
            self._end_if_held_up(job)
        complete = (record.settled.bounds == (0, record.total) or not record.total) and not record.takes_items
        # A cancelled item still has its output and its checkpoint to store.
        complete = complete and not (record.dropped and self._is_stopping(job))
        if record.outcome is None and complete and not job.blockers and not _too_many_failures(job):
            self.end(job, JobState.DONE_WITH_FAILURES if record.failed else JobState.DONE)
            return
        if record.outcome is None and (reason := self._reason_to_fail(job)):
            self.stop(job, JobState.FAILED, reason)
        if record.outcome and not self._is_stopping(job):
            self.end(job, record.outcome, record.reason)
        else:
            self._scheduler.update_queue(job)
            if job.entry:
                self._folders.on_queued(job)

    def stop(
        self, job: OpenJob, outcome: JobState, reason: str | None = None, *, held_up: bool = False
    ) -> None:
        """Revokes the job's leases. It ends with `outcome` once its members have stopped them."""
        state = self._state
        if job.record.outcome is None:
            state.journal.record(Stopped(job=job.id, state=outcome, reason=reason, held_up=held_up))
            for lease in job.leases.values():
                state.leases.revoke(lease)
                # One that was revoked before may be waiting for room in the store.
                state.orders.notify(lease.member)
            state.agenda.ask_for_review(job)

    def drop(self, job: OpenJob, items: Ranges, why: str, *, held_up: bool = False) -> None:
        """Fails unsettled items without a run, and stops those of them that are running."""
        state = self._state
        state.journal.record(Dropped(job=job.id, items=items, why=why, held_up=held_up))
        state.leases.drop_settled(job, items)
        for lease in job.leases.values():
            if lease.items & items:
                state.leases.revoke(lease)
        state.agenda.ask_for_review(job)

    def end(self, job: OpenJob, outcome: JobState, reason: str | None = None) -> None:
        """Records the job's final state, and takes it out of every table."""
        state, record = self._state, job.record
        state.journal.record(Ended(job=job.id, state=outcome, reason=reason))
        for lease in list(job.leases.values()):
            state.leases.orphan(lease)
        self._workloads.remove(job)
        state.queue.remove(job)
        state.eligibility.remove(job)
        dependents = state.jobs.remove(job)
        state.jobs.wake_followers(record)
        for timer in (Timer.DEADLINE, Timer.OVERLAP_HOLD, Timer.CLIENT):
            state.timers.cancel(timer, job.id)
        counts = {"succeeded": len(record.settled) - len(record.failed), "failed": len(record.failed)}
        state.journal.log(
            "info", "job ended", job=job.id, user=record.user, state=outcome.value, **counts, reason=reason
        )
        for dependent in dependents:
            if not {job.id, *record.aliases}.isdisjoint(dependent.document.after):
                self._cancel_unless_done(dependent, job.id, record)
        self._retention.expire()

    def on_client(self, job_ids: list[int]) -> None:
        """Notes that the client of these attached jobs is there."""
        for job in map(self._by_id_or_alias, job_ids):
            if job and job.document.attached:
                self._note_client(job, present=True)

    def attended(self, job_ids: list[int]) -> Attended:
        """Tells that client when to report again, and which of the jobs have ended."""
        known = self._state.ledger.submissions_seq
        ended = [each for each in job_ids if each <= known and not self._by_id_or_alias(each)]
        return Attended(again_in=self._state.settings.timings.client_silence / _CLIENT_REPORTS, ended=ended)

    def _by_id_or_alias(self, job_id: int) -> OpenJob | None:
        return self._state.jobs.find(self._state.ledger.aliases.get(job_id, job_id))

    def _note_client(self, job: OpenJob, *, present: bool) -> None:
        """Holds an attached job while its client is silent. The client may be dead, or only asleep."""
        if present == job.unattended:
            self._state.journal.record(Attendance(job=job.id, present=present))
            event = "a job's client is back" if present else "a job's client is silent"
            self._state.journal.log("info", event, job=job.id)
            self._state.agenda.ask_for_review(job)
        self._watch_client(job)

    def _watch_client(self, job: OpenJob) -> None:
        """Sets the timer that holds the job or, if it is held already, cancels it."""
        state, timings, since = self._state, self._state.settings.timings, job.record.unattended_since
        if since is None:
            due = state.now + timings.client_silence * (1 - 1 / _CLIENT_REPORTS)
            action = partial(self._note_client, job, present=False)
            if job.document.terminal:
                action = partial(self.stop, job, JobState.CANCELLED, "its terminal's client went silent")
        else:
            due = state.journal.local_time(since + timings.client_patience)
            action = partial(self.stop, job, JobState.CANCELLED, "its client went silent and did not return")
        state.timers.set(due, action, Timer.CLIENT, job.id)

    def _stop_if_over_limit(self, job: OpenJob) -> None:
        """As under a disk quota, it is the job that goes on writing which fails."""
        if why := self._state.people.store_excess(job.owner):
            self.stop(job, JobState.FAILED, f"it stored results, and {why}")

    def _cancel_unless_done(self, job: OpenJob, earlier_id: int, earlier: JobRecord) -> None:
        if earlier.outcome is not JobState.DONE:
            why = f"it comes after job {earlier_id}, which ended {earlier.outcome}"
            self.stop(job, JobState.CANCELLED, why)

    def _end_if_held_up(self, job: OpenJob) -> None:
        """Gives up what an earlier stage has left undone, last of all. Until then a retry of it may come."""
        assert job.record.earlier_stage is not None
        earlier, earlier_id = self._state.ledger.earlier_stage(job.record), job.record.earlier_stage[0]
        if earlier is None:
            self.stop(job, JobState.FAILED, f"the files of job {earlier_id}, which it takes, are gone")
            return
        left, each = job.record.unsettled, job.document.after_each
        if (
            not (earlier.final and left)
            or earlier.outcome is JobState.DONE
            or (each and left & earlier.succeeded)
        ):
            return
        if each and earlier.outcome is JobState.DONE_WITH_FAILURES:
            self.drop(job, left, f"it did not succeed in job {earlier_id}", held_up=True)
        else:
            why = f"it comes after job {earlier_id}, which ended {earlier.outcome}"
            self.stop(job, JobState.CANCELLED, why, held_up=True)

    def _is_stopping(self, job: OpenJob) -> bool:
        # An expiring lease cannot be stopped from here, and its items will never be moved.
        running = any(lease.state is not LeaseState.EXPIRING for lease in job.leases.values())
        return running or self._state.jobs.adopting(job)

    def _reason_to_fail(self, job: OpenJob) -> str | None:
        state, record = self._state, job.record
        if _too_many_failures(job):
            limit = job.document.max_failures
            return f"{len(record.failed):,} items failed, more than max_failures ({limit:,})"
        if record.size > state.job_quota:
            quota = format_size(state.job_quota)
            return f"its results are over the quota of {quota} a job ([limits] job_bytes)"
        if reason := self._workloads[job].failure():
            return reason
        if job.scheduling_class.viable or not job.pending or not state.members.all_reported:
            return None
        barred = job.refusals or job.document.program_key in state.eligibility.marked
        return self._reason_if_stranded(job) if barred else None

    def _reason_if_stranded(self, job: OpenJob) -> str | None:
        """Decides about a job that refusals or marks have left with no member: wait, try again, or fail."""
        up, document, refusals = self._state.members.up, job.document, job.refusals
        closed = any(each.cwd for each in refusals.values())
        if closed and document.cwd_optional and not job.without_cwd:
            self._state.eligibility.drop_cwd(job)
            return None
        outlooks = {each: outlook(document, each.profile, refusals.get(name)) for name, each in up.items()}
        if sum(each is Outlook.WHEN_FREED for each in outlooks.values()) >= job.document.gang_size:
            return None
        # A member that has run its items is down. It may come back, where a marked one would burn attempts.
        if any(name not in up for name in job.record.by_member):
            return None
        if marked := [member for member, each in outlooks.items() if each is Outlook.WHEN_UNMARKED]:
            # Nobody else can, and the cause of the mark may have been mended since.
            for member in marked:
                self._state.eligibility.unmark(member, job.document.program_key)
            return None
        reason = self._workloads[job].shortfall() if job.refusals and not job.leases else None
        return reason + _WAYS_OUT if reason and closed else reason


def _too_many_failures(job: OpenJob) -> bool:
    limit = job.document.max_failures
    if limit is None:
        return False
    return len(job.record.failed) - sum(len(each.items) for each in job.record.dropped) > limit

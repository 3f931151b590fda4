"""The leader's state machine: an event and the time go in, effects come out.

The shell must deliver submissions and results in stream order, answer each effect that asks for an
answer exactly once, and drop the machine at `StepDown`.
"""

from meshd.base.effects import Publish
from meshd.leader import events
from meshd.leader.answers.requests import Requests, evict_when_due
from meshd.leader.books import Job
from meshd.leader.durable.compaction import LEAST_DEBT, SURVEY_SECONDS, Compaction
from meshd.leader.durable.ledger import Ledger
from meshd.leader.durable.writer import Writer
from meshd.leader.events import Effect, Event, Tail
from meshd.leader.jobs import attendance, lifecycle, models, services
from meshd.leader.jobs.announcer import Announcer
from meshd.leader.leasing import leases, reservation
from meshd.leader.leasing.dispatch import dispatch
from meshd.leader.leasing.orders import renew_exclusive_leases, send_orders
from meshd.leader.leasing.pick_feed import publish_picks
from meshd.leader.members import marks
from meshd.leader.members.roster import Roster
from meshd.leader.term import Setting, Term, weight
from meshd.leader.timers import Alarm, Key
from meshd.scheduling.score import natural
from meshd_protocol.job import JobState
from meshd_protocol.journal import Pulse
from meshd_protocol.messages import Beacon, Busy, Epoch, Heartbeat, Inventory, Perf, Sized

_SUCCESSORS = 8
# The fleet clock reaches the next leader only through a record. This much of it can be lost.
_CLOCK_SECONDS = 60.0
_CLOCK_SECONDS_WITH_DEADLINES = 1.0


class Leader:
    def __init__(
        self,
        setting: Setting,
        epoch: Epoch,
        ledger: Ledger,
        tail: Tail,
        now: float,
        *,
        silent_for: float = 0,
        debt: int = 0,
        least_debt: int = LEAST_DEBT,
    ) -> None:
        """`ledger` must hold every result that was stored before the epoch's first entry, `tail`."""
        writer = Writer(epoch, tail, setting.timings, now)
        self.term = term = Term(setting, epoch, ledger, writer, now, ledger.clock - now, debt)
        self._roster = Roster(term, silent_for)
        self._requests = Requests(term)
        self._compaction = Compaction(term, least_debt)
        for record in ledger.open.values():
            lifecycle.open_job(term, record, inherited=True)
        if term.awaited:
            # Every job is reviewed when the last member has reported. Until then most have nothing to do.
            term.changed_jobs = {
                at: job for at, job in term.jobs.items() if job.started or job.record.outcome
            }
        self._announcer = Announcer(term)
        for member in term.members.values():
            leases.presume(term, member)
            evict_when_due(term, member)
            for mark in member.record.marks.values():
                marks.set_alarm(term, mark)
        term.timers.set(now, Alarm.BEACON)
        term.timers.set(now, Alarm.RETENTION)
        term.timers.set(now + setting.timings.lease, Alarm.SURVEY)

    @property
    def wake_at(self) -> float:
        return min(self.term.timers.next, self.term.writer.wake_at)

    def handle(self, event: Event, now: float) -> list[Effect]:
        term = self.term
        term.now = now
        self._react(event)
        while key := term.timers.pop_due(now):
            self._ring(key)
        self._settle()
        self._announcer.announce()
        # A new job's picks wait for its append in any case, so they are left to the next event.
        if not isinstance(event, events.Submitted):
            publish_picks(term)
        effects, term.at_once = [*term.at_once, *term.writer.effects(now)], []
        return [*effects, *self._compaction.snapshot_if_due()]

    def beacon(self, *, resigned: bool = False) -> Publish:
        term, me = self.term, self.term.setting.me
        electable = (
            name
            for name, member in term.listening.items()
            if name != me.name and member.inventory and member.inventory.offer.electable
        )
        successors = sorted(electable, key=natural)[:_SUCCESSORS]
        beacon = Beacon(epoch=term.epoch, leader=me, sent=term.now, successors=successors, resigned=resigned)
        return Publish(term.setting.subjects.leader, beacon)

    def _react(self, event: Event) -> None:
        term = self.term
        match event:
            case Heartbeat():
                marks.hear_refusals(term, event)
                self._roster.heartbeat(event)
            case events.ResultRead():
                lifecycle.fold(term, event.seq, event.batch)
                self._roster.deferral.folded()
            case events.Appended():
                term.writer.appended(event.stored, term.now)
            case events.Inspected():
                term.writer.inspected(event.tail, term.now)
            case events.Asked():
                self._requests.ask(event)
            case events.Submitted():
                lifecycle.admit(term, event.admitted)
                self._announcer.job_changed(event.admitted.job)
                term.debt += weight(event.size)
            case Beacon() if event.epoch == term.epoch:
                self._roster.echo(event.sent)
            case Beacon():
                term.writer.confirm()
            case Busy() | Inventory() | Perf():
                self._roster.report(event)
            case _:
                self._react_to_rarer(event)

    def _react_to_rarer(self, event: Event) -> None:
        match event:
            case Sized():
                models.hear_size(self.term, event)
            case events.SnapshotsLost():
                self._compaction.snapshots_lost()
            case events.StoreSized():
                self.term.store_room = event.largest
            case events.Delivered():
                self.term.delivered[event.job] = None
            case events.CaughtUp():
                self._roster.deferral.caught_up()
            case events.SnapshotSaved():
                self._compaction.saved(event)
            case events.Surveyed():
                self._compaction.surveyed(event)

    def _ring(self, key: Key) -> None:
        term = self.term
        alarm, number, name, detail = key
        match alarm:
            case Alarm.BEACON:
                self._beat()
            case Alarm.DEADLINE:
                job = term.jobs[number]
                lifecycle.stop(
                    term, job, JobState.EXPIRED, f"its deadline of {job.document.deadline:g} s passed"
                )
            case Alarm.OVERLAP_HOLD:
                term.jobs[number].held_back = False
                term.touch(term.jobs[number])
            case Alarm.LEASE_EXPIRY:
                lease = term.jobs[number].leases.get(name) if number in term.jobs else None
                if lease and lease.id not in lease.member.leases:
                    leases.release(term, lease)
            case Alarm.MARK:
                marks.unmark(term, term.members[name], detail)
            case Alarm.EVICT:
                evict_when_due(term, term.members[name])
            case Alarm.RETENTION:
                lifecycle.expire_finished(term)
            case Alarm.SURVEY:
                term.at_once.append(events.Survey())
                term.timers.set(term.now + SURVEY_SECONDS, Alarm.SURVEY)
            case Alarm.WAITER:
                self._requests.unpark(number)
            case _:
                self._ring_for_scheduling(alarm, term.jobs.get(number), name)

    def _ring_for_scheduling(self, alarm: Alarm, job: Job | None, name: str) -> None:
        term = self.term
        match alarm:
            case Alarm.DISPATCH:
                term.stirred = True
            case Alarm.RESERVE:
                term.unreviewed = True
            case Alarm.REST if job:
                services.rested(term, job, int(name))
            case Alarm.SIZING if job:
                term.touch(job)
            case Alarm.REFUSAL if job:
                marks.forget_refusal(term, job, name)
            case Alarm.CLIENT if job and job.unattended:
                lifecycle.stop(term, job, JobState.CANCELLED, "its client went silent and did not return")
            case Alarm.CLIENT if job:
                attendance.note(term, job, present=False)

    def _beat(self) -> None:
        term = self.term
        # A beacon does not wait for the journal: a JetStream election is no reason for a takeover.
        term.at_once.append(self.beacon())
        term.timers.set(term.now + term.setting.timings.beacon, Alarm.BEACON)
        renew_exclusive_leases(term)
        self._announcer.beat()
        lifecycle.note_fetched(term)
        unsaved = term.clock - term.ledger.clock
        if unsaved >= _CLOCK_SECONDS or (unsaved >= _CLOCK_SECONDS_WITH_DEADLINES and self._has_deadlines()):
            term.record(Pulse())

    def _has_deadlines(self) -> bool:
        term = self.term
        draining = any(member.record.evict_at and member.leases for member in term.listening.values())
        return draining or bool(term.timed_jobs)

    def _settle(self) -> None:
        """Works out everything that follows from the event, then says it."""
        term = self.term
        while term.changed_jobs or term.freed_members or term.stirred or term.unreviewed:
            while term.changed_jobs:
                changed, term.changed_jobs = term.changed_jobs, {}
                for job_id, job in changed.items():
                    if term.jobs.get(job_id) is job:
                        lifecycle.review(term, job)
                    self._requests.job_changed(job_id)
                    self._announcer.job_changed(job_id)
            if term.timers.is_set(Alarm.DISPATCH):
                break
            if term.freed_members or term.stirred:
                dispatch(term)
            elif term.unreviewed:
                reservation.review(term)
        send_orders(term)
        self._requests.answer()

"""The leader's state machine: an event and the time go in, and effects come out.

Each event is handled in two steps. A handler changes the tables, which note on the agenda what that may
affect. `_settle` then works the agenda off: it reviews the changed jobs, grants leases, and sends the orders.
"""

from meshd.base.effects import Publish, Tick
from meshd.leader import events
from meshd.leader.events import Effect, Event
from meshd.leader.handlers.admission import Admission
from meshd.leader.handlers.appends import AppendHandler
from meshd.leader.handlers.backups import BackupHolds
from meshd.leader.handlers.folders import FolderChecker
from meshd.leader.handlers.jobs import JobHandler
from meshd.leader.handlers.logins import LoginKeeper
from meshd.leader.handlers.members import MemberHandler
from meshd.leader.handlers.membership import MembershipHandler
from meshd.leader.handlers.objects import ObjectLifetime, Retention
from meshd.leader.handlers.people import PeopleHandler
from meshd.leader.handlers.procedures import Procedure, Procedures, Until
from meshd.leader.handlers.requests import RequestHandler
from meshd.leader.handlers.services import ServiceDirectory
from meshd.leader.handlers.sizing import ModelSizer
from meshd.leader.handlers.snapshots import Snapshots
from meshd.leader.handlers.status import Announcer, StatusReader
from meshd.leader.log.writer import Append, Inspect, JournalTail, StepDown
from meshd.leader.scheduler.dispatch import Scheduler, review_reservations
from meshd.leader.scheduler.picks import PickPublisher
from meshd.leader.state.agenda import Timer
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.registry import Workloads
from meshd.scheduling.score import natural
from meshd_protocol.journal import Pulse
from meshd_protocol.messages import Beacon, Busy, FolderAnswer, Heartbeat, Inventory, LoginsHeld, Perf, Sized

_MAX_SUCCESSORS = 8
# The fleet clock and the users' shares reach the next leader only through records. This much can be lost.
_USAGE_SECONDS = 60.0
_CLOCK_SECONDS_WITH_DEADLINES = 1.0


class Leader:
    def __init__(self, state: LeaderState) -> None:
        """The state's ledger must hold every result that was stored before the epoch's first entry."""
        self.state = state
        self.workloads = workloads = Workloads(state)
        self.reader = reader = StatusReader(state, workloads)
        self._procedures = procedures = Procedures(state)
        self._scheduler = Scheduler(state, workloads)
        self._picks = PickPublisher(state)
        backups = BackupHolds(state, procedures)
        self._objects = objects = ObjectLifetime(state, procedures, backups)
        self._snapshots = Snapshots(state, procedures, objects, backups)
        self._retention = retention = Retention(state, objects)
        self._sizer = ModelSizer(state, workloads)
        self._folders = FolderChecker(state, procedures)
        self._jobs = jobs = JobHandler(state, workloads, self._scheduler, retention, self._folders)
        self._logins = LoginKeeper(state)
        jobs.open_inherited()
        self._members = MemberHandler(state, workloads, objects)
        self._announcer = Announcer(state, reader)
        self._admission = Admission(state, procedures, jobs, objects, retention, reader, self._announcer)
        self._requests = RequestHandler(
            state,
            procedures,
            jobs,
            self._members,
            self._admission,
            objects,
            retention,
            self._sizer,
            reader,
            PeopleHandler(state, jobs, self._logins),
            AppendHandler(state, objects, self._snapshots),
            ServiceDirectory(state, workloads, reader),
            MembershipHandler(state, self._logins),
            backups,
        )
        self._usage_at = state.now + _USAGE_SECONDS
        state.timers.set(state.now, self._beat, Timer.BEACON)
        state.timers.set(state.now, retention.expire, Timer.RETENTION)
        procedures.start(self._await_adoption())

    @property
    def wake_at(self) -> float:
        return min(self.state.timers.next, self.state.journal.writer.wake_at)

    def handle(self, event: Event, now: float) -> list[Effect]:
        """Submissions and results must come in stream order. No event may follow a `StepDown`."""
        journal = self.state.journal
        journal.advance(now)
        if isinstance(event, events.Report):
            self._on_report(event)
        elif not isinstance(event, Tick):
            self._on_event(event)
        self.state.timers.ring(now)
        self._settle()
        self._announcer.announce_states()
        # A new job's picks wait for its append in any case, so they are left to the next event.
        if not isinstance(event, events.SubmissionRead):
            self._picks.publish()
        effects = [*journal.take_immediate(), *journal.writer.effects(now)]
        # Last, since a snapshot has to name the entry that the writer has just made.
        self._snapshots.save_if_due()
        return effects + journal.take_immediate()

    def _on_report(self, report: events.Report) -> None:
        match report:
            case Heartbeat():
                self._members.on_heartbeat(report)
            case Beacon() if report.epoch == self.state.epoch:
                self._members.on_echo(report.sent)
            case Beacon():
                self.state.journal.writer.confirm()
            case Busy() | Inventory() | Perf():
                self._members.on_report(report)
            case Sized():
                self._sizer.on_sized(report)
            case FolderAnswer():
                self._folders.on_answer(report)
            case LoginsHeld():
                self._logins.on_logins_held(report)

    def _on_event(self, event: Event) -> None:
        match event:
            case events.ResultRead():
                self._jobs.on_result(event.seq, event.batch)
                self._members.deferred.on_result()
            case events.Completed():
                self._on_completed(event)
            case events.Asked():
                self._requests.on_request(event)
            case events.SubmissionRead():
                self._admission.on_submission(event)
            case events.UploadEnded():
                self._objects.on_upload_ended(event)
            case events.Delivered():
                self._retention.on_delivered(event.job)
            case events.StoreSized():
                self.state.set_store_room(event.room)
            case events.SnapshotsLost():
                self._snapshots.on_lost()
            case events.ReplicaElected():
                self._objects.sweep_soon()
            case events.Resign():
                self._procedures.start(self._resign(event.within))

    def _on_completed(self, event: events.Completed) -> None:
        writer, result = self.state.journal.writer, event.result
        match event.operation:
            case Append():
                writer.appended(result is True, self.state.now)
            case Inspect():
                writer.inspected(result if isinstance(result, JournalTail) else None, self.state.now)
            case events.CatchUpResults():
                self._members.deferred.on_caught_up()
            case _:
                self._procedures.on_completed(event)

    def _settle(self) -> None:
        """Works out everything that follows from the event, then tells members and clients."""
        state, agenda = self.state, self.state.agenda
        while True:
            if agenda.needs_review:
                for job in agenda.take_changed_jobs():
                    if state.jobs.is_open(job):
                        self._jobs.review(job)
                    self._requests.on_job_changed(job.id)
                    self._announcer.on_job_changed(job.id)
            elif agenda.needs_dispatch and not self._scheduler.pausing:
                self._scheduler.dispatch()
            elif not self._scheduler.pausing and agenda.take_reservations():
                review_reservations(state, self.workloads)
            elif not self._procedures.resume_ready():
                break
        state.leases.journal_own_leases()
        state.orders.send()
        self._requests.answer_due()

    def _beat(self) -> None:
        """Sends a beacon, and does the chores that share its period."""
        state = self.state
        # A beacon does not wait for the journal: a JetStream election is no reason for a takeover.
        state.journal.emit_now(self._beacon())
        state.timers.set(state.now + state.settings.timings.beacon, self._beat, Timer.BEACON)
        self._members.renew_no_overlap_leases()
        self._announcer.announce_progress()
        self._retention.record_deliveries()
        if state.now >= self._usage_at:
            self._usage_at = state.now + _USAGE_SECONDS
            state.queue.record_usage()
        elif (
            state.journal.clock - state.ledger.clock >= _CLOCK_SECONDS_WITH_DEADLINES
            and self._has_deadlines()
        ):
            state.journal.record(Pulse())

    def _has_deadlines(self) -> bool:
        draining = any(member.record.evict_at and member.leases for member in self.state.members.up.values())
        return draining or bool(self.state.jobs.with_deadline)

    def _beacon(self, *, resigned: bool = False) -> Publish:
        state, me = self.state, self.state.settings.me
        others = (member for name, member in state.members.up.items() if name != me.name)
        electable = (each.name for each in others if each.inventory and each.inventory.offer.electable)
        order = sorted(electable, key=natural)[:_MAX_SUCCESSORS]
        beacon = Beacon(epoch=state.epoch, leader=me, sent=state.now, successors=order, resigned=resigned)
        return Publish(state.settings.subjects.leader, beacon)

    def _await_adoption(self) -> Procedure[None]:
        yield Until(lambda: not self.state.members.awaited, self.state.settings.timings.lost_after)
        self.state.journal.emit_now(events.AdoptionOver())

    def _resign(self, within: float) -> Procedure[None]:
        """Waits for the journal to hold this daemon's own leaving, then invites a successor."""
        state, journal = self.state, self.state.journal
        yield Until(lambda: state.settings.me.name not in state.members.up and journal.writer.settled, within)
        # If it can, it goes after the replies and orders that the journal has just released.
        emit = journal.emit if journal.writer.settled else journal.emit_now
        emit(self._beacon(resigned=True))
        emit(StepDown(None))

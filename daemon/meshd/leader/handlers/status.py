"""Describes jobs and members in the words of the API, and announces each job's changes."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any, get_args

from meshd.leader.events import Announce
from meshd.leader.handlers.access import public_event, public_status
from meshd.leader.log.job_record import JobRecord
from meshd.leader.scheduler.picks import picks_for
from meshd.leader.state.entities import Member, OpenJob, Slot
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.registry import Workloads
from meshd.scheduling.shares import Holdings
from meshd_protocol import answers
from meshd_protocol.api import FindRequest
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.fleet import Holder, MemberView
from meshd_protocol.history import JobUse, claim_advice
from meshd_protocol.job import JobState
from meshd_protocol.messages import Doing, Transfer
from meshd_protocol.ranges import Ranges
from meshd_protocol.resources import WHOLE, Claim

PROGRESS_SECONDS = 1.0
# With more jobs than this making progress, each is heard from less often.
_MAX_ANNOUNCED = 200
_MAX_FIELD_LENGTH = 200
_MAX_NAMED = 4
_STORE_FULL = (
    "the objects stream is full, so members hold its files, outputs or checkpoints; forget some jobs"
)


@dataclass(frozen=True)
class FleetFigures:
    epoch: int
    jobs: Counter[JobState]
    # Of the open jobs: unfinished, succeeded and failed.
    items: dict[str, int]
    members: list[MemberView]


@dataclass(eq=False)
class StatusReader:
    """Reads the state and changes nothing."""

    _state: LeaderState
    _workloads: Workloads

    def status(self, record: JobRecord) -> answers.JobStatus:
        return answers.JobStatus(**self.status_fields(record))

    def status_for(self, caller: str | None, record: JobRecord) -> dict[str, Any]:
        fields = self.status_fields(record)
        return fields if self._state.people.may_read(caller, record) else public_status(fields)

    def status_fields(self, record: JobRecord) -> dict[str, Any]:
        """A `JobStatus` as it is sent, without the cost of a model."""
        state, admitted = self._state, record.admitted
        job = state.jobs.find(admitted.job)
        document = record.document if admitted.spec else None
        unsettled = record.total - len(record.settled)
        # A slot runs one item at a time; the rest of its leases are queued like any other items.
        running = min(job.running, unsettled) if job else 0
        transfers = self._transfers(job) if job and state.members.transferring else []
        held = _STORE_FULL if any(each.waits_for_room for each in transfers) else None
        held = held or next((str(each) for each in transfers if each.doing == "preparing"), None)
        until = state.journal.clock if record.ended_clock is None else record.ended_clock
        return {
            "id": admitted.job,
            "state": state_of(record, job),
            "reason": record.reason or held or (self._obstacle(job) if job else None),
            "name": document.name if document else None,
            "user": record.user,
            "program": document.label if document else None,
            "priority": document.priority if document else 0,
            "max_parallel": document.max_parallel if document else None,
            "held": record.hold is not None and not record.outcome,
            "submitted_at": admitted.submitted_at,
            "total": record.total,
            "succeeded": len(record.settled) - len(record.failed),
            "failed": len(record.failed),
            "running": running,
            "queued": 0 if record.outcome else unsettled - running,
            "by_member": record.credits,
            "cpus": job.held.millicpus / 1000 if job else 0,
            "gpus": job.held.device_millis / WHOLE if job else 0,
            "retry_of": admitted.retry_of,
            "inherited": sum(record.inherited.values()),
            "transfers": [each.model_dump() for each in transfers],
            "warning": _unsaved_checkpoint(record, *record.unsaved) if record.unsaved else admitted.warning,
            "service": bool(document and document.service),
            "open": record.takes_items,
            "seconds": until - record.admitted_clock,
            "use": _use(record) if record.used[0] else None,
        }

    def find(self, request: FindRequest, caller: str | None) -> dict[str, Any]:
        for record in self._state.ledger.named(request.name):
            if caller in record.readers if caller else record.user in (request.user, None):
                return self.status_fields(record)
        raise MeshdError(
            ErrorCode.UNKNOWN_JOB, f"you have no job named {request.name!r}; `meshd jobs` lists them"
        )

    def explain(self, record: JobRecord) -> answers.Explanation:
        status = self.status(record)
        job = self._state.jobs.find(status.id)
        refusals = job.refusals if job else {}
        return answers.Explanation(
            job=status.id,
            state=status.state,
            reason=(self._why_waiting(job) if job else None) or status.reason,
            picks=picks_for(self._state, record.document, refusals) if record.admitted.spec else [],
            candidates=self._workloads[job].candidates() if job else [],
        )

    def events(self, caller: str | None) -> answers.FleetEvents:
        events = []
        for at, log in self._state.journal.recent:
            given = {name: value for name, value in log.fields.items() if value is not None}
            if not self._may_see(caller, given):
                given = public_event(given)
            cut = {name: text[:_MAX_FIELD_LENGTH] for name, text in given.items() if isinstance(text, str)}
            age = self._state.now - at
            events.append(answers.FleetEvent(age=age, level=log.level, event=log.event, fields=given | cut))
        return answers.FleetEvents(events=events)

    def figures(self) -> FleetFigures:
        state = self._state
        jobs = Counter(state_of(job.record, job) for job in state.jobs.values())
        jobs.update(each.state for each in state.ledger.ended())
        records = state.ledger.open.values()
        settled = sum(len(each.settled) for each in records)
        failed = sum(len(each.failed) for each in records)
        unfinished = sum(each.total for each in records) - settled
        items = {"unfinished": unfinished, "succeeded": settled - failed, "failed": failed}
        return FleetFigures(state.epoch.number, jobs, items, list(map(describe, state.members.values())))

    def _may_see(self, caller: str | None, event: dict[str, object]) -> bool:
        job, people = event.get("job"), self._state.people
        record = self._state.ledger.job(job) if isinstance(job, int) else None
        return people.may_read(caller, record) if record else people.is_admin(caller)

    def _obstacle(self, job: OpenJob) -> str | None:
        """What keeps an open job waiting, other than its turn."""
        if job.record.outcome or self._state.members.awaited:
            return None
        if hold := job.record.hold:
            return (
                f"{hold.by} has held it" if hold.by else "it is held, and starts no item until it is released"
            )
        if job.held_back and job.pending:
            return "no_overlap: the leases of the last leader have to run out first"
        if job.unattended:
            return "its client is silent, so no item starts until it returns; or cancel the job, and retry it"
        if job.blockers:
            more = f" and {len(job.blockers) - 1:,} more" if len(job.blockers) > 1 else ""
            return f"it comes after job {min(job.blockers)}{more}"
        if job.document.gather and not job.started and not self._workloads[job].leasable:
            return f"it comes after job {job.document.gather}"
        return self._workloads[job].obstacle()

    def _why_waiting(self, job: OpenJob) -> str | None:
        """Unlike a status's reason, this includes the ordinary wait for a turn."""
        if job.record.takes_items and not job.record.unsettled:
            return "it is open, and waits for more items"
        if job.record.outcome or not job.pending:
            return None
        if obstacle := self._obstacle(job):
            return obstacle
        if self._state.jobs.adopting(job):
            return "a new leader is waiting for the members to report their leases"
        if job.record.earlier_stage and not self._workloads[job].leasable:
            return f"its items wait for those of job {job.record.earlier_stage[0]}"
        if job.at_cap:
            return f"max_parallel allows {job.document.max_parallel} at a time"
        if limit := self._workloads[job].over_limit():
            return f"{limit}, and holds {self._state.people.held(job.owner)}"
        if job.entry and (names := [member.name for member in job.entry.reserved]):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            reserved = f"it has reserved {', '.join(names[:3])}{more}, and starts there when enough is free"
            return reserved + self._holders(job)
        return self._workloads[job].why_full() + self._holders(job)

    def _holders(self, job: OpenJob) -> str:
        """Names the users who hold the most of the members that the job waits for, and their jobs."""
        slots: dict[str, list[Slot]] = {}
        for name in job.eligible:
            for slot in self._state.members[name].slots.values():
                if slot.job.user:
                    slots.setdefault(slot.job.user, []).append(slot)
        held = {user: Holdings.of(slot.claim for slot in own) for user, own in slots.items()}
        wants_devices = bool(job.document.slot_needs.device_count)
        order = sorted(
            held, key=lambda user: (-held[user].device_millis * wants_devices, -held[user].weight, user)
        )
        parts = []
        for user in order[:_MAX_NAMED]:
            ids = sorted({slot.job.id for slot in slots[user]})
            named = ", ".join(map(str, ids[:_MAX_NAMED])) + (", ..." if len(ids) > _MAX_NAMED else "")
            parts.append(f"; {user} holds {held[user]} (job{'s' if len(ids) > 1 else ''} {named})")
        return "".join(parts)

    def _transfers(self, job: OpenJob) -> list[Transfer]:
        """Adds up the job's transfers of each kind, over all members."""
        heartbeats = (member.heartbeat for member in self._state.members.transferring.values())
        every = [each for beat in heartbeats if beat for each in beat.transfers if each.job == job.id]
        return [
            Transfer(
                job=job.id,
                doing=doing,
                done=sum(each.done for each in alike),
                size=sum(each.size for each in alike),
                waits_for_room=any(each.waits_for_room for each in alike),
            )
            for doing in get_args(Doing)
            if (alike := [each for each in every if each.doing == doing])
        ]


def state_of(record: JobRecord, job: OpenJob | None) -> JobState:
    if job is None:
        return record.outcome or JobState.FAILED
    if record.outcome:
        return JobState.CANCELLING
    return JobState.RUNNING if job.started else JobState.WAITING


def describe(member: Member) -> MemberView:
    """A member as `meshd members` shows it. Its slots are unknown until its leases have been adopted."""
    known = member.reconciled is not None or not member.record.up
    slots = len(member.slots) + len(member.orphans) if known else None
    by_job: dict[OpenJob, list[Claim]] = {}
    for slot in member.slots.values():
        by_job.setdefault(slot.job, []).append(slot.claim)
    holders = [
        Holder(
            job=job.id,
            user=job.record.user,
            cpus=sum(claim.millicpus for claim in claims) / 1000,
            devices=sorted({each.key for claim in claims for each in claim.devices}),
        )
        for job, claims in by_job.items()
    ]
    return member.view_with_claims().model_copy(update={"slots": slots, "holders": holders})


def _use(record: JobRecord) -> dict[str, Any]:
    (runs, seconds, cpu_seconds, peak), document = record.used, record.document
    needs = document.slot_needs
    use = JobUse(
        cpus=needs.millicpus / 1000,
        memory=needs.memory or None,
        runs=runs,
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        peak_memory=peak,
    )
    advice = (
        None
        if document.service or document.terminal
        else claim_advice(use, has_devices=bool(needs.device_count))
    )
    return vars(use) | {"advice": advice}


def _unsaved_checkpoint(record: JobRecord, position: int, why: str) -> str:
    index = next(record.document.indexes.of(Ranges.of([position])))
    return f"the checkpoint of item {index} was not saved: {why}"


class Announcer:
    """Announces on `<fleet>.events.<job>` each change of state at once, and progress now and then."""

    def __init__(self, state: LeaderState, reader: StatusReader) -> None:
        self._state = state
        self._reader = reader
        # A new leader does not know whether an item of a job has started, so it first announces nothing.
        self._announced: dict[int, JobState | None] = dict.fromkeys(state.jobs)
        self._counts: dict[int, tuple[int, int, int]] = {}
        # Dicts, for their order.
        self._changed: dict[int, JobRecord] = {}
        self._progressed: dict[int, None] = {}
        self._progress_at = state.now

    def on_job_changed(self, job_id: int) -> None:
        record = self._state.ledger.job(job_id)
        # A lease that outlives its job can change it again, and its ending is announced once.
        clock = self._state.journal.clock
        if record and record.admitted.job == job_id and record.ended_clock in (None, clock):
            self._changed[job_id] = record

    def announce_states(self) -> None:
        """Call it once the event's consequences are complete."""
        changed, self._changed = self._changed, {}
        for job_id, record in changed.items():
            job = self._state.jobs.find(job_id)
            if job and self._state.jobs.adopting(job) and not record.outcome:
                continue
            now = state_of(record, job)
            inherited = self._announced.get(job_id, now) is None and not record.outcome
            if inherited or self._announced.get(job_id) is now:
                self._progressed[job_id] = None
            else:
                self._announce(record, "state")
            self._announced[job_id] = now
            if record.final:
                for known in (self._announced, self._counts, self._progressed):
                    known.pop(job_id, None)

    def announce_progress(self) -> None:
        if self._state.now >= self._progress_at + PROGRESS_SECONDS:
            self._progress_at = self._state.now
            for job_id in list(islice(self._progressed, _MAX_ANNOUNCED)):
                del self._progressed[job_id]
                if job := self._state.jobs.find(job_id):
                    self._announce(job.record, "progress")

    def _announce(self, record: JobRecord, event: str) -> None:
        status, job = self._reader.status_fields(record), record.admitted.job
        counts = status["succeeded"], status["failed"], status["running"]
        if event == "state" or counts != self._counts.get(job, (0, 0, 0)):
            self._counts[job] = counts
            listeners = self._state.people.listeners(record)
            self._state.journal.emit(Announce(status | {"event": event, "job": job}, listeners))

"""Turns submissions into jobs.

A job's id is its sequence in the submissions stream, to which any client may append. `submit` and `retry`
only check a job and append it. Every message of the stream is then admitted or rejected, in order.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from meshd.leader.events import ReadyForSubmission, StoreInputs, StoreSubmission, SubmissionRead, checksum
from meshd.leader.handlers import pipelines
from meshd.leader.handlers.access import check_caller
from meshd.leader.handlers.jobs import JobHandler
from meshd.leader.handlers.objects import ObjectLifetime, Retention
from meshd.leader.handlers.procedures import Procedure, Procedures, Until, catch_up_with_submissions
from meshd.leader.handlers.retries import (
    check_retriable,
    linked_to_retried,
    retry_document,
    retry_reference,
    retry_under_way,
)
from meshd.leader.handlers.status import Announcer, StatusReader
from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.ledger import Ledger
from meshd.leader.state.leader_state import LeaderState
from meshd.scheduling.shares import Holdings
from meshd_protocol import api, chunks, codec
from meshd_protocol.answers import Accepted, Retried
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden, invalid, over_limit
from meshd_protocol.job import JobDocument, JobState, parse_job, unpacked_job
from meshd_protocol.journal import Admitted, Aliased
from meshd_protocol.limits import KIB
from meshd_protocol.people import inputs_token

# Longer inputs go to the object store, since the document travels in every lease.
_MAX_INLINE_BYTES = 4 * KIB
# Jobs that nobody has fetched are never dropped early, so new ones are refused once there are this many.
_MAX_UNFETCHED = 200_000
_RETRY_SECONDS = 0.1
# As long as JetStream remembers a message id.
_REPEAT_SECONDS = 120
# Begins the key that stands for a message id, to tell it from an idempotency key.
_MESSAGE_KEY = "\0message "


@dataclass(eq=False)
class Admission:
    _state: LeaderState
    _procedures: Procedures
    _jobs: JobHandler
    _objects: ObjectLifetime
    _retention: Retention
    _reader: StatusReader
    _announcer: Announcer

    def __post_init__(self) -> None:
        # The first is being admitted.
        self._submissions: deque[SubmissionRead] = deque()
        # Retries go one at a time, so that a repeated request finds the job that its first copy made.
        self._retrying = False

    def submit(self, data: bytes, message_id: str | None, caller: str | None) -> Procedure[dict[str, Any]]:
        submission = StoreSubmission(data, message_id, None, caller)
        if (_parse(data).earlier_stage or 0) > self._state.ledger.submissions_seq:
            yield from catch_up_with_submissions(self._state)
        job = yield from self._store(self._document_of(submission), submission, [])
        return self._receipt(job, caller).model_dump()

    def retry(
        self, request: api.RetryRequest, message_id: str | None, caller: str | None
    ) -> Procedure[dict[str, Any]]:
        state, ledger = self._state, self._state.ledger
        yield Until(lambda: not self._retrying)
        self._retrying = True
        try:
            yield from catch_up_with_submissions(state)
            record = ledger.known_job(request.job)
            if pipelines.retries_as_stage(record, caller):
                record = pipelines.latest(ledger, record)
                retrying = self._retry_stages(record, request, message_id, caller)
                items, made = record.admitted.total - len(record.succeeded), (yield from retrying)
            else:
                options = request.stages.get(record.admitted.job, {}) | request.options
                job = yield from self._retry(record, options, message_id, caller)
                items, made = record.admitted.total - len(record.succeeded), {record.admitted.job: job}
        finally:
            self._retrying = False
        job = made.pop(record.admitted.job, record.admitted.job)
        return Retried(items=items, stages=made, **dict(self._receipt(job, caller))).model_dump()

    def _retry(
        self, record: JobRecord, options: dict[str, Any], message_id: str | None, caller: str | None
    ) -> Procedure[int]:
        """Returns the id of the retry, or of the job itself if all of it has succeeded."""
        ledger = self._state.ledger
        check_retriable(record)
        document = self._state.people.stamped(caller, retry_document(ledger, record, options))
        if len(record.succeeded) == record.admitted.total:
            return record.admitted.job
        if (job := retry_under_way(ledger, record, document)) is None:
            submission = StoreSubmission(document.packed(), message_id, retry_reference(record), caller)
            job = yield from self._store(document, submission, _uploaders(record, document))
            made = ledger.job(job)
            if made and not made.admitted.rejected and record.admitted.token not in made.tokens:
                raise invalid(
                    f"idempotency_key: job {job} has it, and is no retry of job {record.admitted.job}"
                )
        return job

    def _retry_stages(
        self, record: JobRecord, request: api.RetryRequest, message_id: str | None, caller: str | None
    ) -> Procedure[dict[int, int]]:
        """Retries a stage with the others that need it. A repeated request makes only what is missing."""
        ledger, made = self._state.ledger, {}
        key, changes = request.options.get("idempotency_key"), request.options.keys() - {"idempotency_key"}
        if record.final:
            # Nothing is to run if the options are wrong.
            check_retriable(record)
            retry_document(ledger, record, request.stages.get(record.admitted.job, {}) | request.options)
        elif record.admitted.job == request.job or (changes and key != record.document.idempotency_key):
            # It has not ended. A retry that is under way will do for an older job, but cannot take changes.
            check_retriable(record)
        for stage in pipelines.stages_to_retry(ledger, record):
            job, named = stage.admitted.job, record.admitted.token in stage.tokens
            if stage.final:
                own_key = key and {"idempotency_key": f"{str(key)[:150]} {stage.tokens[-1]}"}
                options = request.stages.get(job, {}) | (request.options if named else own_key or {})
                own_id = message_id and f"{stage.tokens[-1]}-{message_id}"[:200]
                new = yield from self._retry(stage, options, own_id, caller)
                self._receipt(new, caller)
                if new != job:
                    made[job] = new
        return made

    def on_submission(self, submission: SubmissionRead) -> None:
        self._submissions.append(submission)
        if len(self._submissions) == 1:
            self._procedures.start(self._admit_in_order())

    def _document_of(self, submission: StoreSubmission | SubmissionRead) -> JobDocument:
        """Parses a submission, and makes it its sender's."""
        check_caller(self._state, submission.caller)
        document = self._state.people.stamped(submission.caller, _parse(submission.data))
        # A retry names the token that its job's inputs are stored under already.
        if document.upload and not submission.retry_of:
            document = document.model_copy(
                update={"upload": inputs_token(submission.caller, document.upload)}
            )
        if document.earlier_stage:
            earlier = pipelines.earlier_stage_of(self._state, document, submission.caller)
            if document.after_each and not submission.retry_of:
                return pipelines.with_items_of(earlier.document, document)
        return document

    def _store(
        self, document: JobDocument, submission: StoreSubmission, uploaders: list[str]
    ) -> Procedure[int]:
        """Checks a job, appends it to the stream, and returns its id once it is admitted or rejected."""
        state, ledger = self._state, self._state.ledger
        if (known := ledger.keys.get(_key(document) or "")) is not None:
            return known
        self._check_room(submission.caller, document)
        if max([0, *document.after, *document.after_any]) > ledger.submissions_seq:
            yield from catch_up_with_submissions(state)
        self._check_dependencies(document, ledger.submissions_seq + 1)
        yield from self._objects.check_uploads(document, uploaders)
        # Cutting raises if an input is too large.
        list(chunks.cut(document.inputs or ()))
        while True:
            job: int = yield submission
            yield Until(lambda: ledger.submissions_seq >= job)  # noqa: B023
            if not ledger.is_another_job(job, own := checksum(submission.data, submission.message_id)):
                return job
            # The stream has gone back. A repeat of the request derives the same ids, and so no second job.
            submission = replace(submission, message_id=f"again-{own}-{job}")

    def _receipt(self, job: int, caller: str | None) -> Accepted:
        if not (record := self._state.ledger.job(job)) or not self._state.people.may_read(caller, record):
            return Accepted(job=job)
        status = self._reader.status_fields(record)
        if status["state"] is JobState.REJECTED:
            raise over_limit(status["reason"])
        return Accepted(job=status["id"], state=status["state"], reason=status["reason"])

    def _admit_in_order(self) -> Procedure[None]:
        while self._submissions:
            submission = self._submissions[0]
            seq, own = submission.seq, checksum(submission.data, submission.message_id)
            owner = submission.caller or ""
            bare = Admitted(
                job=seq, token=submission.token, submitted_at=submission.time, checksum=own, owner=owner
            )
            try:
                admitted = yield from self._prepare(bare, submission)
            except MeshdError as error:
                if error.code == ErrorCode.UNAVAILABLE:
                    # The store is out of reach, which is no fault of the job's.
                    yield Until(timeout=_RETRY_SECONDS)
                    continue
                admitted = bare.model_copy(update={"rejected": error.message})
            self._admit(admitted, bare)
            self._state.journal.count_message(len(submission.data))
            self._submissions.popleft()
        self._state.journal.emit_now(ReadyForSubmission())

    def _prepare(self, bare: Admitted, submission: SubmissionRead) -> Procedure[Admitted]:
        """Checks a submission's document and uploads, and stores its inputs if they are long."""
        document, uploaders, inputs_size = self._document_of(submission), [], 0
        if submission.retry_of:
            uploaders = _uploaders(self._retried(submission), document)
        # It comes before the check of the uploads, which holds only until the next `yield`.
        stored: dict[str, Any] = {}
        if document.inputs and len(packed := codec.pack(document.inputs)) > _MAX_INLINE_BYTES:
            pieces, inputs_size = list(chunks.cut(document.inputs)), len(packed)
            stored = {"inputs": None, "upload": (yield StoreInputs(pieces))}
        found = yield from self._objects.check_uploads(document, uploaders, own_files=True)
        self._objects.on_job_arrived([*found.sizes, *found.own_files, *filter(None, [document.upload])])
        bounds, sizes = found.bounds, found.sizes.copy()
        if stored:
            document, bounds = document.model_copy(update=stored), [0, *(each.stop for each in pieces)]
        if document.upload and bare.owner:
            sizes[document.upload] = inputs_size or self._objects.size_of_inputs(bare.owner, document.upload)
        fields = {
            "spec": document.packed(),
            "total": bounds[-1] if bounds else document.total,
            "upload": document.upload,
            "chunks": bounds,
            "sent": sorted(found.sizes),
            "sizes": sizes if bare.owner else {},
            "own_files": found.own_files,
            "uploaders": uploaders,
            "secret": submission.secret if document.service else None,
            "key": _key(document) or _message_key(submission),
        }
        if (asked := _parse(submission.data).priority) != document.priority:
            limit = f"{document.priority}, the highest that {bare.owner} may give (max_priority)"
            fields["warning"] = f"its priority of {asked} was lowered to {limit}"
        admitted = bare.model_copy(update=fields)
        return linked_to_retried(self._retried(submission), admitted) if submission.retry_of else admitted

    def _retried(self, submission: SubmissionRead) -> JobRecord:
        """The job that a submission says it retries. Anybody can store one, so it is checked."""
        job = (submission.retry_of or "").partition(".")[0]
        record = self._state.ledger.finished.get(int(job)) if job.isdecimal() and len(job) < 20 else None
        same = record and retry_reference(record) == submission.retry_of and int(job) != submission.seq
        if record is None or record.emptied or not same:
            raise invalid("the job that it retries was forgotten")
        if not self._state.people.may_read(submission.caller, record):
            raise forbidden(f"it retries job {job}, which is someone else's")
        return record

    def _admit(self, admitted: Admitted, bare: Admitted) -> None:
        state = self._state
        if displaced := state.jobs.find(admitted.job):
            why = "the store was rolled back, and gave its id to another job"
            self._jobs.end(displaced, JobState.FAILED, why)
        if (first := _repeated_job(state.ledger, admitted)) is not None:
            state.journal.record(Aliased(alias=admitted.job, job=first))
            return
        try:
            if not admitted.rejected:
                check_caller(state, admitted.owner or None)
                self._check_room(admitted.owner or None, document := unpacked_job(admitted.spec))
                self._check_dependencies(document, admitted.job)
                if document.earlier_stage:
                    earlier = pipelines.earlier_stage_of(state, document, admitted.owner or None)
                    if earlier.admitted.job >= admitted.job:
                        raise invalid("the store was rolled back past the job whose files it takes")
                    admitted = admitted.model_copy(update={"earlier_stage": earlier.admitted.job})
        except MeshdError as error:
            admitted = bare.model_copy(update={"rejected": error.message})
        state.journal.record(admitted)
        if admitted.rejected:
            who = {"job": admitted.job, "user": admitted.owner or None}
            state.journal.log("warning", "job rejected", **who, reason=admitted.rejected)
            self._announcer.on_job_changed(admitted.job)
            self._retention.expire()
        else:
            job = self._jobs.open(state.ledger.open[admitted.job], inherited=False)
            self._objects.on_claimed(admitted.owner, [*admitted.sizes, *admitted.own_files])
            who = {"job": job.id, "user": job.record.user}
            state.journal.log("info", "job admitted", **who, program=job.document.label, items=admitted.total)

    def _check_room(self, owner: str | None, document: JobDocument) -> None:
        quotas, finished = self._state.settings.quotas, self._state.ledger.finished
        if len(finished) - len(finished.spare) >= (limit := max(_MAX_UNFETCHED, quotas.finished_jobs)):
            fix = "read their results, or forget some"
            raise over_limit(f"the fleet keeps {limit:,} ended jobs that nobody has fetched; {fix}")
        if len(self._state.jobs) >= quotas.open_jobs:
            fix = "wait for some, or cancel them"
            raise over_limit(f"the fleet has reached its limit of {quotas.open_jobs:,} open jobs; {fix}")
        if owner:
            self._check_limits(owner, document)

    def _check_limits(self, owner: str, document: JobDocument) -> None:
        state, share = self._state, (self._state.settings.quotas.open_jobs + 1) // 2
        if state.jobs.by_owner[owner] >= share and not state.people.is_admin(owner):
            raise over_limit(f"one person may have {share:,} open jobs; wait for some, or cancel them")
        if why := state.people.store_excess(owner):
            raise over_limit(f"no job is taken, since {why}")
        if why := state.people.claim_excess(owner, Holdings.least_for(document), alone=True):
            raise over_limit(f"one item needs more than its owner's limit: {why}")

    def _check_dependencies(self, document: JobDocument, own_id: int) -> None:
        for field, ids in (("after", document.after), ("after_any", document.after_any)):
            for job_id in ids:
                if job_id >= own_id:
                    raise MeshdError(ErrorCode.UNKNOWN_JOB, f"{field}: there is no job {job_id}")
                if field == "after" and self._state.ledger.job(job_id) is None:
                    why = f"after: job {job_id} was forgotten, so it is not known whether it was done"
                    raise MeshdError(ErrorCode.UNKNOWN_JOB, why)


@lru_cache(maxsize=1)
def _parse(data: bytes) -> JobDocument:
    """Remembers one job: what `submit` has just checked is the next thing to come from the stream."""
    return parse_job(codec.load(data))


def _key(document: JobDocument) -> str | None:
    """The idempotency key as the ledger has it. Each person's are apart, since no key holds a NUL."""
    key = document.idempotency_key
    return f"{document.person}\0{key}" if key and document.person else key


def _message_key(submission: SubmissionRead) -> str | None:
    if submission.may_repeat and submission.message_id:
        return f"{_MESSAGE_KEY}{submission.caller or ''} {submission.message_id[:200]}"
    return None


def _uploaders(retried: JobRecord, document: JobDocument) -> list[str]:
    """The others whose files a retry may use. Those of the shared login and of the daemons have no name."""
    earlier = {retried.document.person or "", *retried.admitted.uploaders} if retried.admitted.spec else set()
    return sorted(earlier - {document.person or ""})


def _repeated_job(ledger: Ledger, admitted: Admitted) -> int | None:
    """The job that an earlier submission with the same key made."""
    if not admitted.key or (first := ledger.keys.get(admitted.key, admitted.job)) == admitted.job:
        return None
    age = admitted.submitted_at - ledger.known_job(first).admitted.submitted_at
    return None if admitted.key.startswith(_MESSAGE_KEY) and age > _REPEAT_SECONDS else first

"""Turns submissions into jobs.

A job's id is its sequence in the submissions stream, to which any client may append. `submit` and `retry`
only check a job and append it. Every message of the stream is then admitted or rejected, in order.
"""

from collections import deque
from functools import lru_cache
from typing import Any

from meshd.leader.events import ReadyForSubmission, StoreInputs, StoreSubmission, SubmissionRead
from meshd.leader.handlers import retrying
from meshd.leader.handlers.jobs import JobHandler
from meshd.leader.handlers.objects import ObjectLifetime
from meshd.leader.handlers.procedures import Procedure, Procedures, Until, catch_up_with_submissions
from meshd.leader.handlers.retention import Retention
from meshd.leader.handlers.status import Announcer, StatusReader
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import api, chunks, codec
from meshd_protocol.answers import Accepted, Retried
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.job import JobDocument, JobState, parse_job, unpacked_job
from meshd_protocol.journal import Admitted, Aliased
from meshd_protocol.limits import KIB

# Longer inputs go to the object store, since the document travels in every lease.
_MAX_INLINE_BYTES = 4 * KIB
# Jobs that nobody has fetched are never dropped early, so new ones are refused once there are this many.
_MAX_UNFETCHED = 200_000
_RETRY_SECONDS = 0.1


class Admission:
    def __init__(
        self,
        state: LeaderState,
        procedures: Procedures,
        jobs: JobHandler,
        objects: ObjectLifetime,
        retention: Retention,
        reader: StatusReader,
        announcer: Announcer,
    ) -> None:
        self._state = state
        self._procedures = procedures
        self._jobs = jobs
        self._objects = objects
        self._retention = retention
        self._reader = reader
        self._announcer = announcer
        # The first is being admitted.
        self._submissions: deque[SubmissionRead] = deque()
        # Retries go one at a time, so that a repeated request finds the job that its first copy made.
        self._retrying = False

    def submit(self, data: bytes, message_id: str | None) -> Procedure[dict[str, Any]]:
        job = yield from self._store(_parse(data), StoreSubmission(data, message_id, None))
        return self._receipt(job).model_dump()

    def retry(self, request: api.RetryRequest, message_id: str | None) -> Procedure[dict[str, Any]]:
        ledger = self._state.ledger
        yield Until(lambda: not self._retrying)
        self._retrying = True
        try:
            yield from catch_up_with_submissions(self._state)
            record = ledger.known_job(request.job)
            retrying.check_retriable(record)
            items = record.admitted.total - len(record.settled) + len(record.failed)
            document = retrying.document_for(ledger, record, request.options)
            job = retrying.under_way(ledger, record, document) if items else record.admitted.job
            if job is None:
                submission = StoreSubmission(document.packed(), message_id, retrying.reference(record))
                job = yield from self._store(document, submission)
                made = ledger.job(job)
                if made and not made.admitted.rejected and record.admitted.token not in made.admitted.lineage:
                    raise invalid(f"idempotency_key: job {job} has it, and is no retry of job {request.job}")
        finally:
            self._retrying = False
        return Retried(items=items, **dict(self._receipt(job))).model_dump()

    def on_submission(self, submission: SubmissionRead) -> None:
        self._submissions.append(submission)
        if len(self._submissions) == 1:
            self._procedures.start(self._admit_in_order())

    def _store(self, document: JobDocument, submission: StoreSubmission) -> Procedure[int]:
        """Checks a job, appends it to the stream, and returns its id once it is admitted or rejected."""
        state, ledger = self._state, self._state.ledger
        if (known := ledger.keys.get(document.idempotency_key or "")) is not None:
            return known
        self._check_room()
        if max([0, *document.after, *document.after_any]) > ledger.submissions_seq:
            yield from catch_up_with_submissions(state)
        self._check_dependencies(document, ledger.submissions_seq + 1)
        yield from self._objects.check_uploads(document)
        # Cutting raises if an input is too large.
        list(chunks.cut(document.inputs or ()))
        job: int = yield submission
        yield Until(lambda: ledger.submissions_seq >= job)
        return job

    def _receipt(self, job: int) -> Accepted:
        if not (record := self._state.ledger.job(job)):
            return Accepted(job=job)
        status = self._reader.status_fields(record)
        if status["state"] is JobState.REJECTED:
            raise over_limit(status["reason"])
        return Accepted(job=status["id"], state=status["state"], reason=status["reason"])

    def _admit_in_order(self) -> Procedure[None]:
        while self._submissions:
            submission = self._submissions[0]
            bare = Admitted(job=submission.seq, token=submission.token, submitted_at=submission.time)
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
        document = _parse(submission.data)
        # It comes before the check of the uploads, which holds only until the next `yield`.
        stored: dict[str, Any] = {}
        if len(codec.pack(document.inputs)) > _MAX_INLINE_BYTES:
            pieces = list(chunks.cut(document.inputs or ()))
            stored = {"inputs": None, "upload": (yield StoreInputs(pieces))}
        bounds = yield from self._objects.check_uploads(document)
        self._objects.on_job_arrived(document)
        if stored:
            document, bounds = document.model_copy(update=stored), [0, *(each.stop for each in pieces)]
        fields = {
            "spec": document.packed(),
            "total": bounds[-1] if bounds else document.total,
            "upload": document.upload,
            "chunks": bounds,
            "sent": sorted(document.contents),
            "key": document.idempotency_key,
        }
        admitted = bare.model_copy(update=fields)
        return (
            retrying.linked(self._state.ledger, admitted, submission.retry_of)
            if submission.retry_of
            else admitted
        )

    def _admit(self, admitted: Admitted, bare: Admitted) -> None:
        state = self._state
        if displaced := state.jobs.find(admitted.job):
            self._jobs.end(
                displaced, JobState.FAILED, "the store was rolled back, and gave its id to another job"
            )
        first = state.ledger.keys.get(admitted.key or "")
        if first is not None and first != admitted.job:
            state.journal.record(Aliased(alias=admitted.job, job=first))
            return
        try:
            if not admitted.rejected:
                self._check_room()
                self._check_dependencies(unpacked_job(admitted.spec), admitted.job)
        except MeshdError as error:
            admitted = bare.model_copy(update={"rejected": error.message})
        state.journal.record(admitted)
        if admitted.rejected:
            state.journal.log("warning", "job rejected", job=admitted.job, reason=admitted.rejected)
            self._announcer.on_job_changed(admitted.job)
            self._retention.expire()
        else:
            job = self._jobs.open(state.ledger.open[admitted.job], inherited=False)
            state.journal.log(
                "info", "job admitted", job=job.id, program=job.document.label, items=admitted.total
            )

    def _check_room(self) -> None:
        quotas, finished = self._state.settings.quotas, self._state.ledger.finished
        if len(finished) - len(finished.spare) >= (limit := max(_MAX_UNFETCHED, quotas.finished_jobs)):
            raise over_limit(
                f"the fleet keeps {limit:,} ended jobs that nobody has fetched; "
                "read their results, or forget some"
            )
        if len(self._state.jobs) >= quotas.open_jobs:
            raise over_limit(
                f"the fleet has reached its limit of {quotas.open_jobs:,} open jobs; "
                "wait for some, or cancel them"
            )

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

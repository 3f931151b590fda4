"""Links a job to the one whose files it takes, and finds the stages that a retry has to run again.

A stage that has not ended goes over to its earlier stage's retry by itself. One that has ended needs a retry
of its own. So a retry of any stage starts at the first that failed, and goes on to the last that was held up.
"""

from collections.abc import Iterator

from meshd.leader.handlers.retries import check_retriable
from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.ledger import Ledger
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import limits
from meshd_protocol.answers import JobCode
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden, invalid, over_limit
from meshd_protocol.job import ITEM_SOURCES, JobDocument, JobState
from meshd_protocol.people import SHARED


def earlier_stage_of(state: LeaderState, document: JobDocument, caller: str | None) -> JobRecord:
    """Checks the job that a document's `after_each` or `gather` names, and returns its latest retry."""
    field, job = "after_each" if document.after_each else "gather", document.earlier_stage or 0
    if not (record := state.ledger.job(job)):
        raise MeshdError(ErrorCode.UNKNOWN_JOB, f"{field}: there is no job {job}, or it was forgotten")
    if not state.people.may_read(caller, record):
        raise forbidden(f"{field}: job {job} belongs to {record.user or 'an administrator'}")
    record = latest(state.ledger, record)
    if record.admitted.rejected or record.emptied:
        raise invalid(f"{field}: job {job} was rejected, or its results have been deleted")
    if record.document.open or record.document.service:
        raise invalid(f"{field}: job {job} is open or a service, so it has no fixed items")
    if document.gather and not record.document.keeps_files:
        raise invalid(f"gather: job {job} keeps no files; give it send or collect, or use after")
    if sum(map(bool, map(state.ledger.job, record.later_stages))) >= limits.LATER_STAGES:
        raise over_limit(f"{field}: {limits.LATER_STAGES:,} jobs take the files of job {job}; forget some")
    return record


def with_items_of(earlier: JobDocument, document: JobDocument) -> JobDocument:
    """A new `after_each` job as it is stored."""
    if given := [name for name in ITEM_SOURCES if getattr(document, name) is not None]:
        raise invalid(f"after_each cannot be combined with {given[0]}; it has the items of that job")
    fields = {name: each for name in ITEM_SOURCES if (each := getattr(earlier, name)) is not None}
    if earlier.keeps_files and not document.in_scratch:
        fields["scratch"] = True
    if earlier.objects and document.pickled:
        fields["objects"] = sorted({*document.objects, *earlier.objects})
    return document.model_copy(update=fields)


def latest(ledger: Ledger, record: JobRecord) -> JobRecord:
    """The job's last retry by the same person, or else the job."""
    while (retry := ledger.retry_of(record)) and retry.document.person == record.document.person:
        record = retry
    return record


def retries_as_stage(record: JobRecord, caller: str | None) -> bool:
    """An administrator's retry of someone else's job is their own, and no part of that pipeline."""
    person = None if caller == SHARED else caller
    return bool(record.earlier_stage or record.later_stages) and record.document.person == person


def stages_to_retry(ledger: Ledger, record: JobRecord) -> Iterator[JobRecord]:
    """Yields the stages that may need a retry with this one, the earlier ones first.

    It looks at each only when it comes to it, since a stage can end while those before it are retried.
    """
    path = [record]
    while path[-1].held_up and (earlier := ledger.earlier_stage(path[-1])):
        earlier = latest(ledger, earlier)
        if earlier.outcome is JobState.DONE or earlier.document.person != record.document.person:
            break
        path.append(earlier)
    wanted, waiting, seen = {_first_token(each) for each in path}, [path[-1].admitted.job], set()
    for job in waiting:
        if not (found := ledger.job(job)) or found.admitted.rejected or _first_token(found) in seen:
            continue
        stage = latest(ledger, found)
        seen.add(token := _first_token(stage))
        if stage.document.person != record.document.person:
            continue
        if token in wanted or (stage.final and stage.held_up):
            yield stage
        elif stage.final:
            continue
        waiting += stage.later_stages


def _first_token(record: JobRecord) -> str:
    """The same for a job and all of its retries."""
    return record.tokens[-1]


def code_of(ledger: Ledger, record: JobRecord, caller: str | None) -> JobCode:
    if record.admitted.rejected:
        check_retriable(record)
    stages = []
    if retries_as_stage(record, caller):
        record = latest(ledger, record)
        others = (each for each in stages_to_retry(ledger, record) if each.tokens != record.tokens)
        stages = [each.admitted.job for each in others if each.final]
    job = record.document
    return JobCode(
        job=record.admitted.job,
        ended=record.final,
        cwd=job.cwd,
        in_scratch=job.in_scratch,
        keeps_files=job.keeps_files,
        code=job.code,
        sent_from=job.sent_from,
        send=job.send,
        send_each=job.send_each,
        stages=stages,
    )

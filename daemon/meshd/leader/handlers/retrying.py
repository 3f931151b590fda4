"""A retry is a new job with the same items, which begins with the old job's successes.

It goes through the submissions stream like any other job, since that is where ids come from.
"""

from typing import Any

from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.ledger import Ledger
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.job import JobDocument, JobState, parse_job
from meshd_protocol.journal import Admitted

# Every grant names the whole lineage.
LONGEST_CHAIN = 100
_ITEM_FIELDS = ("count", "array", "inputs", "upload", "replicas")
_PROGRAM_FIELDS = {
    "program": {"args"},
    "command": {"stdin"},
    "function": {"python", "batch"},
    "model": {"args"},
}
_MERGED_BY_KEY = ("needs", "env", "model")
_SIZED_FROM = {"engine", "path", "context"}
_MODEL_OPTIONS = {*_SIZED_FROM, "cpu_offload", "distributed", "utilization"}


def check_retriable(record: JobRecord) -> None:
    job = record.admitted.job
    if not record.final:
        raise MeshdError(ErrorCode.NOT_FINAL, f"job {job} has not ended; wait for it, or cancel it first")
    if record.admitted.rejected:
        raise invalid(f"job {job} was rejected, so it has no items to retry: {record.admitted.rejected}")
    if record.emptied and record.outcome is not JobState.DONE:
        raise invalid(f"the inputs and results of job {job} have been deleted; submit it anew")
    if len(record.admitted.lineage) >= LONGEST_CHAIN:
        raise over_limit(f"job {job} ends a chain of retries at the limit of {LONGEST_CHAIN}; submit it anew")


def document_for(ledger: Ledger, record: JobRecord, options: dict[str, Any]) -> JobDocument:
    """The old job's document with the options applied. None puts a field back to its default."""
    fields = codec.unpack(record.admitted.spec)
    for name in _ITEM_FIELDS:
        if options.get(name, fields.get(name)) != fields.get(name):
            raise invalid(f"{name} would change the items, and a retry keeps them; submit a new job")
    for name in ("idempotency_key", "runner_key", "attached", "after", "after_any"):
        fields.pop(name, None)
    if "after" not in options and "after_any" not in options:
        fields |= _dependencies(ledger, record)
    document = parse_job(_changed(fields, options))
    if document.service != record.document.service:
        raise invalid("model would change the items, and a retry keeps them; submit a new job")
    return document


def under_way(ledger: Ledger, record: JobRecord, document: JobDocument) -> int | None:
    """The open job that an earlier copy of this request made."""
    retry = ledger.open.get(record.retried_as or 0)
    if retry and record.admitted.token in retry.admitted.lineage and retry.document == document:
        return retry.admitted.job
    return None


def reference(record: JobRecord) -> str:
    return f"{record.admitted.job}.{record.admitted.token}"


def linked(ledger: Ledger, admitted: Admitted, earlier: str) -> Admitted:
    """Ties a submission to the job that its `reference` names. Anybody can store one, so it is checked."""
    if admitted.rejected:
        return admitted
    job = earlier.partition(".")[0]
    record = ledger.finished.get(int(job)) if job.isdecimal() and len(job) < 20 else None
    if (
        record is None
        or record.emptied
        or reference(record) != earlier
        or record.admitted.job == admitted.job
    ):
        why = "the job that it retries was forgotten"
    elif len(record.admitted.lineage) >= LONGEST_CHAIN or not _same_items(record, admitted):
        why = f"it is not a retry that job {job} can have"
    else:
        return admitted.model_copy(update={"retry_of": record.admitted.job, "lineage": list(record.tokens)})
    return Admitted(job=admitted.job, token=admitted.token, submitted_at=admitted.submitted_at, rejected=why)


def _same_items(record: JobRecord, admitted: Admitted) -> bool:
    old, new = codec.unpack(record.admitted.spec), codec.unpack(admitted.spec)
    # Packed, since NaN is not equal to itself.
    return admitted.total == record.admitted.total and all(
        codec.pack(old.get(name)) == codec.pack(new.get(name)) for name in _ITEM_FIELDS
    )


def _changed(fields: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    old = next(name for name in _PROGRAM_FIELDS if name in fields)
    new = [name for name in _PROGRAM_FIELDS if options.get(name) is not None]
    if new == ["command"] and "args" in _PROGRAM_FIELDS[old] and "args" not in options:
        # What follows `--` on a command line.
        options["args"] = options.pop("command")
    elif new and old not in new:
        fields = {name: value for name, value in fields.items() if name not in {old, *_PROGRAM_FIELDS[old]}}
    if new:
        fields = {name: value for name, value in fields.items() if name != "code"}
    model = options.get("model")
    if isinstance(model, dict) and model.keys() & _SIZED_FROM and "path" in fields.get("model", ()):
        # The old figures were read for another model, so a member has to read them anew.
        fields = fields | {
            "model": {name: each for name, each in fields["model"].items() if name in _MODEL_OPTIONS}
        }
    for name in _MERGED_BY_KEY:
        if isinstance(options.get(name), dict):
            options[name] = _without_none(fields.get(name, {}) | options[name])
    if isinstance(sent := options.get("send"), list):
        paths = [each.get("path") for each in sent if isinstance(each, dict) and not each.get("archive")]
        options["send"] = [each for each in fields.get("send", []) if each["path"] not in paths] + sent
    return _without_none(fields | options)


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _dependencies(ledger: Ledger, record: JobRecord) -> dict[str, list[int]]:
    """A later stage waits for the retries of the stages before it."""
    after, after_any = (
        [latest for job in jobs if (latest := _latest(ledger, job))]
        for jobs in (record.document.after, record.document.after_any)
    )
    for each in after:
        if each.final and each.outcome is not JobState.DONE:
            job = each.admitted.job
            raise invalid(
                f"job {record.admitted.job} comes after job {job}, which ended {each.outcome}; "
                f"retry job {job} first, or give after_any to run all the same"
            )
    return {
        name: [each.admitted.job for each in records if not each.final]
        for name, records in (("after", after), ("after_any", after_any))
    }


def _latest(ledger: Ledger, job: int) -> JobRecord | None:
    """None when it was forgotten, and with it how the stage ended."""
    record = ledger.job(job)
    while record and record.retried_as:
        retry = ledger.job(record.retried_as)
        record = retry if retry and record.admitted.token in retry.admitted.lineage else None
    return record

"""What a retry is: a new job with the same items, which begins with the old job's successes."""

from typing import Any

from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.ledger import Ledger
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.job import ITEM_SOURCES, JobDocument, JobState, parse_job
from meshd_protocol.journal import Admitted

# Every grant names the whole lineage.
LONGEST_CHAIN = 100
_ITEM_FIELDS = (*ITEM_SOURCES, "replicas", "open")
_PROGRAM_FIELDS = {
    "program": {"args"},
    "command": {"stdin", "shell", "terminal"},
    "function": {"python", "batch", "pickled", "objects"},
    "model": {"args"},
}
_ENVIRONMENT_FIELDS = ("environment", "requirements", "modules")
_MERGED_BY_KEY = ("needs", "env", "model")
_SIZED_FROM = {"engine", "path", "context"}
_MODEL_OPTIONS = {*_SIZED_FROM, "cpu_offload", "distributed", "utilization"}


def check_retriable(record: JobRecord) -> None:
    job = record.admitted.job
    if not record.final:
        raise MeshdError(ErrorCode.NOT_FINAL, f"job {job} has not ended; wait for it, or cancel it first")
    if record.admitted.rejected:
        raise invalid(f"job {job} was rejected, so it has no items to retry: {record.admitted.rejected}")
    if record.document.open:
        raise invalid(f"job {job} was open, and cannot be retried; append its failed inputs to another")
    if record.document.terminal:
        raise invalid(f"job {job} was a terminal; start another")
    if record.emptied and record.outcome is not JobState.DONE:
        raise invalid(f"the inputs and results of job {job} have been deleted; submit it anew")
    if len(record.admitted.lineage) >= LONGEST_CHAIN:
        raise over_limit(f"job {job} ends a chain of retries at the limit of {LONGEST_CHAIN}; submit it anew")


def retry_document(ledger: Ledger, record: JobRecord, options: dict[str, Any]) -> JobDocument:
    """The old job's document with the options applied. None puts a field back to its default."""
    fields = codec.unpack(record.admitted.spec)
    for name in (*_ITEM_FIELDS, "after_each", "gather"):
        if options.get(name, fields.get(name)) != fields.get(name):
            raise invalid(f"{name} would change the items, and a retry keeps them; submit a new job")
    for name in ("idempotency_key", "runner_key", "attached", "after", "after_any"):
        fields.pop(name, None)
    if "after" not in options and "after_any" not in options:
        fields |= _dependencies(ledger, record)
    if record.earlier_stage:
        if not (earlier := ledger.earlier_stage(record)):
            gone = (
                f"job {record.earlier_stage[0]}, whose files job {record.admitted.job} takes, was forgotten"
            )
            raise invalid(f"{gone}; submit both anew")
        options = options | {"after_each" if record.document.after_each else "gather": earlier.admitted.job}
    document = parse_job(_changed(fields, options))
    if document.service != record.document.service:
        raise invalid("model would change the items, and a retry keeps them; submit a new job")
    return document


def retry_under_way(ledger: Ledger, record: JobRecord, document: JobDocument) -> int | None:
    """The open job that an earlier copy of this request made."""
    retry = ledger.open.get(record.retried_as or 0)
    if retry and record.admitted.token in retry.admitted.lineage and retry.admitted.spec == document.packed():
        return retry.admitted.job
    return None


def retry_reference(record: JobRecord) -> str:
    return f"{record.admitted.job}.{record.admitted.token}"


def linked_to_retried(record: JobRecord, admitted: Admitted) -> Admitted:
    if len(record.admitted.lineage) >= LONGEST_CHAIN or record.appended or not _same_items(record, admitted):
        raise invalid(f"it is not a retry that job {record.admitted.job} can have")
    kept = {token: size for token, size in record.sizes.items() if token in (*record.tokens, admitted.upload)}
    sizes = admitted.sizes | kept if admitted.owner else {}
    return admitted.model_copy(
        update={"retry_of": record.admitted.job, "lineage": list(record.tokens), "sizes": sizes}
    )


def _same_items(record: JobRecord, admitted: Admitted) -> bool:
    old, new = codec.unpack(record.admitted.spec), codec.unpack(admitted.spec)
    # Packed, since NaN is not equal to itself.
    same = (codec.pack(old.get(name)) == codec.pack(new.get(name)) for name in _ITEM_FIELDS)
    return admitted.total == record.admitted.total and all(same)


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
        fields = {name: value for name, value in fields.items() if name not in ("code", "callable")}
    if options.get("python") or {"program", "model"} & {*new}:
        fields = {name: value for name, value in fields.items() if name not in _ENVIRONMENT_FIELDS}
    elif options.get("requirements") is not None:
        fields.pop("python", None)
    if new or "cwd" in options:
        options.setdefault("cwd_optional", None)
    model = options.get("model")
    if isinstance(model, dict) and model.keys() & _SIZED_FROM and "path" in fields.get("model", ()):
        # The old figures were read for another model, so a member has to read them anew.
        kept = {name: each for name, each in fields["model"].items() if name in _MODEL_OPTIONS}
        fields = fields | {"model": kept}
    for name in _MERGED_BY_KEY:
        if isinstance(options.get(name), dict):
            options[name] = _without_none(fields.get(name, {}) | options[name])
    if isinstance(sent := options.get("send"), list) and not options.get("sent_from"):
        # They are laid over the job's, which then no longer follow from any paths.
        options["sent_from"] = None
        paths = [each.get("path") for each in sent if isinstance(each, dict) and not each.get("archive")]
        options["send"] = [each for each in fields.get("send", []) if each["path"] not in paths] + sent
    return _without_none(fields | options)


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _dependencies(ledger: Ledger, record: JobRecord) -> dict[str, list[int]]:
    """A later stage waits for the retries of the stages before it."""
    after = [latest for job in record.document.after if (latest := _latest(ledger, job))]
    after_any = [latest for job in record.document.after_any if (latest := _latest(ledger, job))]
    for each in after:
        if each.final and each.outcome is not JobState.DONE:
            job = each.admitted.job
            raise invalid(
                f"job {record.admitted.job} comes after job {job}, which ended {each.outcome}; "
                f"retry job {job} first, or give after_any to run all the same"
            )
    stages = {"after": after, "after_any": after_any}
    return {name: [each.admitted.job for each in jobs if not each.final] for name, jobs in stages.items()}


def _latest(ledger: Ledger, job: int) -> JobRecord | None:
    """None when it was forgotten, and with it how the stage ended."""
    record = ledger.job(job)
    while record and record.retried_as:
        record = ledger.retry_of(record)
    return record

"""Retries a job with its code and its sent files as they are now, since the usual cure is to edit one."""

import os
from pathlib import Path
from typing import Any
from uuid import uuid4

from meshd.client.builder import with_environment, with_job_ids, with_needs
from meshd.client.bundle import FileBundle
from meshd.client.code import code_of_retry
from meshd.client.connection import JobProxy
from meshd.client.environment import read_requirements
from meshd.client.items import items_for_files
from meshd_protocol import codec
from meshd_protocol.answers import JobCode, Retried
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.files import SentFrom
from meshd_protocol.models import validate

_MAX_NAMED = 3


async def retry(job: JobProxy, changes: dict[str, Any]) -> Retried:
    # The key makes one job of a request that is repeated.
    options = {"idempotency_key": uuid4().hex} | {k: v for k, v in changes.items() if v is not None}
    options = with_needs(with_environment(options))
    options |= await with_job_ids(job.connection, options)
    if isinstance(options.get("requirements"), str | os.PathLike):
        options["requirements"] = read_requirements(Path(options["requirements"]))
    if options.get("environment") is False:
        options["environment"] = None
    try:
        answer = await _request(job, options.copy())
    except MeshdError as error:
        if error.code != ErrorCode.UNKNOWN_UPLOAD:
            raise
        # The store had it, and then the leader changed and the last job to use it was forgotten.
        answer = await _request(job, options.copy())
    for old, new in answer.stages.items():
        job.connection.notify(f"job {old}, a stage of the same pipeline, is retried as job {new}")
    return answer


async def _request(job: JobProxy, options: dict[str, Any]) -> Retried:
    named = validate(JobCode, await job.call("code"))
    given = {name: options.pop(name) for name in ("send", "stdin", "exclude") if name in options}
    files = FileBundle(given.get("send", ()), given.get("stdin"), given.get("exclude", ()))
    stages = {}
    if named.ended:
        stages[named.job] = await _up_to_date(JobProxy(job.connection, named.job), named, files, options)
    elif given:
        raise MeshdError(
            ErrorCode.NOT_FINAL, f"job {named.job} has not ended; wait for it, or cancel it first"
        )
    for other in (JobProxy(job.connection, each) for each in named.stages):
        stages[other.id] = await _up_to_date(
            other, validate(JobCode, await other.call("code")), FileBundle(()), {}
        )
    return validate(Retried, await job.call("retry", options=options, stages=stages))


async def _up_to_date(
    job: JobProxy, earlier: JobCode, files: FileBundle, options: dict[str, Any]
) -> dict[str, Any]:
    """Uploads `files`, and those of the job's own that have changed. Returns the fields that name them."""
    notify, adds = job.connection.notify, files.sends
    read_again = not (earlier.send or earlier.send_each)
    # Another person's document could name any file of the caller's.
    if (
        earlier.sent_from
        and not files.references
        and all(map(_is_here, earlier.sent_from))
        and await job.is_own()
    ):
        try:
            files.lay_over(earlier.sent_from)
            read_again = True
        except MeshdError as error:
            notify(f"{error}; so the files of job {job.id} are used as they were sent")
    if files.templates:
        files.items = await items_for_files(job, unsuccessful=True)
    fields = await files.upload(job.connection, quiet=not adds)
    if not read_again:
        fields |= {"sent_from": None} if adds else {}
    elif "sent_from" in fields:
        fields.setdefault("send", [])
        before = {(each.path, each.sha256) for each in earlier.send}
        edited = (each["path"] for each in fields["send"] if (each["path"], each["sha256"]) not in before)
        if not adds and (names := sorted({*edited, *files.uploaded})):
            more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
            notify(f"changed since job {job.id}, and sent again: {', '.join(names[:_MAX_NAMED])}{more}")
    if "code" not in options:
        fields["code"] = code_of_retry(earlier, codec.unpack(codec.pack(options)), files.paths)
    return fields


def _is_here(origin: SentFrom) -> bool:
    """Whether this is the folder that the job was sent from, and not one of that name on another machine."""
    return os.path.isdir(origin.folder) and os.stat(origin.folder).st_ino == origin.inode

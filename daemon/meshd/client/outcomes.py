"""What a function's calls gave, as Python objects: values, exceptions, and what they printed.

It unpickles, so it is only for the caller's own jobs.
"""

import codecs
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, NamedTuple

from meshd.client.connection import JobProxy
from meshd.client.progress import MapProgress
from meshd.client.results import BatchSlice, ItemFailedError, JobFailedError, read_pages
from meshd.runner import objects
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobState
from meshd_protocol.limits import KIB
from meshd_protocol.results import stored_outputs, with_text

# A smaller map keeps its values and logs, like any other job.
_MAX_KEPT_BYTES = 16 * KIB


class Outcomes(NamedTuple):
    """Consecutive items from `start`, still pickled. `blobs` and `details` are by offset."""

    job: int
    start: int
    plain: list[Any]
    details: dict[int, dict[str, Any]]
    blobs: dict[int, bytes | bytearray]
    failures: dict[int, dict[str, Any]]

    def open(self) -> tuple[list[Any], dict[int, BaseException]]:
        """Prints what the items printed. Returns their values, and the exceptions by offset."""
        values, errors = self.plain, dict[int, BaseException]()
        for offset, details in self.details.items():
            _echo(details)
            if offset in self.failures:
                errors[offset] = _raised(
                    ItemFailedError(self.job, self.failures[offset]), self.blobs.get(offset)
                )
            elif offset in self.blobs:
                try:
                    values[offset] = objects.loads(self.blobs[offset])
                except Exception as error:
                    error.add_note(f"while loading the value of item {self.start + offset} of job {self.job}")
                    errors[offset] = error
        return values, errors


async def outcomes_of(job: JobProxy, items: BatchSlice) -> Outcomes:
    count, failed = items.stop - items.start, items.failed
    values = items.body.values
    plain = values[items.offset : items.offset + count] if values else [None] * count
    offsets = sorted(at for at in items.body.details if items.offset <= at < items.offset + count)
    details = {at - items.offset: items.body.details[at] for at in offsets}
    if any("pickle" in each for each in details.values()) and not await job.is_own():
        raise invalid(f"its idempotency_key leads to job {job.id}, which is not yours; give another")
    blobs = {at: await blob_of(job, each) for at, each in details.items() if "pickle" in each}
    records = zip(failed, items.records(failed), strict=True)
    failures = {position - items.start: with_text(without_pickle(record)) for position, record in records}
    return Outcomes(job.id, items.start, plain, details, blobs, failures)


async def blob_of(job: JobProxy, details: dict[str, Any]) -> bytes | bytearray:
    if not (stored := stored_outputs(details).get("pickle")):
        return bytes(details["pickle"])
    blob = bytearray()
    async for chunk in job.chunks(stored.name, stored.chunks):
        blob += chunk
    return blob


def without_pickle(record: dict[str, Any]) -> dict[str, Any]:
    own = ("pickle", "stored") if "pickle" in record.get("stored", ()) else ("pickle",)
    return {key: value for key, value in record.items() if key not in own}


def has_objects(record: dict[str, Any]) -> bool:
    given = record.get("input")
    return "pickle" in record or (type(given) is dict and objects.PICKLE in given)


async def with_objects(job: JobProxy, record: dict[str, Any]) -> dict[str, Any]:
    """Gives a record its exact `value` and `input`, or its `exception`. Another person's stays plain."""
    opened = without_pickle(record)
    if not await job.is_own():
        return opened
    if type(given := record.get("input")) is dict and objects.PICKLE in given:
        # It may hold what `put` has sent, which only an item can open.
        with suppress(Exception):
            opened["input"] = objects.loads(given[objects.PICKLE])
    if "pickle" in record and record["ok"]:
        opened["value"] = objects.loads(await blob_of(job, record))
    elif "pickle" in record:
        opened["exception"] = _raised(ItemFailedError(job.id, with_text(opened)), record["pickle"])
    return opened


def _echo(details: dict[str, Any]) -> None:
    for key, stream in (("log_stdout", sys.stdout), ("log_stderr", sys.stderr)):
        if stream and (printed := details.get(key)):
            stream.write(codecs.decode(printed, errors="replace"))
            stream.flush()


def _raised(failure: ItemFailedError, blob: bytes | bytearray | None) -> BaseException:
    """The item's own exception, if it loads here. Its cause is the failure, with the remote traceback."""
    with suppress(Exception):
        if blob and isinstance(error := objects.loads(blob), BaseException):
            error.__cause__ = failure
            return error
    return failure


def also_item_failure(error: BaseException) -> BaseException:
    """Makes an item's own exception an `ItemFailedError` too, so that one handler catches any of them."""
    failure, kind = error.__cause__, type(error)
    if not isinstance(failure, ItemFailedError):
        return error
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        # These would end the caller's loop, or its program, as if nothing had failed.
        return failure
    with suppress(Exception):
        own = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__init__", "__str__")}
        both = type(
            kind.__name__, (kind, ItemFailedError), own | {"__reduce__": lambda _: error.__reduce__()}
        )
        # A built-in one keeps fields such as `errno` where only its constructor can put them.
        built_in: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
        arguments = built_in.__reduce__(error)[1]
        joint: BaseException = built_in.__new__(both, *arguments)
        built_in.__init__(joint, *arguments)
        vars(joint).update(vars(failure) | vars(error))
        joint.__cause__ = failure
        return joint
    return failure


async def map_outcomes(job: JobProxy, progress: bool | None) -> AsyncGenerator[list[Outcomes], None]:
    """Yields every item's outcome for `map`, in order, a few at a time. Raises where one is missing."""
    position, size, left_files = 0, 0, False
    with MapProgress(progress) as bar:
        async for page in read_pages(job, inputs=False):
            bar.show(page.status)
            if not left_files and page.has_files:
                left_files = True
                job.connection.notify(
                    f"job {job.id} left files; to get them, call job({job.id}).fetch(folder)"
                )
            ready: list[Outcomes] = []
            for each in page.slices:
                if each.start != position:
                    yield ready
                    raise JobFailedError(page.status)
                ready.append(await outcomes_of(job, each))
                position, size = each.stop, size + each.source.batch.size + each.source.batch.files_size
                if each.source.batch.files_size or each.failed:
                    # These can be large, so each is handed over before the next is read.
                    yield ready
                    ready = []
            job.discarding = size > _MAX_KEPT_BYTES and not left_files
            yield ready
    if page.status.state is not JobState.DONE and (
        position < page.status.total or not position or job.is_open
    ):
        raise JobFailedError(page.status)
    job.consumed = job.discarding


def values_for_map(outcomes: Outcomes) -> tuple[list[Any], BaseException | None]:
    """The values before the first failure, and what to raise after them."""
    values, errors = outcomes.open()
    return (values[: min(errors)], also_item_failure(errors[min(errors)])) if errors else (values, None)

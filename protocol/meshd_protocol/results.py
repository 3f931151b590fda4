"""Results as members store them: a batch of items in columns, under a header that the leader folds."""

import base64
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from meshd_protocol import codec
from meshd_protocol.limits import KIB
from meshd_protocol.models import Count, Message, Name, Token, WireModel, validate
from meshd_protocol.ranges import NOTHING, Indexes, Ranges
from meshd_protocol.resources import Part

# Details that `logs` and an item's status show, and that are no part of its record.
MEASUREMENTS = ("seconds", "cpu_seconds", "peak_memory")
_DEBUG_DETAILS = frozenset((*MEASUREMENTS, "log_stdout", "log_stderr", "skipped", "no_retry", "outgrew"))
CHUNK_BYTES = 512 * KIB
# What tells one item's message from another's: quoted text, and words that hold a digit or a slash.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|[^\s:]*[\d/][^\s:]*""")
# The member of a record whose item never ran.
NO_MEMBER = "-"


class StoredObject(WireModel):
    """Bytes too large for one message, kept in numbered chunks under the job's token."""

    name: Token
    chunks: Count
    size: Count


class StoredOutput(StoredObject):
    """The beginning of a long stdout or stderr, in chunks of `CHUNK_BYTES`.

    The item's details hold the end of the output, and name this object under `stored`, by stream. They also
    say `truncated`, which a reader that joins the two leaves out.
    """

    # Whether the whole stream is UTF-8.
    text: bool


def stored_outputs(details: dict[str, Any]) -> dict[str, StoredOutput]:
    """Return the stored beginnings that an item's details or record name, by stream."""
    return {stream: validate(StoredOutput, each) for stream, each in details.get("stored", {}).items()}


def without_stored(record: dict[str, Any]) -> dict[str, Any]:
    """Drop `stored` and `truncated` from a record, for a reader that gets the stored beginnings too."""
    return {key: value for key, value in record.items() if key not in ("stored", "truncated")}


class RunUse(WireModel):
    """What the runs of a batch held and used, beside its `seconds`."""

    # On the member's wall clock.
    ended_at: float = Field(ge=0, le=1e11)
    millicpus: Count
    device_millis: Count = 0
    cpu_seconds: float = Field(0, ge=0, le=1e12)
    peak_memory: Count = 0
    # The run was stopped because the machine's owner wanted it, or its device, back.
    taken_back: bool = False


class ResultBatch(Message):
    """The results of some items of one lease. Its body is inline, or `spilled` to an object if large."""

    job: Count
    token: Token
    lease: Token
    member: Name
    attempt: Count
    items: Ranges
    failed: Ranges = NOTHING
    # Failed items that are not tried again, whatever attempts they have left.
    spent: Ranges = NOTHING
    # Its one item was killed for using more than this much memory, and may run again with more.
    outgrew: Count = 0
    # The cause of the first failure, in one line.
    error: str | None = None
    seconds: float = Field(ge=0)
    # Format 1 has none.
    use: RunUse | None = None
    body: bytes = b""
    spilled: StoredObject | None = None
    part: Part | None = None
    # In a batch with no `items`: an item that was stopped from outside. The body holds its output so far.
    stopped: Ranges = NOTHING
    # In a batch with no `items`: an item whose checkpoint has been saved or, with `error`, could not be.
    saving: Ranges = NOTHING
    # The size of that checkpoint, and which part of a gang it is of.
    saved_bytes: Count = 0
    saved_rank: Count = 0
    # Its items have all succeeded, and left no output, value or file.
    blank: bool = False
    # The bytes of its items' collected files and stored outputs. They count towards the job's quota.
    files_size: Count = 0
    # For a job that is `open`, the names of those objects, which go when the batch does.
    objects: list[Token] = Field(default_factory=list)

    @property
    def size(self) -> int:
        return self.spilled.size if self.spilled else len(self.body)


@dataclass(frozen=True)
class Body:
    """A batch's body: columns with one entry for each of its items. `details` is sparse, by offset."""

    inputs: list[Any] | None = None
    values: list[Any] | None = None
    details: dict[int, dict[str, Any]] = field(default_factory=dict)
    # How the items were run, for debugging.
    run: dict[str, Any] | None = None

    def packed(self) -> bytes:
        return codec.pack(vars(self))

    def packed_with(self, values: list[bytes], count: int) -> bytes:
        """Pack it with `count` values that are packed already."""
        columns = {name: column for name, column in vars(self).items() if name != "values"}
        return codec.pack_with(columns, "values", values, count)

    @classmethod
    def unpacked(cls, data: bytes, *, inputs: bool = True) -> "Body":
        if not data:
            return cls()
        if inputs:
            columns = codec.unpack(data)
        else:
            packed = codec.packed_fields(data)
            columns = {name: codec.unpack(each) for name, each in packed.items() if name != "inputs"}
        details = columns.get("details") or {}
        return cls(columns.get("inputs"), columns.get("values"), details, columns.get("run"))


def records(batch: ResultBatch, body: Body, items: Ranges, indexes: Indexes) -> Iterator[dict[str, Any]]:
    """Yield a record for each of `items`, a subset of the batch. Outputs stay bytes."""
    offsets = (offset for span in items.offsets_in(batch.items) for offset in range(*span))
    return records_at(batch, body, items, indexes, offsets)


def records_at(
    batch: ResultBatch, body: Body, items: Ranges, indexes: Indexes, offsets: Iterable[int]
) -> Iterator[dict[str, Any]]:
    """Yield the records of `items`, given their `offsets` in the batch's columns."""
    for position, index, offset in zip(items, indexes.of(items), offsets, strict=True):
        ok = position not in batch.failed
        record = {"index": index, "ok": ok, "member": batch.member, "attempt": batch.attempt}
        if body.inputs is not None:
            record["input"] = body.inputs[offset]
        if ok and body.values is not None:
            record["value"] = body.values[offset]
        if details := body.details.get(offset):
            record |= details
            for key in details.keys() & _DEBUG_DETAILS:
                del record[key]
        yield record


def with_text(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record as the API gives it: an output is text if it is UTF-8, and base64 if it is not."""
    decoded = dict(record)
    for stream in ("stdout", "stderr"):
        if stream in decoded:
            try:
                decoded[stream] = decoded[stream].decode()
            except UnicodeDecodeError:
                decoded[f"{stream}_base64"] = base64.b64encode(decoded.pop(stream)).decode()
    return decoded


def likeness(error: str) -> str:
    """Return an error without its particulars, so that like errors compare equal."""
    return _PARTICULARS.sub("0", error)

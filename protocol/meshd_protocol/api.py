"""Requests to the leader on `<fleet>.api.<verb>`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool, WithJsonSchema

from meshd_protocol import limits
from meshd_protocol.models import Count, Name, Token, Written
from meshd_protocol.placement import ModelSpec
from meshd_protocol.ranges import Ranges
from meshd_protocol.units import Duration

LONGEST_WAIT = 60.0


def _cursor(value: object) -> Ranges:
    if isinstance(value, Ranges):
        return value
    if not value or value == "c":
        return Ranges()
    try:
        return Ranges.checked([int(bound) for bound in str(value).removeprefix("c").split(".")])
    except ValueError:
        raise ValueError("is not one that an earlier page gave") from None


Cursor = Annotated[Ranges, BeforeValidator(_cursor), WithJsonSchema({"type": ["string", "null"]})]
# `true` waits as long as the leader allows.
Wait = Annotated[
    Duration,
    BeforeValidator(lambda v: v * LONGEST_WAIT if isinstance(v, bool) else v),
    WithJsonSchema({"type": ["number", "string", "boolean"]}),
]


class Request(Written):
    pass


class JobRequest(Request):
    job: Count


class StatusRequest(JobRequest):
    index: Count | None = None


class WaitRequest(JobRequest):
    timeout: Duration = LONGEST_WAIT


class ResultsRequest(JobRequest):
    cursor: Cursor = Field(Ranges(), json_schema_extra={"default": None})
    wait: Wait = 0
    # Stop at the first unfinished item, rather than pass over it.
    in_order: StrictBool = False
    failed: StrictBool = False
    # Stored batches in place of records: the leader then decodes nothing. For meshd's own client.
    batches: StrictBool = False


class RecordRequest(JobRequest):
    """One item's record as JSON text, in pieces, however large it is."""

    index: Count
    offset: Count = 0


class LogsRequest(JobRequest):
    index: Count | None = None
    # Without it: an item's latest attempt and those that follow, or every attempt of a whole job.
    attempt: Annotated[Count, Field(ge=1)] | None = None
    rank: Count | None = None
    cursor: str | None = None
    wait: Wait = 0


class EndpointsRequest(JobRequest):
    # For a replica to be ready, and none to be still starting.
    wait: Wait = 0


class RetryRequest(JobRequest):
    """`options` are fields of a job document. `needs`, `env` and `send` add to the old job's."""

    options: dict[str, Any] = {}


class ExplainRequest(JobRequest):
    pass


class CancelRequest(JobRequest):
    pass


class ForgetRequest(JobRequest):
    # Delete its results, inputs and files, and keep its status.
    keep_status: StrictBool = False


class DownloadRequest(JobRequest):
    object: Token
    chunk: Count


class UploadRequest(Request):
    upload: Token | None = None
    offset: int = Field(0, ge=0, le=limits.ITEMS)
    inputs: list[Any] = Field(min_length=1)


class AttendRequest(Request):
    """Says that the client of these attached jobs is still there."""

    jobs: list[Count]


class CheckpointsRequest(JobRequest):
    # The `next` of the last answer.
    after: Count = 0


class CodeRequest(JobRequest):
    pass


class JobsRequest(Request):
    after: Count = 0
    # In place of a page by id: this many, with running jobs first, then waiting ones, then the last to end.
    current: Annotated[Count, Field(ge=1, le=limits.PAGE_ROWS)] | None = None


class StoreRequest(Request):
    pass


class EventsRequest(Request):
    pass


class SizeModelRequest(Request):
    """Has a member that holds the model's files fill in its figures."""

    model: ModelSpec
    members: list[Name] | None = None


class MembersRequest(Request):
    after: str = ""


class MemberRequest(Request):
    member: Name


class CordonRequest(MemberRequest):
    pass


class UncordonRequest(MemberRequest):
    pass


class DrainRequest(MemberRequest):
    timeout: Duration | None = None


REQUESTS: dict[str, type[Request]] = {
    "status": StatusRequest,
    "wait": WaitRequest,
    "results": ResultsRequest,
    "record": RecordRequest,
    "logs": LogsRequest,
    "endpoints": EndpointsRequest,
    "retry": RetryRequest,
    "attend": AttendRequest,
    "checkpoints": CheckpointsRequest,
    "code": CodeRequest,
    "explain": ExplainRequest,
    "cancel": CancelRequest,
    "forget": ForgetRequest,
    "download": DownloadRequest,
    "upload": UploadRequest,
    "jobs": JobsRequest,
    "events": EventsRequest,
    "store": StoreRequest,
    "size": SizeModelRequest,
    "members": MembersRequest,
    "cordon": CordonRequest,
    "uncordon": UncordonRequest,
    "drain": DrainRequest,
}

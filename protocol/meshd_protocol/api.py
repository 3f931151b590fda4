"""Requests to the leader on `<fleet>.api.<verb>`. `VERBS` gives each one's request and answers."""

from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, StrictBool, WithJsonSchema

from meshd_protocol import answers, limits
from meshd_protocol.files import Bytes, FileProgress, Sha256
from meshd_protocol.fleet import MemberView
from meshd_protocol.history import ItemPage, Timeline, UsageKey, UsageTable
from meshd_protocol.job import JobDocument, JobState, Positive
from meshd_protocol.membership import PasswordHash
from meshd_protocol.models import Count, InputModel, Name, Token, WireModel
from meshd_protocol.people import Amount, PersonName, PersonView, Priority
from meshd_protocol.placement import ModelSpec
from meshd_protocol.ranges import Ranges
from meshd_protocol.terminal import TERMINAL_BYTES, TerminalOutput, TerminalSize
from meshd_protocol.units import Duration, Size

LONGEST_WAIT = 60.0


def _parse_cursor(value: object) -> Ranges:
    if isinstance(value, Ranges):
        return value
    if not value or value == "c":
        return Ranges()
    try:
        return Ranges.checked([int(bound) for bound in str(value).removeprefix("c").split(".")])
    except ValueError:
        raise ValueError("is not one that an earlier page gave") from None


Cursor = Annotated[Ranges, BeforeValidator(_parse_cursor), WithJsonSchema({"type": ["string", "null"]})]
# `true` waits as long as the leader allows.
Wait = Annotated[
    Duration,
    BeforeValidator(lambda wait: (LONGEST_WAIT if wait else 0.0) if isinstance(wait, bool) else wait),
    WithJsonSchema({"type": ["number", "string", "boolean"]}),
]


class Request(InputModel):
    """The base of every request."""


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
    # An earlier cursor. In an `open` job, the records and inputs of its items are deleted.
    discard: Cursor = Field(Ranges(), json_schema_extra={"default": None})
    # Stored batches in place of records: the leader then decodes nothing. For meshd's own client.
    batches: StrictBool = False


class AppendRequest(JobRequest):
    """Adds items to an `open` job. With `offset`, `key` or a message id, a repeat adds nothing."""

    inputs: list[Any] = Field(min_length=1)
    # The number of items that the job has before these. It suits a job with one writer.
    offset: Count | None = None
    key: Name | None = None
    # The uploads that pickled inputs name. Those in `keep` stay when the items' results are discarded.
    objects: list[Sha256] = Field(default_factory=list, max_length=1000)
    keep: list[Sha256] = Field(default_factory=list, max_length=1000)


class CloseRequest(JobRequest):
    """Says that an `open` job gets no more items, so that it ends once it has run them."""


class RecordRequest(JobRequest):
    """Asks for one item's record as JSON text, in pieces, however large it is."""

    index: Count
    offset: Count = 0


class LogsRequest(JobRequest):
    index: Count | None = None
    # Unset: an item's latest attempt and those that follow, or every attempt of a whole job.
    attempt: Annotated[Count, Field(ge=1)] | None = None
    rank: Count | None = None
    cursor: str | None = None
    wait: Wait = 0
    # Leave out the ended runs that are their items' records, for a reader who reads those too.
    unrecorded: StrictBool = False
    # With no cursor or index, begin at the last result that was stored.
    latest: StrictBool = False


class FilesRequest(JobRequest):
    """Lists the collected files of the items that have succeeded, but for those that `cursor` has."""

    cursor: Cursor = Field(Ranges(), json_schema_extra={"default": None})


class InputsRequest(JobRequest):
    # The `next` of the last answer.
    after: Count = 0
    # Only the items that a retry would run.
    unsuccessful: StrictBool = False


class TerminalRequest(JobRequest):
    """Types into the job's terminal, resizes it, or reads it. The fields are those of `TerminalInput`."""

    run: Token | None = None
    typed_at: Count = 0
    typed: Annotated[Bytes, Field(max_length=TERMINAL_BYTES)] = b""
    size: TerminalSize | None = None
    shown: Count | None = None
    wait: Wait = 0


class EndpointsRequest(JobRequest):
    # How long to wait until a replica is ready, and none is still starting.
    wait: Wait = 0
    # Counts as a request to the service, and so starts an idle one.
    wake: StrictBool = False


class ServicesRequest(Request):
    """Lists the open services that the caller may call."""

    after: Count = 0
    # Those of them that the caller has requests for. An idle one starts, and none of them falls idle.
    wake: list[Count] = Field(default_factory=list, max_length=limits.PAGE_ROWS)


class RetryRequest(JobRequest):
    """Runs unsuccessful items again. `options` are job fields; `needs`, `env` and `send` add to the old."""

    options: dict[str, Any] = {}
    # By job, more of them, for any stage of its pipeline that runs again with it.
    stages: dict[int, dict[str, Any]] = {}


class ExplainRequest(JobRequest):
    """Asks for each member's score for a job, or why it cannot run the job."""


class CancelRequest(JobRequest):
    """Stops a job's running items, and starts no more. With `index`, only that item."""

    index: Count | None = None


class HoldRequest(JobRequest):
    """Starts no more items of the job. Those that run go on."""


class ReleaseRequest(JobRequest):
    """Lets a held job go on."""


class UpdateRequest(JobRequest):
    """Changes the fields that it names. Null puts one back to its default."""

    max_parallel: Positive | None = None
    priority: Priority | None = None


class FindRequest(Request):
    """Asks for the caller's latest job of a name. `user` counts where the bus does not know the caller."""

    name: Name
    user: Name | None = None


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
    """Asks where the code and the files of a job came from."""


class JobsRequest(Request):
    after: Count = 0
    # In place of a page by id: this many, with running jobs first, then waiting ones, then the last to end.
    current: Annotated[Count, Field(ge=1, le=limits.PAGE_ROWS)] | None = None
    # With `current`, how many to pass over.
    skip: Count = 0
    user: Name | None = None
    states: list[JobState] | None = Field(None, max_length=len(JobState))
    # A Unix time. Jobs that had ended by then are left out.
    since: float | None = None


class ItemsRequest(JobRequest):
    # The `next` of the last answer.
    after: Count = 0
    most: Annotated[Count, Field(ge=1, le=2000)] = 2000


class TimelineRequest(JobRequest):
    """Asks when and where a job's items have run."""


class UsageRequest(Request):
    by: UsageKey = "user"
    # A Unix time, whose whole day in UTC counts.
    since: Annotated[float, Field(ge=0, le=1e11)] = 0


class StoreRequest(Request):
    """Asks how full the store's streams are."""


class EventsRequest(Request):
    """Asks for the latest events that this leader has logged."""


class SizeModelRequest(Request):
    """Asks a member that holds a model's files to read its sizes from them."""

    model: ModelSpec
    members: list[Name] | None = None
    hub_token: str | None = Field(None, repr=False)


class MembersRequest(Request):
    after: str = ""
    # How old a row may be. A large fleet's watchers then share the cost of describing it.
    max_age: Duration = 0


class MemberRequest(Request):
    member: Name


class CordonRequest(MemberRequest):
    """Gives a member no new work."""


class UncordonRequest(MemberRequest):
    """Lets a cordoned or drained member take work again."""


class DrainRequest(MemberRequest):
    timeout: Duration | None = None


class InviteRequest(Request):
    """Lets one machine join. It logs in to the bus as `invitation:<id>`, with the password of this hash."""

    id: Token
    password_hash: PasswordHash = Field(repr=False)
    expires: Annotated[Duration, Field(gt=0, le=30 * 86_400)] = 86_400
    settings: str = Field("", max_length=32 * limits.KIB, repr=False)


class JoinRequest(Request):
    """Trades an invitation for a member's login. With no hash, it only asks whether it could."""

    member: Name
    # That of its state directory, if it has been a member before.
    id: Token | None = None
    password_hash: PasswordHash | None = Field(None, repr=False)


class RevokeRequest(Request):
    """Ends a member's login. With no member, it ends the login that members share."""

    member: Name | None


class ForgetMemberRequest(Request):
    member: Name


class BusRequest(Request):
    """Asks where the bus's servers are."""


class BackupRequest(Request):
    """Keeps the leader from deleting anything for half a minute, so that the streams can be copied."""

    backup: Token
    # With `data`, the journal, the submissions and the snapshots may be compacted again.
    keep: Literal["everything", "data", "nothing"] = "everything"


class WhoamiRequest(Request):
    """Asks who the caller is, and what they may hold."""


class UsersRequest(Request):
    """Asks for the fleet's people."""


class UserRequest(Request):
    user: PersonName


class AddUserRequest(UserRequest):
    admin: StrictBool = False


class SetUserRequest(UserRequest):
    """Changes the limits that it names. Null puts one back to its default."""

    admin: StrictBool | None = None
    max_cpus: Amount | None = None
    max_gpus: Amount | None = None
    max_bytes: Size | None = None
    max_priority: Priority | None = None


class RemoveUserRequest(UserRequest):
    """Ends a person's login, and cancels their open jobs."""


class LoginRequest(UserRequest):
    """A member asks for the login of someone on its machine."""


class Access(Enum):
    """Who may make a request. A caller in the daemons' own account may make any but `join`."""

    # Any person. What the answer says of other people's work is left out.
    ANYONE = auto()
    # The owner of each job that it names, and administrators.
    OWNER = auto()
    # The same, and everyone if the job is `shared`.
    CALLER = auto()
    ADMIN = auto()
    MEMBER = auto()
    INVITED = auto()


class Verb(NamedTuple):
    access: Access
    request: type[InputModel]
    answers: list[type[WireModel]]


VERBS = {
    "submit": Verb(Access.ANYONE, JobDocument, [answers.Accepted]),
    "append": Verb(Access.OWNER, AppendRequest, [answers.Added]),
    "close": Verb(Access.OWNER, CloseRequest, [answers.JobStatus]),
    "status": Verb(Access.ANYONE, StatusRequest, [answers.JobStatus, answers.ItemStatus]),
    "wait": Verb(Access.ANYONE, WaitRequest, [answers.JobStatus]),
    "results": Verb(Access.OWNER, ResultsRequest, [answers.RecordPage, answers.BatchPage]),
    "record": Verb(Access.OWNER, RecordRequest, [answers.RecordPiece]),
    "logs": Verb(Access.OWNER, LogsRequest, [answers.LogPage]),
    "endpoints": Verb(Access.CALLER, EndpointsRequest, [answers.Endpoints]),
    "services": Verb(Access.ANYONE, ServicesRequest, [answers.ServicePage]),
    "retry": Verb(Access.OWNER, RetryRequest, [answers.Retried]),
    "attend": Verb(Access.OWNER, AttendRequest, [answers.Attended]),
    "checkpoints": Verb(Access.OWNER, CheckpointsRequest, [answers.Checkpoints]),
    "code": Verb(Access.OWNER, CodeRequest, [answers.JobCode]),
    "explain": Verb(Access.OWNER, ExplainRequest, [answers.Explanation]),
    "cancel": Verb(Access.OWNER, CancelRequest, [answers.JobStatus]),
    "hold": Verb(Access.OWNER, HoldRequest, [answers.JobStatus]),
    "release": Verb(Access.OWNER, ReleaseRequest, [answers.JobStatus]),
    "update": Verb(Access.OWNER, UpdateRequest, [answers.JobStatus]),
    "find": Verb(Access.ANYONE, FindRequest, [answers.JobStatus]),
    "files": Verb(Access.OWNER, FilesRequest, [answers.FilesPage]),
    "inputs": Verb(Access.OWNER, InputsRequest, [answers.InputsPage]),
    "items": Verb(Access.OWNER, ItemsRequest, [ItemPage]),
    "timeline": Verb(Access.OWNER, TimelineRequest, [Timeline]),
    "usage": Verb(Access.ANYONE, UsageRequest, [UsageTable]),
    "terminal": Verb(Access.OWNER, TerminalRequest, [TerminalOutput]),
    "forget": Verb(Access.OWNER, ForgetRequest, [answers.Forgot]),
    "download": Verb(Access.OWNER, DownloadRequest, [answers.Downloaded]),
    "upload": Verb(Access.ANYONE, UploadRequest, [answers.Uploaded, FileProgress]),
    "jobs": Verb(Access.ANYONE, JobsRequest, [answers.JobPage]),
    "events": Verb(Access.ANYONE, EventsRequest, [answers.FleetEvents]),
    "store": Verb(Access.ANYONE, StoreRequest, [answers.StoreUse]),
    "size": Verb(Access.ANYONE, SizeModelRequest, [answers.SizedModel]),
    "members": Verb(Access.ANYONE, MembersRequest, [answers.MemberPage]),
    "cordon": Verb(Access.ADMIN, CordonRequest, [MemberView]),
    "uncordon": Verb(Access.ADMIN, UncordonRequest, [MemberView]),
    "drain": Verb(Access.ADMIN, DrainRequest, [MemberView]),
    "invite": Verb(Access.ADMIN, InviteRequest, [answers.BusServers]),
    "join": Verb(Access.INVITED, JoinRequest, [answers.Welcome]),
    "member_revoke": Verb(Access.ADMIN, RevokeRequest, [answers.LoginEnded]),
    "member_forget": Verb(Access.ADMIN, ForgetMemberRequest, [answers.LoginEnded]),
    "bus": Verb(Access.ANYONE, BusRequest, [answers.BusServers]),
    "backup": Verb(Access.MEMBER, BackupRequest, [answers.DeletionsHeld]),
    "whoami": Verb(Access.ANYONE, WhoamiRequest, [PersonView]),
    "users": Verb(Access.ANYONE, UsersRequest, [answers.People]),
    "user_add": Verb(Access.ADMIN, AddUserRequest, [answers.Login]),
    "user_set": Verb(Access.ADMIN, SetUserRequest, [PersonView]),
    "user_remove": Verb(Access.ADMIN, RemoveUserRequest, [answers.Removed]),
    "login": Verb(Access.MEMBER, LoginRequest, [answers.Login]),
}

"""The job document and a job's states."""

import hashlib
import shlex
from enum import StrEnum
from functools import cache, cached_property, lru_cache
from posixpath import basename
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator

from meshd_protocol import codec, limits
from meshd_protocol.command_text import Argv, Environment, FunctionName, OsText
from meshd_protocol.errors import over_limit
from meshd_protocol.files import Collect, Send
from meshd_protocol.indexes import Indexes
from meshd_protocol.models import Name, Token, Written, validate
from meshd_protocol.needs import Needs
from meshd_protocol.placement import ModelSpec
from meshd_protocol.tpu import SliceType
from meshd_protocol.units import Duration, format_size


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    CANCELLING = "cancelling"
    DONE = "done"
    DONE_WITH_FAILURES = "done-with-failures"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    REJECTED = "rejected"

    @property
    def final(self) -> bool:
        return self not in (JobState.WAITING, JobState.RUNNING, JobState.CANCELLING)


def _gang(value: object) -> int | str:
    if isinstance(value, str) and not value.strip().lstrip("-").isdecimal():
        return str(SliceType.parse(value))
    if isinstance(value, bool) or not isinstance(value, int | str) or not 1 <= int(value) <= limits.GANG:
        raise ValueError(f"should be a number of members from 1 to {limits.GANG:,}, or a TPU slice's type")
    return int(value)


Positive = Annotated[StrictInt, Field(ge=1, le=limits.ITEMS)]
JobIds = Annotated[list[Annotated[StrictInt, Field(ge=1, lt=2**62)]], Field(max_length=limits.DEPENDENCIES)]


class JobDocument(Written):
    program: Name | None = None
    args: list[OsText] = Field(default_factory=list)
    command: Argv | None = None
    function: FunctionName | None = None
    model: ModelSpec | None = None

    count: Annotated[StrictInt, Field(ge=0)] | None = None
    array: str | None = None
    inputs: list[Any] | None = None
    upload: Token | None = None
    append_input: StrictBool = False

    setup: Any = None
    batch: Annotated[StrictInt, Field(ge=1, le=limits.BATCH)] | None = None
    python: OsText | None = None
    runner_key: Name | None = None
    env: Environment = Field(default_factory=dict)
    cwd: OsText | None = None
    send: Send = Field(default_factory=list)
    collect: Collect = Field(default_factory=list)

    needs: Needs = Field(default_factory=Needs)
    members: Annotated[list[Name], Field(min_length=1)] | None = None
    prefer: dict[str, str] = Field(default_factory=dict)
    avoid: dict[str, str] = Field(default_factory=dict)
    gang: Annotated[int | str, BeforeValidator(_gang)] = 1
    replicas: Annotated[StrictInt, Field(ge=1, le=limits.REPLICAS)] | None = None
    strategy: Literal["binpack", "spread"] = "spread"

    attempts: StrictInt = Field(3, ge=1, le=100)
    timeout: Annotated[Duration, Field(gt=0)] | None = None
    deadline: Annotated[Duration, Field(gt=0)] | None = None
    grace: Duration = 10
    priority: StrictInt = Field(0, ge=-(10**9), le=10**9)
    max_parallel: Positive | None = None
    max_failures: Annotated[StrictInt, Field(ge=0, le=limits.ITEMS)] | None = None
    after: JobIds = Field(default_factory=list)
    after_any: JobIds = Field(default_factory=list)
    no_overlap: StrictBool = False
    checkpoint: StrictBool = False
    results: Literal["all", "failures", "none"] = "all"

    name: Name | None = None
    user: Name | None = None
    idempotency_key: Name | None = None

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if len(self._given("program", "command", "function", "model")) != 1:
            raise ValueError("a job needs exactly one of program, command, function and model")
        if len(sources := self._given("count", "array", "inputs", "upload")) > 1:
            raise ValueError(f"{' and '.join(sources)} cannot be combined; give one of them")
        if self.args and self.program is None and self.model is None:
            raise ValueError("args goes with program or model; a command holds its own arguments")
        if self.python and self.function is None:
            raise ValueError("python goes with function")
        if self.cwd is not None and not self.cwd.startswith("/"):
            raise ValueError(f"cwd: {self.cwd[:80]!r} is not an absolute path")
        try:
            _ = self.array is None or self.indexes
        except ValueError as error:
            raise ValueError(f"array: {error}") from None
        return self

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.service and (sources := self._given("count", "array", "inputs", "upload")):
            raise ValueError(f"{sources[0]} cannot be combined with a service; replicas says how many run")
        if self.model and self.gang != 1:
            raise ValueError(
                "gang cannot be combined with model; set model.distributed to use several members"
            )
        if self.model:
            self.model.check_arguments(self.args)
        if self.batch and self.command:
            raise ValueError("batch goes with a function")
        if self.batch and self.needs_port:
            raise ValueError("batch cannot be combined with a gang or a service, which run an item at a time")
        if self.batch and self.checkpoint:
            raise ValueError("checkpoint cannot be combined with batch; a checkpoint belongs to one item")
        if self.service and self.collect:
            raise ValueError("collect cannot be combined with a service, whose replicas never finish")
        return self

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes.of_job(self.array)

    @property
    def total(self) -> int:
        """The number of items. For an upload, only the store knows."""
        if self.service:
            return self.replicas or 1
        if self.array is not None:
            return self.indexes.total
        if self.inputs is not None:
            return len(self.inputs)
        return 1 if self.count is None else self.count

    @property
    def service(self) -> bool:
        """Its items are replicas: each is started again whenever it ends."""
        return self.replicas is not None or self.model is not None

    @property
    def needs_port(self) -> bool:
        """A service or a gang. Each of its leases has one item, and a port."""
        return self.service or self.gang != 1

    @cached_property
    def slice_type(self) -> SliceType | None:
        return SliceType.parse(self.gang) if isinstance(self.gang, str) else None

    @property
    def gang_size(self) -> int:
        return self.slice_type.hosts if self.slice_type else int(self.gang)

    @cached_property
    def slot_needs(self) -> Needs:
        """`needs`, with what a TPU slice implies: all the chips of each host."""
        if self.slice_type is None:
            return self.needs
        chips = self.needs.gpus or self.slice_type.chips_a_host
        return self.needs.model_copy(update={"backends": ["tpu"], "gpus": chips})

    @cached_property
    def label(self) -> str:
        """What runs, short enough for a table."""
        engine = self.model and " ".join(filter(None, (self.model.engine, basename(self.model.path or ""))))
        text = self.program or self.function or engine or shlex.join(self.command or ())
        return text if self.program or len(text) <= 60 else text[:57] + "..."

    @cached_property
    def program_key(self) -> str:
        """What item times and failures are kept under. Two users' `./run.sh` are two programs."""
        if self.program:
            return self.program
        extra = [self.model and self.model.path, self.args, [each.model_dump() for each in self.send]]
        identity = codec.pack(
            [self.command, self.function, self.python, self.cwd, self.env, *filter(None, extra)]
        )
        return f"{self.label} #{hashlib.sha256(identity).hexdigest()[:8]}"

    @cached_property
    def fields_used(self) -> frozenset[str]:
        needs = [f"needs.{name}" for name in _changed(self.needs)]
        return frozenset((*_changed(self), *needs))

    def packed(self) -> bytes:
        """Without defaults, so that an older member can read a job that uses nothing new."""
        return codec.pack(self.model_dump(include={*_changed(self)}, exclude_defaults=True))


def _changed(model: Written) -> list[str]:
    """The fields that differ from their defaults. Far quicker than a dump."""
    defaults = _defaults(type(model))
    return [name for name in model.model_fields_set if getattr(model, name) != defaults[name]]


@cache
def _defaults(model: type[Written]) -> dict[str, Any]:
    return {name: field.get_default(call_default_factory=True) for name, field in model.model_fields.items()}


KNOWN_FIELDS = (*JobDocument.model_fields, *(f"needs.{name}" for name in Needs.model_fields))


def parse_job(data: object) -> JobDocument:
    """Checks a submitted document against the model and the stated limits."""
    document = validate(JobDocument, data)
    if document.total > limits.ITEMS:
        raise over_limit(f"the job has more items than the limit of {limits.ITEMS:,}")
    assert isinstance(data, dict)
    size = len(codec.pack({name: value for name, value in data.items() if name != "inputs"}))
    if size > limits.SPEC_BYTES:
        raise over_limit(
            f"the job without its inputs is {format_size(size)}, "
            f"over the limit of {format_size(limits.SPEC_BYTES)}"
        )
    return document


@lru_cache(maxsize=32)
def unpacked_job(spec: bytes) -> JobDocument:
    """Remembered, since a job's document comes again with each of its leases."""
    return codec.decode(JobDocument, spec)

"""Messages that tail a member's running items: how each was started, and what it has printed so far.

A run's stdout and stderr are each one stream of bytes, counted from 0. A live tail and the stored batch
give offsets into the same two streams, so a reader passes from one to the other without repeating a byte.
"""

from pydantic import Field

from meshd_protocol.limits import KIB
from meshd_protocol.models import Count, Message, Token, Wire

TAIL_BYTES = 512 * KIB
TAIL_RUNS = 256


class Offsets(Wire):
    """How many bytes of one run's output a reader has already. `item` is a position."""

    lease: Token
    item: Count
    stdout: Count = 0
    stderr: Count = 0


class TailRequest(Message):
    """Asks a member, on its `tail` subject, for the output of running items. It replies with a `Tail`."""

    token: Token
    # None asks for every running item of the job.
    item: Count | None = None
    # A run that is not listed is read from 0.
    offsets: list[Offsets] = []
    # The limit on output, over all the runs in the reply.
    most_bytes: int = Field(TAIL_BYTES, ge=0, le=TAIL_BYTES)


class Output(Wire):
    """A piece of a stream. It begins `at` the offset asked for, or later if the member has dropped bytes."""

    at: Count = 0
    data: bytes = b""
    # Where the stream ends for now.
    end: Count = 0


class LiveRun(Wire):
    lease: Token
    item: Count
    attempt: Count
    rank: Count | None = None
    seconds: float = Field(0, ge=0)
    arguments: list[str] | None = None
    directory: str | None = None
    devices: list[str] = []
    peak_memory: Count | None = None
    stdout: Output = Field(default_factory=Output)
    stderr: Output = Field(default_factory=Output)


class Tail(Message):
    """The answer to a `TailRequest`: items that are running now, and at most `TAIL_RUNS` of them."""

    runs: list[LiveRun] = []

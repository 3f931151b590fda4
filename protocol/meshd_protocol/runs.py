"""A member's running items, for debugging: how each was started, and what it has printed so far.

A run's stdout and stderr are each one stream of bytes, counted from 0. A live tail and the stored batch
give offsets into the same two streams, so a reader passes from one to the other without repeating a byte.
"""

from pydantic import Field

from meshd_protocol.limits import KIB
from meshd_protocol.models import Count, Message, Token, Wire

TAIL_BYTES = 512 * KIB
TAIL_RUNS = 256


class Offsets(Wire):
    """How much of one run a reader has. `item` is a position."""

    lease: Token
    item: Count
    stdout: Count = 0
    stderr: Count = 0


class TailRequest(Message):
    """From the leader, on a member's `tail` subject. The member replies with a `Tail`."""

    token: Token
    # None asks for every running item of the job.
    item: Count | None = None
    # A run that is not listed is read from 0.
    offsets: list[Offsets] = []
    # Of output, over all the runs in the reply.
    most_bytes: int = Field(TAIL_BYTES, ge=0, le=TAIL_BYTES)


class Output(Wire):
    """`data` begins at `at`: the offset asked for, or a later one if the member has dropped bytes."""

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
    """Only items that are running now, and at most `TAIL_RUNS` of them."""

    runs: list[LiveRun] = []

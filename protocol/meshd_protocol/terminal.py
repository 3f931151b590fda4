"""What passes between a client and a job's pseudo-terminal, by way of the leader.

Both directions are counted in bytes from the start of the run. So a request can be repeated, to any leader,
and nothing is typed or shown twice.
"""

from typing import Annotated

from pydantic import Field, StrictInt

from meshd_protocol.limits import KIB
from meshd_protocol.models import Count, InputModel, Message, Token

TERMINAL_BYTES = 64 * KIB
_Cells = Annotated[StrictInt, Field(ge=1, le=0xFFFF)]


class TerminalSize(InputModel):
    rows: _Cells = 24
    columns: _Cells = 80


class TerminalInput(Message):
    """Goes to a member's `terminal` subject. Its bytes and offsets count only for the `run` that it names."""

    token: Token
    run: Token | None = None
    typed_at: Count = 0
    typed: bytes = b""
    size: TerminalSize | None = None
    # How much output the client has. None asks for no output.
    shown: Count | None = None
    # How long to wait for output.
    wait: float = Field(0, ge=0)


class TerminalOutput(Message):
    """The answer to `terminal`. Without a `run`, the terminal has yet to start, or has ended."""

    run: Token | None = None
    member: str | None = None
    # How much input the terminal has taken.
    typed: Count = 0
    data: bytes = b""

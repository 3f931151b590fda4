"""How a service is called: a model's name and key, and the messages of a tunnel to a replica's port.

A tunnel counts both directions in bytes from the start of its connection, so a request can be repeated.
"""

import hashlib
import re
from itertools import pairwise
from typing import Annotated

from pydantic import Field

from meshd_protocol.job import JobDocument
from meshd_protocol.limits import KIB
from meshd_protocol.models import Count, Message, Token

TUNNEL_BYTES = 64 * KIB
TUNNEL_WAIT = 5.0
_KEY_VARIABLES = {"llama.cpp": "LLAMA_API_KEY", "vllm": "VLLM_API_KEY"}


def key_variables(job: JobDocument, secret: str) -> dict[str, str]:
    """Gives an engine its key. On its command line, every user of the machine could read that."""
    key = engine_key(job, secret)
    return {_KEY_VARIABLES[job.model.engine]: key} if job.model and key else {}


def engine_key(job: JobDocument, secret: str) -> str | None:
    """The key that the job gives its engine itself, or else one that follows from the job's secret."""
    if not job.model:
        return None
    given = _argument(job, "--api-key") or job.env.get(_KEY_VARIABLES[job.model.engine])
    return given or f"sk-{_derived('key', secret)}"


def tunnel_ticket(secret: str) -> str:
    return _derived("tunnel", secret)


def served_name(job: JobDocument) -> str:
    """The name that a model's engine answers to. It goes on a command line, so it is never a flag."""
    given = _argument(job, "--served-model-name", "--alias", "-a")
    own = job.name or (job.model.short_name if job.model else "")
    return given.partition(",")[0] if given else re.sub(r"^\W+|[^\w./:@+-]", "_", own) or "model"


def _argument(job: JobDocument, *flags: str) -> str | None:
    for argument, following in pairwise([*job.args, ""]):
        flag, equals, value = argument.partition("=")
        if flag.replace("_", "-") in flags:
            return value if equals else following
    return None


def _derived(purpose: str, secret: str) -> str:
    return hashlib.sha256(f"{purpose} {secret}".encode()).hexdigest()[:40]


class TunnelRequest(Message):
    """Goes to a member's `tunnel` subject. It writes to a connection, reads from it, or both."""

    ticket: Token = Field(repr=False)
    # The caller's own name for the connection.
    connection: Token
    # Given until the first answer: the port of the replica to connect to.
    port: Count | None = None
    sent_at: Count = 0
    data: Annotated[bytes, Field(max_length=TUNNEL_BYTES)] = b""
    # Nothing follows `data`.
    end: bool = False
    # How much the caller has received. None asks for nothing.
    received: Count | None = None
    close: bool = False


class TunnelReply(Message):
    """Without `open`, the member has no such connection, and can make none."""

    open: bool = False
    # How much the replica has taken.
    sent: Count = 0
    data: bytes = b""
    # Nothing follows `data`.
    end: bool = False

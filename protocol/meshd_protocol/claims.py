"""What a slot takes of its member, and where it stands in a gang."""

from typing import Annotated

from pydantic import Field

from meshd_protocol.models import Count, Name, Token, Wire
from meshd_protocol.needs import Backend

WHOLE = 1000
Port = Annotated[int, Field(ge=1, le=65535)]


def device_key(backend: str, index: int) -> str:
    """A device's id without its member."""
    return f"{backend}:{index}"


class DeviceClaim(Wire):
    """On one device, `millis` may add up to `WHOLE` and `memory` to its size. `WHOLE` shares with nothing."""

    backend: Backend
    index: Count
    millis: int = Field(0, ge=0, le=WHOLE)
    memory: Count = 0

    @property
    def key(self) -> str:
        return device_key(self.backend, self.index)


class Claim(Wire):
    millicpus: Count
    memory: Count = 0
    devices: list[DeviceClaim] = Field(default_factory=list)
    port: Port | None = None


class Part(Wire):
    """One member's share of a gang's item. `gang` names one start of that item."""

    gang: Token
    rank: Count
    size: int = Field(ge=1)


class Peer(Wire):
    member: Name
    address: str | None = None
    port: Port

"""The resources that a slot holds on its member, and its place in a gang."""

from typing import Annotated

from pydantic import Field

from meshd_protocol.models import Count, Name, Token, Wire
from meshd_protocol.needs import Backend

# A device is claimed in thousandths.
WHOLE = 1000
Port = Annotated[int, Field(ge=1, le=65535)]


def device_key(backend: str, index: int) -> str:
    """Name a device within its member, such as `cuda:0`."""
    return f"{backend}:{index}"


class DeviceClaim(Wire):
    """A share of one device. Claims may add up to 1000 `millis` and to its `memory`; 1000 is exclusive."""

    backend: Backend
    index: Count
    millis: int = Field(0, ge=0, le=WHOLE)
    memory: Count = 0

    @property
    def key(self) -> str:
        return device_key(self.backend, self.index)


class Claim(Wire):
    """The CPUs, memory, devices and port that one slot holds on its member."""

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

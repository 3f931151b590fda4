"""The event and the effects that the leader's and the member's state machines share."""

from dataclasses import dataclass, field
from typing import Literal

from meshd_protocol.models import Message


@dataclass(frozen=True)
class Tick:
    """The time that the machine asked to be woken at has come."""


@dataclass(frozen=True)
class Publish:
    subject: str
    message: Message


@dataclass(frozen=True)
class Log:
    level: Literal["debug", "info", "warning", "error"]
    event: str
    fields: dict[str, object] = field(default_factory=dict)

"""Instructions that any of the state machines can give its shell."""

from dataclasses import dataclass, field
from typing import Literal

from meshd_protocol.models import Message


@dataclass(frozen=True)
class Publish:
    subject: str
    message: Message


@dataclass(frozen=True)
class Log:
    level: Literal["debug", "info", "warning", "error"]
    event: str
    fields: dict[str, object] = field(default_factory=dict)

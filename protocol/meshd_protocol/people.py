"""People: their names, their limits, and the names that their uploads are stored under."""

import hashlib
import re
from typing import Annotated

from pydantic import AfterValidator, Field, StrictInt

from meshd_protocol.models import Count, WireModel
from meshd_protocol.units import Size

# The login that `meshd init` writes for anyone to use. Its password is in the bus's own configuration.
SHARED = "submitter"
ROOT = "root"
# The daemons log in under these.
_RESERVED = ("member", "meshd")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise ValueError(f"{name[:80]!r} is not a name; use up to 64 letters, digits and the signs _ . @ -")
    if name in _RESERVED:
        raise ValueError(f"{name} is the daemons' own login; choose another name")
    return name


PersonName = Annotated[str, AfterValidator(_check_name)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
Priority = Annotated[StrictInt, Field(ge=-(10**9), le=10**9)]


class Limits(WireModel):
    """What one person may hold at a time. None is the fleet's default."""

    max_cpus: Amount | None = None
    max_gpus: Amount | None = None
    max_bytes: Size | None = None
    max_priority: Priority | None = None


class Person(WireModel):
    """A person as the journal keeps them. One who was removed stays, so that no member lets them back in."""

    name: str
    # Empty while the shared login has the password that the bus was set up with.
    password: str = Field("", repr=False)
    admin: bool = False
    removed: bool = False
    limits: Limits = Limits()


class PersonView(Limits):
    """A person, with the limits that are in force and what they hold now. A null limit is none."""

    # Null for a caller that the bus has not verified, who may do everything.
    user: str | None
    admin: bool
    cpus: float = 0
    gpus: float = 0
    stored_bytes: Count = 0


def content_token(person: str | None, sha256: str) -> str:
    """The token that a person's file is stored under. It is no SHA-256, so nobody else can name it."""
    return f"p{_digest(person, sha256)[:63]}" if person and person != SHARED else sha256


def inputs_token(person: str | None, upload: str) -> str:
    return f"u{_digest(person, upload)[:31]}" if person else upload


def _digest(person: str, name: str) -> str:
    return hashlib.sha256(f"{person}\0{name}".encode()).hexdigest()

"""Members' own logins, and the invitations that lead to them.

Any member may lead, and so reads the journal. That is why the fleet keeps only hashes of these passwords:
one that is revoked knows no other's.
"""

from typing import Annotated

from pydantic import Field

from meshd_protocol.models import Name, Token, WireModel
from meshd_protocol.subjects import escape

# bcrypt, which nats-server checks. The passwords are random, so a low cost loses nothing.
PasswordHash = Annotated[str, Field(pattern=r"^\$2[ab]\$0[4-9]\$[./A-Za-z0-9]{53}$")]
# No person's name has a colon.
MEMBER_PREFIX, INVITATION_PREFIX = "member:", "invitation:"


def member_user(name: str) -> str:
    """The user that a member with a login of its own gives the bus."""
    return MEMBER_PREFIX + escape(name)


class Invitation(WireModel):
    id: Token
    password_hash: PasswordHash = Field(repr=False)
    # On the fleet's clock.
    expires: float
    # The new member's settings, in TOML.
    settings: str = Field("", repr=False)
    used_by: Name | None = None


class MemberLogins(WireModel):
    # By name. None for one that was revoked, whose name stays barred until it is invited again.
    hashes: dict[Name, PasswordHash | None] = Field(default_factory=dict, repr=False)
    # Whether the login that `meshd init` wrote for every member still works.
    shared: bool = True
    invitations: dict[Token, Invitation] = Field(default_factory=dict)

"""Tokens: all that it takes to reach a fleet as one person, or as an invited machine, in one word."""

import base64
import json
import os
import secrets
import sys
from pathlib import Path

from meshd.base.state_dir import write_private
from meshd.client.discovery import Address
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.membership import INVITATION_PREFIX
from meshd_protocol.models import validate

_PREFIX = "meshd1-"
_MAX_TOKEN_BYTES = 1 << 20


def token_for(address: Address, user: str, password: str) -> str:
    """A token for the bus that `address` leads to, under another login."""
    fields = {"fleet": address.fleet, "bus": address.bus.for_client() | {"user": user, "password": password}}
    return _PREFIX + base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")


def given(token: str) -> str:
    """A command's argument, or with `-` its standard input."""
    return sys.stdin.buffer.read(_MAX_TOKEN_BYTES).decode(errors="replace") if token == "-" else token


def address_in(token: str, *, invitation: bool = False) -> Address:
    # Mail and chat programs break a long word into lines.
    word = "".join(token.split()).removeprefix("\ufeff")
    try:
        fields = json.loads(base64.urlsafe_b64decode(word.removeprefix(_PREFIX) + "=="))
        address = validate(Address, fields)
    except (ValueError, RecursionError, MeshdError):
        address = Address()
    if not (address.bus.servers and address.bus.user and address.bus.password):
        kind, command = ("", "invite") if invitation else ("login ", "user add")
        raise invalid(
            f"that is not a whole {kind}token; copy all that `meshd {command}` printed, from {_PREFIX}"
        )
    if address.bus.user.startswith(INVITATION_PREFIX) != invitation:
        whose = (
            "a person's; give it to `meshd login`" if invitation else "a machine's; give it to `meshd join`"
        )
        raise invalid(f"that token is {whose}")
    return address


def new_password() -> tuple[str, str]:
    """A password for a machine, and the hash that the fleet keeps of it."""
    import bcrypt

    password = secrets.token_hex(24)
    return password, bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()


def save(address: Address, path: Path) -> Path | None:
    """Writes a `client.toml`. Returns where a different one that was there has been moved to."""
    assert address.bus.password is not None
    bus = address.bus.for_client() | {
        "user": address.bus.user,
        "password": address.bus.password.get_secret_value(),
    }
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in bus.items())
    text = (
        f'# Written by `meshd login`. Keep it private.\nfleet = "{address.fleet}"\n\n[bus]\n{"".join(lines)}'
    )
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    moved = None
    if path.exists() and path.read_bytes() != text.encode():
        names = (path.with_name(f"{path.name}.earlier-{number}") for number in range(1, 10**6))
        moved = path.rename(next(name for name in names if not os.path.lexists(name)))
    write_private(path, text)
    return moved

"""The state directory: a lock, the member's id, and a count of its starts."""

import fcntl
import os
import secrets
import time
from pathlib import Path

from meshd.base.system_files import private_opener
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.messages import Incarnation
from meshd_protocol.models import Count, Token, WireModel, validate

STATE_VERSION = 1
# The guard of a daemon that was just killed holds the lock until the old items are dead.
_LOCK_SECONDS = 3.0


class _MemberFile(WireModel):
    v: int = STATE_VERSION
    id: Token
    start: Count


def claim(folder: Path, name: str) -> tuple[Incarnation, int]:
    """Lock the state directory and count this start. Return its identity, and the lock's descriptor."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = _lock(folder)
        path = folder / "member.json"
        earlier = _read(path) if path.exists() else _MemberFile(id=secrets.token_hex(8), start=0)
        identity = _MemberFile(id=earlier.id, start=earlier.start + 1)
        write_private(path, identity.model_dump_json())
    except OSError as error:
        raise invalid(f"state_dir {folder}: {error.strerror}") from None
    return Incarnation(name=name, id=identity.id, start=identity.start), lock


def write_private(path: Path, text: str) -> None:
    """Write a file atomically, readable by this user alone."""
    temporary = path.with_suffix(".new")
    with open(temporary, "w", opener=private_opener) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def _read(path: Path) -> _MemberFile:
    try:
        identity = validate(_MemberFile, codec.load_json(path.read_bytes()))
    except MeshdError as error:
        raise invalid(f"{path}: {error}; remove it to join as a new member") from None
    if identity.v > STATE_VERSION:
        versions = f"format version {identity.v} and this daemon knows {STATE_VERSION}"
        raise invalid(f"{path} has {versions}; upgrade it")
    return identity


def _lock(folder: Path) -> int:
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        else:
            return lock
    os.close(lock)
    raise invalid(f"state_dir {folder} is in use by another daemon; stop that one, or set another state_dir")

"""A server's store on its disk: how large it and each stream may be, and whether its writes are durable.

The server reserves each stream's `max_bytes` out of its *grant*, `max_file_store`. Without that setting it
grants three quarters of the disk's free space at each start, and a store that took all of it could not be
opened again once it had filled. So a fleet's *capacity* is half the grant, and meshd's own servers are told
to grant twice the capacity that their disk has.
"""

import array
import contextlib
import fcntl
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from meshd.base.system_files import file_system_of, nearest_existing
from meshd_protocol.limits import GIB, MIB

_GRANT_FACTOR = 2
# For each of the streams that hold the leader's own data: its share, minimum and maximum. The
# minimum holds what can be written between two snapshots. Most of it stays empty.
_LEADER_STREAMS = {
    "journal": (1 / 32, 48 * MIB, GIB // 2),
    "submissions": (1 / 32, 48 * MIB, GIB // 2),
    "snapshots": (1 / 16, 16 * MIB, 4 * GIB),
}
_MIN_DATA = 12 * MIB
# Of the disk's free space and the store's own files together, what is left to the machine's owner.
_OWNERS_SHARE = 1 / 4
_GET_FLAGS, _SET_FLAGS, _SYNCHRONOUS = 0x80086601, 0x40086602, 0x8
# btrfs takes the attribute, and loses acknowledged writes all the same.
_SYNCHRONOUS_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs")


def stream_sizes(grant: int) -> dict[str, int]:
    """Divide a server's grant among the streams. Return each one's `max_bytes`, by role."""
    capacity = grant // _GRANT_FACTOR
    rules = _LEADER_STREAMS.items()
    own = {role: int(min(max(low, capacity * share), high)) for role, (share, low, high) in rules}
    data = max(_MIN_DATA, min(capacity - sum(own.values()) // 2, grant - sum(own.values())))
    return own | {"results": data // 3, "objects": data - data // 3}


def grant_for_disk(*, free: int, stored: int, reserved: int) -> int:
    """Choose a server's grant. It covers what streams have `reserved` already, or they would not open."""
    capacity = int((free + stored) * (1 - _OWNERS_SHARE))
    return max(_GRANT_FACTOR * capacity, reserved + reserved // 4 + 128 * MIB)


def free_bytes(store: Path) -> int:
    return shutil.disk_usage(nearest_existing(store)).free


def grant_for_store(store: Path) -> int:
    stored = reserved = 0
    for path in _walk(store / "jetstream"):
        with contextlib.suppress(OSError, ValueError):
            stored += path.lstat().st_size
            if path.name == "meta.inf" and path.parent.parent.name == "streams":
                reserved += max(0, json.loads(path.read_bytes()).get("max_bytes", 0))
    return grant_for_disk(free=free_bytes(store), stored=stored, reserved=reserved)


def store_kind(store: Path) -> str | None:
    """Whether the store was made by `one` server or by `several`. None if it holds no stream."""
    if not any(store.glob("jetstream/*/streams/*")):
        return None
    return "several" if any(store.glob("jetstream/*/_js_")) else "one"


def can_be_synchronous(store: Path) -> bool:
    return sys.platform == "linux" and file_system_of(store) in _SYNCHRONOUS_FILE_SYSTEMS


def set_synchronous(store: Path, *, wanted: bool) -> None:
    """Set or clear what `chattr -R +S` sets: every write reaches the disk first, in new files too."""
    for path in (store, *store.glob("jetstream"), *_walk(store / "jetstream", folders=True)):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            flags = array.array("i", [0, 0])
            fcntl.ioctl(descriptor, _GET_FLAGS, flags)
            if bool(flags[0] & _SYNCHRONOUS) != wanted:
                flags[0] ^= _SYNCHRONOUS
                fcntl.ioctl(descriptor, _SET_FLAGS, flags)
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _walk(store: Path, *, folders: bool = False) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(store):
        yield from (Path(folder, name) for name in (names + subfolders if folders else names))

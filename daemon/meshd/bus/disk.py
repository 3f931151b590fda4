"""What a server's store looks like on its own machine's disk."""

import array
import contextlib
import fcntl
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from meshd.bus.room import grant_for_disk

_GET_FLAGS, _SET_FLAGS, _SYNCHRONOUS = 0x80086601, 0x40086602, 0x8
# btrfs takes the attribute, and loses acknowledged writes all the same.
_SYNCHRONOUS_KINDS = ("ext2", "ext3", "ext4", "xfs")


def free_bytes(store: Path) -> int:
    return shutil.disk_usage(_nearest(store)).free


def grant_for(store: Path) -> int:
    stored = set_aside = 0
    for path in _files(store):
        with contextlib.suppress(OSError, ValueError):
            stored += path.lstat().st_size
            if path.name == "meta.inf" and path.parent.parent.name == "streams":
                set_aside += max(0, json.loads(path.read_bytes()).get("max_bytes", 0))
    return grant_for_disk(free=free_bytes(store), stored=stored, set_aside=set_aside)


def servers_it_was_made_for(store: Path) -> str | None:
    """`one` or `several`. None if it holds no stream."""
    if not any(store.glob("jetstream/*/streams/*")):
        return None
    return "several" if any(store.glob("jetstream/*/_js_")) else "one"


def file_system_of(store: Path) -> str:
    path = _nearest(store).resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else "unknown"


def can_be_synchronous(store: Path) -> bool:
    return sys.platform == "linux" and file_system_of(store) in _SYNCHRONOUS_KINDS


def set_synchronous(store: Path, *, wanted: bool) -> None:
    """As `chattr -R +S` does. Every write then reaches the disk before it returns, in new files too."""
    for path in (store, *_files(store, folders=True)):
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


def _files(store: Path, *, folders: bool = False) -> Iterator[Path]:
    for above, inner, names in os.walk(store):
        yield from (Path(above, name) for name in (*names, *inner * folders))


def _nearest(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())

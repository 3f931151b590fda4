"""Reads and writes small files: documents, settings and secrets, and those of /proc and /sys."""

import os
import re
import sys
from pathlib import Path
from typing import TextIO

from meshd_protocol import limits
from meshd_protocol.errors import over_limit


def read_limited(file: TextIO, name: object) -> str:
    """Read a whole file, up to the limit for a document. A person may have named an endless device."""
    text = file.read(limits.FILE_BYTES + 1)
    if len(text) > limits.FILE_BYTES:
        limit = f"{limits.FILE_BYTES // limits.MIB} MiB"
        fix = "a long list of inputs goes in a file of its own, with --from-json"
        raise over_limit(f"{name}: it is over the limit of {limit} for a document; {fix}")
    return text


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open`, with which a new file is readable by this user alone."""
    return os.open(path, flags, 0o600)


_PAGE_BYTES = 4096


def head(path: str) -> bytes:
    """Read the first 4 KiB of a file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _PAGE_BYTES)
    finally:
        os.close(descriptor)


def current_umask() -> int:
    """Read the umask from /proc. Elsewhere it takes setting the umask, which other threads may notice."""
    if sys.platform == "linux" and (found := re.search(rb"^Umask:\s*(\d+)", head("/proc/self/status"), re.M)):
        return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def file_system_of(path: Path) -> str:
    import psutil

    path = nearest_existing(path).resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else "unknown"

"""Reads small files in /proc and /sys. An idle member does little else, and `open` costs 3 times as much."""

import os
import re
import sys
from pathlib import Path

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

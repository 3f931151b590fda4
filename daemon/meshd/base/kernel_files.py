"""Reads the kernel's small files. An idle member does little else, and `open` costs three times as much."""

import os
import re
import sys

_MOST_BYTES = 4096


def head(path: str) -> bytes:
    """The first page of the file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _MOST_BYTES)
    finally:
        os.close(descriptor)


def current_umask() -> int:
    """Linux tells it. Elsewhere it can only be read by setting it, which other threads may notice."""
    if sys.platform == "linux" and (told := re.search(rb"^Umask:\s*(\d+)", head("/proc/self/status"), re.M)):
        return int(told[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask

"""Reads small files in /proc and /sys. An idle member does little else, and `open` costs 3 times as much."""

import os
import re
import sys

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

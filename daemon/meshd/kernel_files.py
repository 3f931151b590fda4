"""Reads the kernel's small files. An idle member does little else, and `open` costs three times as much."""

import os

_MOST_BYTES = 4096


def head(path: str) -> bytes:
    """The first page of the file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _MOST_BYTES)
    finally:
        os.close(descriptor)

"""Compares this machine's copies of a job's scripts and modules with those that its caller had."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_READ_BYTES = 1 << 20


def fingerprint(path: str) -> tuple[int, int]:
    """Its size and CRC-32. It tells copies apart that differ by accident, and no more."""
    import zlib

    size = checksum = 0
    with open(path, "rb") as file:
        while data := file.read(_READ_BYTES):
            size, checksum = size + len(data), zlib.crc32(data, checksum)
    return size, checksum


def first_that_differs(folders: list[dict[str, Any]]) -> str | None:
    for folder in folders:
        for name, theirs in folder["files"].items():
            path: str = os.path.join(folder["path"], name)
            try:
                if os.path.isfile(path) and fingerprint(path) != tuple(theirs) and not _edited(path, folder):
                    return path
            except OSError:
                # The program will say so, if it needs the file.
                continue
    return None


def _edited(path: str, folder: dict[str, Any]) -> bool:
    """Whether it is the caller's own file, changed since the job was submitted.

    A network file system shows every machine the same inode numbers. So does a cloned disk, but a copy
    that was left behind on one is older.
    """
    same_folder = os.stat(folder["path"]).st_ino == folder["inode"]
    return bool(same_folder and os.stat(path).st_ctime_ns >= folder["changed"])

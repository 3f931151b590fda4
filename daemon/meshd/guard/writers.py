"""Finds a file that an item is writing."""

import contextlib
import os
from collections.abc import Iterable, Iterator


def being_written(pids: Iterable[int], folder: str) -> str | None:
    """The name of a file in the folder that one of these has open or mapped for writing. Linux only."""
    inside = os.path.join(folder, "")
    for pid in pids:
        with contextlib.suppress(OSError):
            if path := next(_written_by(pid, inside), None):
                return path.removeprefix(inside)
    return None


def _written_by(pid: int, inside: str) -> Iterator[str]:
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            # The link's own mode says how the file was opened.
            link = f"/proc/{pid}/fd/{name}"
            path = os.readlink(link)
            if path.startswith(inside) and os.lstat(link).st_mode & 0o200 and os.stat(link).st_nlink:
                yield path
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        for line in maps:
            if inside in line and line.split()[1] in ("rw-s", "rwxs") and not line.endswith("(deleted)\n"):
                yield line[line.index(inside) :].rstrip("\n")

"""Takes each call's new files out of a scratch folder that the calls share, for the daemon to collect.

They go to `<outbox>/<offset>/`, so the next call finds the folder as this one did. Files that the program
still needs are copied and stay: those from before its first call, and those that it holds open. Of an
open file that has only gained lines, such as a log, each item gets those that it added.
"""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress

from .channel import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO, Tuple

    Signature = Tuple[int, ...]

_FOLDER: Signature = ()
# A folder with more is looked at after a call only while that takes a small part of the time.
_FEW_ENTRIES = 32
_TIME_FOR_CALLS = 5
_SAMPLE_BYTES = 4096
# File times move in ticks, so a write right after a look could leave them as they were.
_BACKDATED_NANOSECONDS = 2 * 10**9


class NewFiles:
    def __init__(self, folder: str, outbox: str, *, moves: bool) -> None:
        """Without `moves`, every file stays. That is for a program whose set-up has no known end."""
        self._folder = folder
        self._outbox = outbox
        self._moves = moves
        self._known: dict[str, Signature] = {}
        # Of open files: how many bytes items have been given, and the first and last of those.
        self._taken: dict[str, tuple[int, bytes]] = {}
        self._next_scan = 0.0
        for name, _ in list(self._walk("")):
            self._remember(name)

    @property
    def due(self) -> bool:
        return len(self._known) <= _FEW_ENTRIES or now() >= self._next_scan

    def take(self, offset: int, pid: int) -> bool:
        """Moves new files to the outbox, and returns whether there were any. `pid` is the program's."""
        began = now()
        found = dict(self._walk(""))
        self._next_scan = now() + _TIME_FOR_CALLS * (now() - began)
        changed = [name for name, signature in found.items() if self._known.get(name) != signature]
        self._known = {name: signature for name, signature in self._known.items() if name in found}
        held = _held_open(pid) if changed else set()
        # A folder's contents come before the folder.
        for name in reversed(changed):
            with suppress(FileNotFoundError):
                self._take(name, found[name], os.path.join(self._outbox, str(offset), name), held)
        return bool(changed)

    def discard(self, offset: int) -> None:
        import shutil

        shutil.rmtree(os.path.join(self._outbox, str(offset)), ignore_errors=True)

    def _take(self, name: str, signature: Signature, target: str, held: set[int]) -> None:
        path = os.path.join(self._folder, name)
        os.makedirs(target if signature == _FOLDER else os.path.dirname(target), exist_ok=True)
        if signature == _FOLDER:
            if self._moves and not os.listdir(path):
                os.rmdir(path)
                return
        elif self._moves and name not in self._known and signature[0] not in held:
            os.rename(path, target)
            return
        elif stat.S_ISREG(signature[1]):
            self._copy(name, path, target, is_open=signature[0] in held)
        self._remember(name)

    def _copy(self, name: str, path: str, target: str, *, is_open: bool) -> None:
        import shutil

        size, sample = self._taken.pop(name, (0, b""))
        with open(path, "rb") as source, open(target, "wb") as copy:
            grown = os.path.getsize(path) > size and _sample(source, size) == sample
            source.seek(size if grown else 0)
            shutil.copyfileobj(source, copy)
            size = source.tell()
            if is_open and (sample := _sample(source, size)).endswith(b"\n"):
                self._taken[name] = size, sample
        shutil.copymode(path, target)

    def _remember(self, name: str) -> None:
        path = os.path.join(self._folder, name)
        then = time.time_ns() - _BACKDATED_NANOSECONDS
        with suppress(OSError):
            if os.lstat(path).st_mtime_ns > then:
                os.utime(path, ns=(then, then), follow_symlinks=False)
            self._known[name] = _signature(os.lstat(path))

    def _walk(self, above: str) -> Iterator[tuple[str, Signature]]:
        with suppress(FileNotFoundError):
            for entry in list(os.scandir(os.path.join(self._folder, above))):
                with suppress(FileNotFoundError):
                    if entry.name != "__pycache__":
                        name = os.path.join(above, entry.name)
                        signature = _signature(entry.stat(follow_symlinks=False))
                        yield name, signature
                        if signature == _FOLDER:
                            yield from self._walk(name)


def _signature(status: os.stat_result) -> Signature:
    if stat.S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns


def _sample(file: BinaryIO, size: int) -> bytes:
    count = min(size, _SAMPLE_BYTES)
    return os.pread(file.fileno(), count, 0) + os.pread(file.fileno(), count, size - count)


def _held_open(pid: int) -> set[int]:
    """The inodes of the files that the process has open."""
    folder, inodes = "/dev/fd" if pid == os.getpid() else f"/proc/{pid}/fd", set()
    with suppress(OSError):
        for descriptor in os.listdir(folder):
            with suppress(OSError):
                inodes.add(os.stat(os.path.join(folder, descriptor)).st_ino)
    return inodes

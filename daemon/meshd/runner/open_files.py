"""Finds the files that a program keeps open for writing, and flushes Python's buffers of them."""

from __future__ import annotations

import gc
import io
import os
import stat
from _weakref import ref
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_FILES = frozenset((io.TextIOWrapper, *_BUFFERS))


class OpenFiles:
    def __init__(self) -> None:
        self._files: list[Callable[[], Any]] = []
        # The descriptors and inodes that the last search accounted for.
        self._searched: set[tuple[int, int]] = set()

    def __bool__(self) -> bool:
        return bool(self._files)

    def find(self) -> None:
        """Call it after a file was opened. The heap is searched only if one is still open."""
        self._drop_closed()
        present = set(_writable_descriptors())
        if present - self._searched:
            descriptors = {descriptor for descriptor, _ in present}
            files = (each for each in gc.get_objects() if type(each) in _FILES)
            self._files = [ref(each) for each in files if _descriptor_of(each) in descriptors]
        self._searched = present

    def flush(self) -> bool:
        """Returns whether there are any."""
        self._drop_closed()
        for each in self._files:
            # Another thread may have closed it just now.
            with suppress(ValueError, AttributeError):
                each().flush()
        return bool(self._files)

    def _drop_closed(self) -> None:
        files = [each for each in self._files if _descriptor_of(each()) is not None]
        if len(files) < len(self._files):
            # The same file may be open again under the same descriptor.
            self._files, self._searched = files, set()


def _descriptor_of(file: Any) -> int | None:
    """None once it is closed, and for text on top of a compressor, whose bytes a flush would change."""
    with suppress(ValueError, OSError):
        buffer = getattr(file, "buffer", file)
        if type(buffer) in _BUFFERS and type(buffer.raw) is io.FileIO:
            return int(buffer.fileno())
    return None


def _writable_descriptors() -> Iterator[tuple[int, int]]:
    import fcntl

    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
                yield descriptor, status.st_ino

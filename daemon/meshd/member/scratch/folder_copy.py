"""Copies a checkpoint folder while its item runs. A copy is a state that the folder really had."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from meshd.files.listing import Listing
from meshd.guard.writers import being_written
from meshd_protocol.errors import MeshdError

Marks = dict[tuple[str, ...], tuple[int, ...]]
# File times move in ticks. A file that changed in this one could change again unnoticed.
TICK_SECONDS = 0.02


class BusyError(Exception):
    """The folder is being written. With `changing`, no file was seen open."""

    def __init__(self, why: str, *, changing: bool = True) -> None:
        super().__init__(why)
        self.changing = changing


@dataclass(frozen=True)
class FolderCopy:
    """An archive in a file that has no name."""

    file: BinaryIO
    size: int
    sha256: str
    marks: Marks


def copy_of(
    folder: str,
    listed: Callable[[], Listing],
    packed: Callable[[Listing], Iterator[bytes]],
    pids: list[int],
    unless: Marks | None,
) -> FolderCopy | None:
    """None if it is empty, or still has the marks `unless`. `pids` are the item's processes."""
    try:
        found = listed()
        marks = _marks(folder, found)
        if not marks or marks == unless:
            return None
        if name := being_written(pids, folder):
            raise BusyError(f"{name[:200]!r} stays open for writing", changing=False)
        if any(abs(time.time_ns() - mark[-1]) < TICK_SECONDS * 1e9 for mark in marks.values()):
            raise BusyError("its files never stop changing")
        return _copied(folder, found, marks, listed, packed)
    except FileNotFoundError:
        raise BusyError("its files never stop changing") from None


def _copied(
    folder: str,
    found: Listing,
    marks: Marks,
    listed: Callable[[], Listing],
    packed: Callable[[Listing], Iterator[bytes]],
) -> FolderCopy:
    file, digest = tempfile.TemporaryFile(dir=os.path.dirname(folder)), hashlib.sha256()  # noqa: SIM115
    try:
        try:
            for piece in packed(found):
                digest.update(piece)
                file.write(piece)
        except MeshdError as error:
            raise BusyError(error.message) from None
        if _marks(folder, listed()) != marks:
            raise BusyError("its files change faster than they can be copied")
        size = file.tell()
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return FolderCopy(file, size, digest.hexdigest(), marks)


def _marks(folder: str, found: Listing) -> Marks:
    statuses = ((entry.parts, os.lstat(os.path.join(folder, *entry.parts))) for entry in found.entries)
    return {parts: (each.st_ino, each.st_size, each.st_ctime_ns) for parts, each in statuses}

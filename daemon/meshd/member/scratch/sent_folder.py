"""Restores a folder to the files that a job sent, at the cost of one `stat` for each unchanged file."""

import os
import stat
import time

from meshd.files.archive import ArchiveFile, unpack
from meshd.files.tree import Parts, Tree
from meshd_protocol.files import SentFile, parts_of

_Signature = tuple[int, ...]
_FOLDER: _Signature = ()
# File times move in ticks, so a write right after the copy could leave them as they were.
_BACKDATED_NANOSECONDS = 2 * 10**9


class SentFolder:
    def __init__(self, send: list[SentFile]) -> None:
        self._send = send
        # For each place, the entry of `send` that it came from and how it was left.
        self._copied: dict[Parts, tuple[int, _Signature]] = {}
        self._missing = set(range(len(send)))

    @property
    def missing(self) -> list[int]:
        """The entries to copy in, in this order: a later entry counts, and what is there is left alone."""
        return sorted(self._missing, reverse=True)

    def copy_in(self, tree: Tree, number: int, content: ArchiveFile) -> None:
        entry = self._send[number]
        parts = parts_of(entry.path)
        if entry.archive:
            for each in unpack(content, tree, links=True, under=parts, wanted=self._vacant):
                self._record(tree, each, number)
        elif self._vacant(parts):
            tree.write(parts, content, executable=entry.executable)
            self._record(tree, parts, number)
        self._missing.remove(number)

    def reset(self, tree: Tree) -> None:
        """Removes what an item has added or changed."""
        kept: dict[Parts, tuple[int, _Signature]] = {}
        self._remove_changed(tree, (), kept)
        self._missing.update(number for parts, (number, _) in self._copied.items() if parts not in kept)
        self._copied = kept

    def is_no_output(self, parts: Parts, status: os.stat_result) -> bool:
        """Whether it is as it was sent, or is only Python's cache of something that was."""
        return "__pycache__" in parts or (
            parts in self._copied and self._copied[parts][1] == _signature(status)
        )

    def _remove_changed(self, folder: Tree, above: Parts, kept: dict[Parts, tuple[int, _Signature]]) -> None:
        for name in folder.names():
            parts = (*above, name)
            copied = self._copied.get(parts)
            if copied is None or copied[1] != _signature(folder.status(name)):
                folder.remove(name)
                continue
            kept[parts] = copied
            if copied[1] == _FOLDER:
                folder.unlock(name)
                with folder.below((name,)) as inner:
                    self._remove_changed(inner, parts, kept)

    def _vacant(self, parts: Parts) -> bool:
        return parts not in self._copied

    def _record(self, tree: Tree, parts: Parts, number: int) -> None:
        if not parts:
            return
        for depth in range(1, len(parts)):
            self._copied.setdefault(parts[:depth], (number, _FOLDER))
        with tree.below(parts[:-1]) as folder:
            then = time.time_ns() - _BACKDATED_NANOSECONDS
            os.utime(parts[-1], ns=(then, then), dir_fd=folder.descriptor, follow_symlinks=False)
            self._copied.setdefault(parts, (number, _signature(folder.status(parts[-1]))))


def _signature(status: os.stat_result) -> _Signature:
    if stat.S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

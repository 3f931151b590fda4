"""Keeps a folder as a job's files were sent, at the price of one look at each file that is unchanged."""

import os
import stat
import time

from meshd.files.archive import ArchiveFile, unpack
from meshd.files.tree import Parts, Tree
from meshd_protocol.files import SentFile, parts_of

_Mark = tuple[int, ...]
_FOLDER: _Mark = ()
# File times move in ticks, so a write right after the copy could leave them as they were.
_BACKDATED_NANOSECONDS = 2 * 10**9


class SentFolder:
    def __init__(self, send: list[SentFile]) -> None:
        self._send = send
        # For each place, the entry of `send` that it came from and how it was left.
        self._laid: dict[Parts, tuple[int, _Mark]] = {}
        self._lacking = set(range(len(send)))

    @property
    def lacking(self) -> list[int]:
        """The entries to `lay`, in this order: a later entry counts, and what is there is left alone."""
        return sorted(self._lacking, reverse=True)

    def lay(self, tree: Tree, number: int, content: ArchiveFile) -> None:
        entry = self._send[number]
        parts = parts_of(entry.path)
        if entry.archive:
            for each in unpack(content, tree, links=True, under=parts, wanted=self._vacant):
                self._note(tree, each, number)
        elif self._vacant(parts):
            tree.write(parts, content, executable=entry.executable)
            self._note(tree, parts, number)
        self._lacking.remove(number)

    def sweep(self, tree: Tree) -> None:
        """Removes what an item has added or changed."""
        kept: dict[Parts, tuple[int, _Mark]] = {}
        self._sweep(tree, (), kept)
        self._lacking.update(number for parts, (number, _) in self._laid.items() if parts not in kept)
        self._laid = kept

    def is_no_output(self, parts: Parts, status: os.stat_result) -> bool:
        """Whether it is as it was sent, or is only Python's cache of something that was."""
        return "__pycache__" in parts or (parts in self._laid and self._laid[parts][1] == _mark(status))

    def _sweep(self, folder: Tree, above: Parts, kept: dict[Parts, tuple[int, _Mark]]) -> None:
        for name in folder.names():
            parts = (*above, name)
            laid = self._laid.get(parts)
            if laid is None or laid[1] != _mark(folder.status(name)):
                folder.remove(name)
                continue
            kept[parts] = laid
            if laid[1] == _FOLDER:
                folder.unlock(name)
                with folder.below((name,)) as inner:
                    self._sweep(inner, parts, kept)

    def _vacant(self, parts: Parts) -> bool:
        return parts not in self._laid

    def _note(self, tree: Tree, parts: Parts, number: int) -> None:
        if not parts:
            return
        for depth in range(1, len(parts)):
            self._laid.setdefault(parts[:depth], (number, _FOLDER))
        with tree.below(parts[:-1]) as folder:
            then = time.time_ns() - _BACKDATED_NANOSECONDS
            os.utime(parts[-1], ns=(then, then), dir_fd=folder.descriptor, follow_symlinks=False)
            self._laid.setdefault(parts, (number, _mark(folder.status(parts[-1]))))


def _mark(status: os.stat_result) -> _Mark:
    if stat.S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

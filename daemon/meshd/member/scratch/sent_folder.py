"""The copies that an item works on: which are still as they were sent, and which have to be made again."""

import os
import stat
import time

from meshd.files.archive import ArchiveFile, Unpacked, unpack
from meshd.files.tree import Parts, Tree
from meshd.member.scratch.sent_files import Source

_Signature = tuple[int, ...]
_FOLDER: _Signature = ()
# For a file with no time of its own. Times move in ticks, so a write just after the copy might not change it.
_BACKDATED_NANOSECONDS = 2 * 10**9


class SentFolder:
    """Restores a folder to the files that a job sent, at the cost of one `stat` for each unchanged file."""

    def __init__(self, common: list[Source]) -> None:
        # Those of every item, and then the current item's own.
        self.sources = common.copy()
        self._common = len(common)
        # For each place, the source that it came from and how it was left.
        self._copied: dict[Parts, tuple[int, _Signature]] = {}
        self._missing = set(range(len(common)))

    @property
    def missing(self) -> list[int]:
        """The sources to copy in, in this order. A later one counts.

        The common ones leave what is there alone, so the last goes first. An item's own replace it.
        """
        common = sorted((each for each in self._missing if each < self._common), reverse=True)
        return common + sorted(self._missing.difference(common))

    def copy_in(self, tree: Tree, number: int, content: ArchiveFile) -> None:
        source = self.sources[number]

        def wanted(parts: Parts) -> bool:
            return parts not in self._copied or (number >= self._common and self._displace(tree, parts))

        if source.archive:
            for each in unpack(content, tree, links=True, under=source.parts, wanted=wanted):
                self._record(tree, each, number)
        elif wanted(source.parts):
            tree.write(source.parts, content, executable=source.executable)
            self._record(tree, Unpacked(source.parts, True, source.mtime), number)
        self._missing.discard(number)

    def reset(self, tree: Tree, own: list[Source]) -> None:
        """Removes what the last item had of its own, and what it has added or changed."""
        self._copied = {parts: each for parts, each in self._copied.items() if each[0] < self._common}
        self.sources[self._common :] = own
        self._missing = {each for each in self._missing if each < self._common}
        self._missing.update(range(self._common, len(self.sources)))
        kept: dict[Parts, tuple[int, _Signature]] = {}
        self._remove_changed(tree, (), kept)
        self._missing.update(number for parts, (number, _) in self._copied.items() if parts not in kept)
        self._copied = kept

    def is_no_output(self, parts: Parts, status: os.stat_result) -> bool:
        """Whether it is as it was sent, or is only Python's cache of something that was."""
        unchanged = parts in self._copied and self._copied[parts][1] == _signature(status)
        return unchanged or "__pycache__" in parts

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

    def _displace(self, tree: Tree, parts: Parts) -> bool:
        number, signature = self._copied[parts]
        if signature != _FOLDER:
            with tree.below(parts[:-1]) as folder:
                folder.remove(parts[-1])
            del self._copied[parts]
            self._missing.add(number)
        return True

    def _record(self, tree: Tree, copied: Unpacked, number: int) -> None:
        if not (parts := copied.parts):
            return
        for depth in range(1, len(parts)):
            self._copied.setdefault(parts[:depth], (number, _FOLDER))
        with tree.below(parts[:-1]) as folder:
            then = copied.mtime or time.time_ns() - _BACKDATED_NANOSECONDS
            os.utime(parts[-1], ns=(then, then), dir_fd=folder.descriptor, follow_symlinks=False)
            self._copied.setdefault(parts, (number, _signature(folder.status(parts[-1]))))


def _signature(status: os.stat_result) -> _Signature:
    if stat.S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

"""Notices stale code: copies that differ from the caller's, and files changed since a runner read them."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Tuple

    Version = Tuple[int, int, int]

_READ_BYTES = 1 << 20
# Beyond these, checking them would take longer than most imports, and the next job gets a new runner.
_MAX_FILES = 20_000
_NOT_DATA = ("/proc/", "/sys/", "/dev/")


def fingerprint(path: str) -> tuple[int, int]:
    """Its size and CRC-32. It tells copies apart that differ by accident, and no more."""
    import zlib

    size = checksum = 0
    with open(path, "rb") as file:
        while data := file.read(_READ_BYTES):
            size, checksum = size + len(data), zlib.crc32(data, checksum)
    return size, checksum


def first_that_differs(folders: list[dict[str, Any]]) -> str | None:
    """The first of this machine's copies of a job's scripts and modules that differs from its caller's."""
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


class SourceTracker:
    """Notices when a module that a runner has imported, or a file that it has read, has changed since."""

    def __init__(self, roots: list[str]) -> None:
        """Make it before the program is imported. `roots` are where the user's own modules are found."""
        self._roots = roots
        self._names = set(sys.modules)
        self._began = time.time_ns()
        self._versions: dict[str, Version | None] = {}
        self._unsure = False

    def opened(self, name: object) -> None:
        """Records a path's version before it is read or listed. One that is missing may be made later."""
        if self._unsure or not isinstance(name, (str, bytes, os.PathLike)):
            return
        try:
            path = os.path.abspath(os.fsdecode(name))
        except (OSError, TypeError):
            return
        if path not in self._versions and not path.startswith(_NOT_DATA) and not path.endswith(".pyc"):
            self._versions[path] = _version(path)
            self._unsure = len(self._versions) > _MAX_FILES

    def note(self) -> None:
        """Records the versions of new modules. Call it after anything that may have imported one."""
        if len(sys.modules) == len(self._names):
            return
        modules = sys.modules.copy()
        for name in modules.keys() - self._names:
            if not (path := _file_of(modules[name])) or not (version := _version(path)):
                continue
            if version[0] < self._began:
                self._versions.setdefault(path, version)
            else:
                # The user's may have been edited since its import. Any other is one that a library generates.
                package = name.partition(".")[0]
                self._unsure |= any(path.startswith(os.path.join(root, package)) for root in self._roots)
        self._names = set(modules)

    @property
    def changed(self) -> bool:
        versions = self._versions.copy()
        return self._unsure or any(_version(path) != version for path, version in versions.items())


def _file_of(module: object) -> str | None:
    try:
        # Past the module's own `__getattribute__`, with which a lazy one would load itself.
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) else None


def _version(path: str) -> Version | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino

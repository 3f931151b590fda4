"""Notices when a module that a runner has imported, or a file that it has read, has changed since."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Tuple

    Version = Tuple[int, int, int]

# Beyond these, checking them would take longer than most imports, and the next job gets a new runner.
_MAX_FILES = 20_000
_NOT_DATA = ("/proc/", "/sys/", "/dev/")


class SourceTracker:
    def __init__(self, roots: list[str]) -> None:
        """Make it before the program is imported. `roots` are where the user's own modules are found."""
        self._roots = roots
        self._names = set(sys.modules)
        self._began = time.time_ns()
        self._versions: dict[str, Version | None] = {}
        self._assume_changed = False

    def opened(self, name: object) -> None:
        """Records a path's version before it is read or listed. One that is missing may be made later."""
        if self._assume_changed or not isinstance(name, (str, bytes, os.PathLike)):
            return
        try:
            path = os.path.abspath(os.fsdecode(name))
        except (OSError, TypeError):
            return
        if path not in self._versions and not path.startswith(_NOT_DATA) and not path.endswith(".pyc"):
            self._versions[path] = _version(path)
            self._assume_changed = len(self._versions) > _MAX_FILES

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
                self._assume_changed |= any(
                    path.startswith(os.path.join(root, package)) for root in self._roots
                )
        self._names = set(modules)

    @property
    def changed(self) -> bool:
        return self._assume_changed or any(
            _version(path) != version for path, version in self._versions.copy().items()
        )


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

"""What a job has uploaded for its calls: large objects, and the caller's own modules.

The daemon hands over each as an open file. A call maps it copy-on-write, so all slots share one copy in
memory, and what a call changes in an argument is its own.
"""

from __future__ import annotations

import _thread
import os
import sys

from . import objects
from .batch import send
from .channel import frame
from .code_copies import fingerprint

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# In the archive of modules: for each top-level name, its folder on the caller's machine and its files.
MANIFEST = ".meshd-modules.json"
TERMINAL = "terminal"
_MAX_OPEN = 16
_MAX_UNPACKED, _KEPT_SECONDS = 64, 7 * 86400


class ContentError(Exception):
    pass


class Contents:
    def __init__(self, channel: int) -> None:
        self._channel = channel
        self._lock = _thread.allocate_lock()
        self._files: dict[str, int] = {}
        # By archive, its manifest and its folders. By top-level name, the files that were last installed.
        self._archives: dict[str, tuple[dict[str, Any], list[str]]] = {}
        self._installed: dict[str, Any] = {}
        self._latest: str | None = None
        objects.load_mark[:] = [self.load]

    def load(self, value: Any) -> Any:
        """The object that an input stands for, made anew."""
        if type(value) is not dict or value.keys().isdisjoint(objects.MARKS):
            return value
        if objects.CALL in value:
            return [self.load(each) for each in value[objects.CALL]]
        if objects.MODULES in value:
            self.install(value[objects.MODULES])
        if objects.PICKLE in value:
            return objects.loads(value[objects.PICKLE])
        import mmap

        return objects.loads(mmap.mmap(self._file(value[objects.STORED]), 0, access=mmap.ACCESS_COPY))

    def install(self, sha256: str) -> None:
        """Makes the caller's modules importable. Those that were imported in another version are dropped."""
        manifest, folders = self._archive(sha256)
        if sha256 == self._latest and all(each in sys.path for each in folders):
            return
        self._latest = sha256
        sys.path[:] = [*folders, *(each for each in sys.path if each not in folders)]
        stale = {name for name, (_, files) in manifest.items() if self._installed.get(name, files) != files}
        if stale:
            for name in [name for name in sys.modules if name.partition(".")[0] in self._installed]:
                del sys.modules[name]
        self._installed.update((name, files) for name, (_, files) in manifest.items())
        sys.path_importer_cache.clear()

    def folders(self, sha256: str) -> list[str]:
        return self._archive(sha256)[1]

    def _archive(self, sha256: str) -> tuple[dict[str, Any], list[str]]:
        if sha256 not in self._archives:
            import json
            import zipfile

            with open(self._file(sha256), "rb", closefd=False) as file, zipfile.ZipFile(file) as archive:
                manifest = json.loads(archive.read(MANIFEST))
                # Where this machine has the very same, `__file__` leads to all that lies beside them too.
                if all(_same_here(root, files) for root, files in manifest.values()):
                    folders = list(dict.fromkeys(root for root, _ in manifest.values()))
                else:
                    folders = [_unpacked(archive, sha256)]
            self._archives[sha256] = manifest, folders
        return self._archives[sha256]

    def _file(self, sha256: str) -> int:
        with self._lock:
            descriptor = self._files[sha256] = self._files.pop(sha256, 0) or self.ask_for(sha256)
            if len(self._files) > _MAX_OPEN:
                os.close(self._files.pop(next(iter(self._files))))
            return descriptor

    def ask_for(self, name: str) -> int:
        """Gets a descriptor from the daemon: of an upload by its SHA-256, or a `TERMINAL`'s way back."""
        import socket

        send(self._channel, frame({"want": name}))
        with socket.socket(fileno=os.dup(self._channel)) as channel:
            channel.setblocking(True)
            said, attached, _, _ = channel.recvmsg(4096, socket.CMSG_SPACE(4))
        if not attached:
            raise ContentError(f"an object of its job cannot be fetched: {said.decode(errors='replace')}")
        descriptor = int.from_bytes(attached[0][2][:4], sys.byteorder)
        os.set_inheritable(descriptor, False)
        return descriptor


def _same_here(root: str, files: dict[str, list[int]]) -> bool:
    try:
        return all(fingerprint(os.path.join(root, name)) == tuple(theirs) for name, theirs in files.items())
    except OSError:
        return False


def _unpacked(archive: Any, sha256: str) -> str:
    """Unpacks into this account's cache, which keeps the newest archives and those of the last week."""
    import shutil
    import tempfile
    import time

    cache = os.path.expanduser("~/.cache/meshd/modules")
    os.makedirs(cache, 0o700, exist_ok=True)
    folder = os.path.join(cache, sha256)
    if not os.path.isdir(folder):
        archive.extractall(draft := tempfile.mkdtemp(dir=cache))
        try:
            os.rename(draft, folder)
        except OSError:
            # Another slot was first.
            shutil.rmtree(draft)
    os.utime(folder)
    for entry in sorted(os.scandir(cache), key=lambda each: -each.stat().st_mtime)[_MAX_UNPACKED:]:
        if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(entry.path, ignore_errors=True)
    return folder

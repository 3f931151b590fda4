"""A folder of models from the hub, each in a folder of its own. It is bounded, and the longest unused go.

Whoever runs or fetches a model holds a shared lock on the file beside its folder, which keeps it.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from meshd_protocol import codec
from meshd_protocol.errors import invalid
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec
from meshd_protocol.units import format_size

# It holds the model's name, and is written last.
_COMPLETE = ".meshd-model"
# What is left to the disk's owner: a twentieth of it, within this.
_MAX_SPARE_BYTES = 20 * GIB


@dataclass(frozen=True)
class ModelCache:
    root: Path

    def folder(self, model: ModelSpec) -> Path:
        return (
            self.root / hashlib.sha256(codec.pack([model.engine, model.path, model.commit])).hexdigest()[:24]
        )

    def models(self) -> list[str]:
        names = set()
        for marker in self.root.glob(f"*/{_COMPLETE}"):
            with contextlib.suppress(OSError):
                names.add(marker.read_text())
        return sorted(names)

    def lock_file(self, folder: Path) -> BinaryIO:
        # A person could have put a FIFO in their own cache.
        flags = os.O_RDWR | os.O_CREAT | os.O_NONBLOCK
        return os.fdopen(os.open(folder.with_suffix(".lock"), flags, 0o600), "rb")

    def use(self, model: ModelSpec) -> bool:
        """Whether the model is here, which is then noted as its last use."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.folder(model) / _COMPLETE)
            os.utime(self.folder(model))
            return True
        return False

    def complete(self, model: ModelSpec) -> None:
        (self.folder(model) / _COMPLETE).write_text(model.path or "")

    def make_room(self, model: ModelSpec, size: int, limit: int) -> None:
        """Removes other models until this one fits, and none if that would not be enough."""
        own, disk = self.folder(model), shutil.disk_usage(self.root)
        folders = sorted(
            (each for each in self.root.iterdir() if each.is_dir() and each != own), key=os.path.getmtime
        )
        sizes = {each: _size(each) for each in folders}
        on_disk = disk.free + _size(own) - min(disk.total // 20, _MAX_SPARE_BYTES)
        room, unused = min(limit - sum(sizes.values()), on_disk), []
        with contextlib.ExitStack() as locks:
            for folder in folders:
                with contextlib.suppress(BlockingIOError):
                    if room < size:
                        fcntl.flock(
                            locks.enter_context(self.lock_file(folder)), fcntl.LOCK_EX | fcntl.LOCK_NB
                        )
                        room += sizes[folder]
                        unused.append(folder)
            if room < size:
                fix = (
                    "free some of its disk"
                    if on_disk < limit - sum(sizes.values())
                    else "raise [models] cache_bytes"
                )
                has = format_size(max(0, room))
                raise invalid(f"it takes {format_size(size)}, and {self.root} has room for {has}; {fix}")
            for folder in unused:
                (folder / _COMPLETE).unlink(missing_ok=True)
                shutil.rmtree(folder)


def _size(folder: Path) -> int:
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())

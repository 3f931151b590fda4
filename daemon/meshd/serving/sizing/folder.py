"""A folder of model files, on this machine or elsewhere."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from meshd_protocol.errors import invalid


class ModelFolder(Protocol):
    def names(self) -> set[str]:
        """The names of what is directly in it."""

    def size(self, name: str) -> int:
        """Raises `MeshdError` unless that is a regular file."""

    def open(self, name: str) -> BinaryIO: ...


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def names(self) -> set[str]:
        return set(os.listdir(self.path))

    def size(self, name: str) -> int:
        if not (path := self.path / name).is_file():
            raise invalid(f"{name} is {'not a regular file' if path.exists() else 'missing'}")
        return path.stat().st_size

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

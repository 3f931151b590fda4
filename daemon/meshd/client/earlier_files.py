"""Keeps the files of another job, or of another run, from passing for an item's own.

Each `<folder>/<index>/` is labelled with the run that it came from. One with another label is moved to a
folder beside `<folder>`, so nothing is deleted.
"""

import contextlib
import itertools
import os
from collections.abc import Collection
from pathlib import Path

from meshd_protocol.errors import invalid

_ATTRIBUTE = "user.meshd.run"
# Used where the file system has no extended attributes, as NFS often has not.
_LABEL_FILE = ".meshd-run"


class EarlierFiles:
    """Labels the item folders in one output folder, and moves aside those of other runs."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # The folder that files were moved to, once any have been.
        self.moved_to: str | None = None

    def clear_other_jobs(self, tokens: Collection[str]) -> None:
        with contextlib.suppress(FileNotFoundError):
            for name in filter(str.isdecimal, os.listdir(self._folder)):
                if (label := self._label(name)) and label.partition(" ")[0] not in tokens:
                    self._move(name)

    def clear_failed(self, index: int, tokens: Collection[str]) -> None:
        """Moves aside the folder of a failed item with no files, unless it is known to be from this job."""
        path = os.path.join(self._folder, str(index))
        if (
            os.path.isdir(path)
            and os.listdir(path)
            and self._label(str(index)).partition(" ")[0] not in tokens
        ):
            self._move(str(index))

    def claim(self, index: int, token: str, run: str) -> None:
        """Makes and labels an item's folder. Call it before the run's files are written."""
        path, label = os.path.join(self._folder, str(index)), f"{token} {run}"
        if self._label(str(index)) not in ("", label):
            self._move(str(index))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        if os.path.islink(path) or not os.path.isdir(path):
            # Writing the files will fail, and say so.
            return
        try:
            os.setxattr(path, _ATTRIBUTE, label.encode())
        except (OSError, AttributeError):
            Path(path, _LABEL_FILE).unlink(missing_ok=True)
            Path(path, _LABEL_FILE).write_text(label)

    def _label(self, name: str) -> str:
        path = os.path.join(self._folder, name)
        with contextlib.suppress(OSError, AttributeError):
            return os.getxattr(path, _ATTRIBUTE, follow_symlinks=False).decode(errors="replace")
        with contextlib.suppress(OSError), open(os.path.join(path, _LABEL_FILE), errors="replace") as file:
            return file.read(200)
        return ""

    def _move(self, name: str) -> None:
        try:
            self.moved_to = self.moved_to or new_folder(os.path.realpath(self._folder) + ".earlier")
            os.rename(os.path.join(self._folder, name), os.path.join(self.moved_to, name))
        except OSError as error:
            raise invalid(
                f"{os.path.join(self._folder, name)} holds an earlier run's files, and cannot be moved aside "
                f"({error.strerror}); remove it, or choose another folder"
            ) from None


def new_folder(stem: str) -> str:
    """Makes `<stem>-1`, or the next of that kind that is not there."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            os.mkdir(path := f"{stem}-{number}")
            break
    return path

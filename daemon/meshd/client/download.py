"""Writes the files that items collected to `<folder>/<index>/`."""

import asyncio
import contextlib
import io
import itertools
import os
import tempfile
from collections.abc import Collection, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import cast

from meshd.client.connection import JobProxy
from meshd.client.results import ResultPage
from meshd.files import archive
from meshd.files.tree import Parts, Tree, explained
from meshd_protocol.answers import Checkpoints
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.files import Collected
from meshd_protocol.models import validate

Folder = str | os.PathLike[str]
_MAX_PARALLEL_ITEMS = 8
_MAX_MISSES = 20
_ATTRIBUTE = "user.meshd.run"
# Used where the file system has no extended attributes, as NFS often has not.
_LABEL_FILE = ".meshd-run"


def make_writable_folder(folder: Folder) -> None:
    """Makes the folder if it is missing, and raises a `MeshdError` unless files can be written in it."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise invalid(f"{os.fspath(folder)}: it is a file, not a folder") from None
    except OSError as error:
        raise invalid(f"{os.fspath(folder)}: {error.strerror}") from None


class FileDownloader:
    """Writes one job's files to a folder: those of the items that succeeded, or else of the `failed`."""

    def __init__(self, job: JobProxy, folder: Folder, *, failed: bool = False) -> None:
        self._job = job
        self._folder = os.fspath(folder)
        self._failed = failed
        self._earlier = EarlierFiles(self._folder)
        self._cleared = self._notified = False

    async def save(self, page: ResultPage) -> int:
        """Writes the files of a page's items, and returns how many."""
        make_writable_folder(self._folder)
        collected = await asyncio.to_thread(self._claim_folders, page)
        self._notify_of_moves()
        count, items = 0, iter(collected)
        while some := list(islice(items, _MAX_PARALLEL_ITEMS)):
            saves = (self._save_item(*each) for each in some)
            for outcome in await asyncio.gather(*saves, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                count += outcome
        return count

    def _claim_folders(self, page: ResultPage) -> list[tuple[int, Collected]]:
        """Labels each item's folder and moves earlier runs' files aside. Returns the files to write."""
        if not self._cleared:
            self._earlier.clear_other_jobs(page.tokens)
            self._cleared = True
        collected = []
        for batch_slice in page.slices:
            batch = batch_slice.source.batch
            for record in batch_slice.records() if batch.files_size or batch.failed else ():
                if "files" in record and record["ok"] != self._failed:
                    files = validate(Collected, record["files"])
                    with _writing(self._folder, record["index"]):
                        self._earlier.claim(record["index"], batch.token, files.object)
                    collected.append((record["index"], files))
                elif not record["ok"]:
                    self._earlier.clear_failed(record["index"], page.tokens)
        return collected

    async def save_checkpoints(self) -> int:
        """Writes each item's latest save, a gang's to `<index>/<rank>/`. Returns how many."""
        make_writable_folder(self._folder)
        count, after, misses = 0, cast(int | None, 0), 0
        while after is not None:
            page = validate(Checkpoints, await self._job.call("checkpoints", after=after))
            try:
                for index, group in groupby(page.checkpoints, lambda each: each.index):
                    after, saves = index, list(group)
                    with _writing(self._folder, index):
                        self._earlier.claim(index, "checkpoint", saves[0].object)
                    for each in saves:
                        under = (str(index), str(each.rank)) if page.gang else (str(index),)
                        count += await self._write(each.object, each.chunks, under, links=True)
                after = page.next
            except MeshdError as error:
                # A running item's next save replaces the one that was listed.
                if error.code != ErrorCode.RESULTS_LOST or (misses := misses + 1) > _MAX_MISSES:
                    raise
        self._notify_of_moves()
        return count

    def _notify_of_moves(self) -> None:
        if (moved_to := self._earlier.moved_to) and not self._notified:
            self._notified = True
            notice = f"{self._folder} held an earlier run's files; they are now in {moved_to}"
            self._job.connection.notify(notice)

    async def _save_item(self, index: int, files: Collected) -> int:
        await self._write(files.object, files.chunks, (str(index),), links=False)
        for why in files.skipped:
            self._job.connection.notify(f"not collected from item {index}: {why}")
        return files.count

    async def _write(self, name: str, chunks: int, under: Parts, *, links: bool) -> int:
        """Downloads an archive and unpacks it at `under`. Returns the number of entries."""
        # Next to its destination: the system's temporary folder is often held in memory.
        with tempfile.TemporaryFile(dir=self._folder) as spool:
            async for chunk in self._job.chunks(name, chunks):
                await asyncio.to_thread(spool.write, chunk)
            spool.flush()
            os.lseek(spool.fileno(), 0, os.SEEK_SET)
            with archive.ArchiveFile(io.FileIO(spool.fileno(), closefd=False)) as whole:
                return await asyncio.to_thread(_unpack, whole, self._folder, under, links)


@contextlib.contextmanager
def _writing(folder: str, index: int) -> Iterator[None]:
    """Turns an `OSError` into a `MeshdError` that names the item."""
    try:
        yield
    except OSError as error:
        why = explained(error)
        raise invalid(f"the files of item {index} cannot be written to {folder}: {why}") from None


def _unpack(file: archive.ArchiveFile, folder: str, under: Parts, links: bool) -> int:
    with _writing(folder, int(under[0])), Tree.at(folder) as tree:
        try:
            return sum(parts != under for parts in archive.unpack(file, tree, links=links, under=under))
        except MeshdError as error:
            why = f"the files of item {under[0]} are damaged: {error}"
            raise MeshdError(ErrorCode.RESULTS_LOST, why) from None


class EarlierFiles:
    """Labels each item's folder with its run. Another run's is moved aside, and never deleted."""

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
        has_files = os.path.isdir(path) and os.listdir(path)
        if has_files and self._label(str(index)).partition(" ")[0] not in tokens:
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

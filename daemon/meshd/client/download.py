"""Writes the files that items collected to `<folder>/<index>/`, or where the folder's placeholders say."""

import asyncio
import contextlib
import io
import itertools
import os
import tempfile
from collections.abc import Collection, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, cast

from meshd.client.connection import JobProxy
from meshd.client.results import ResultPage
from meshd.files import archive
from meshd.files.tree import Parts, Tree, explained
from meshd.runner import template
from meshd_protocol.answers import Checkpoints, ItemStatus
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.files import Collected, parts_of
from meshd_protocol.models import validate
from meshd_protocol.results import ResultBatch

Folder = str | os.PathLike[str]
_MAX_PARALLEL_ITEMS = 8
_MAX_MISSES = 20
_ATTRIBUTE = "user.meshd.run"
# Used where the file system has no extended attributes, as NFS often has not.
_LABEL_FILE = ".meshd-run"


def split_folder(folder: Folder) -> tuple[str, str | None]:
    """The folder that all items' files are below, and the rest of the path if that has placeholders."""
    path = os.fspath(folder)
    if not template.names_in([path]) or os.path.isdir(path):
        return path, None
    above = path[: path.rfind("/", 0, path.index("{")) + 1]
    return os.path.normpath(above), path.removeprefix(above)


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

    def __init__(self, job: JobProxy, folder: Folder, *, failed: bool = False, flat: bool = False) -> None:
        self._job = job
        self._folder, self._template = (os.fspath(folder), None) if flat else split_folder(folder)
        self._failed = failed
        self._flat = flat
        self._by_index = not flat and self._template is None
        self._earlier = EarlierFiles(self._folder, by_index=self._by_index)
        self._cleared = self._notified = False
        # Where items can share a folder, the item that each file came from.
        self._written: dict[Parts, int] = {}

    async def save(self, page: ResultPage) -> int:
        """Writes the files of a page's items, and returns how many."""
        make_writable_folder(self._folder)
        placed = [
            (await self._place_of(record), batch, record)
            for each in page.slices
            if (batch := each.source.batch).files_size or batch.failed
            for record in each.records()
            if "files" in record or not record["ok"]
        ]
        collected = await asyncio.to_thread(self._claim_folders, placed, page.tokens)
        self._notify_of_moves()
        count, items = 0, iter(collected)
        while some := list(islice(items, _MAX_PARALLEL_ITEMS)):
            saves = (self._save_item(*each) for each in some)
            for outcome in await asyncio.gather(*saves, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                count += outcome
        return count

    async def _place_of(self, record: dict[str, Any]) -> Parts:
        """The item's folder, below the common one."""
        index = record["index"]
        if self._template is None:
            return () if self._flat else (str(index),)
        value = record.get("input")
        if "input" not in record and template.names_in([self._template]) - {"index", "#"}:
            value = validate(ItemStatus, await self._job.call("status", index=index)).input
        path = template.fill(template.parse(self._template), index, index if value is None else value)
        try:
            # Braces that are no placeholder do not tell one item's folder from another's.
            return parts_of(f"{path}/{index}" if path == self._template else path.lstrip("/"))
        except ValueError as error:
            raise invalid(
                f"the files of item {index} cannot be written below {self._folder}: {error}"
            ) from None

    def _claim_folders(
        self, placed: list[tuple[Parts, ResultBatch, dict[str, Any]]], tokens: Collection[str]
    ) -> list[tuple[int, Parts, Collected]]:
        """Labels each item's folder and moves earlier runs' files aside. Returns the files to write."""
        if self._by_index and not self._cleared:
            self._earlier.clear_other_jobs(tokens)
            self._cleared = True
        collected = []
        for parts, batch, record in placed:
            if "files" in record and record["ok"] != self._failed:
                files = validate(Collected, record["files"])
                with _writing(self._folder, record["index"]):
                    self._earlier.claim("/".join(parts), batch.token, files.object)
                collected.append((record["index"], parts, files))
            elif not record["ok"]:
                self._earlier.clear_failed("/".join(parts), tokens)
        return collected

    async def save_checkpoints(self) -> int:
        """Writes each item's latest save, a gang's to `<index>/<rank>/`. Returns how many."""
        if not self._by_index:
            raise invalid("checkpoints are written by index; give a plain folder")
        make_writable_folder(self._folder)
        count, after, misses = 0, cast(int | None, 0), 0
        while after is not None:
            page = validate(Checkpoints, await self._job.call("checkpoints", after=after))
            try:
                for index, group in groupby(page.checkpoints, lambda each: each.index):
                    after, saves = index, list(group)
                    with _writing(self._folder, index):
                        self._earlier.claim(str(index), "checkpoint", saves[0].object)
                    for each in saves:
                        under = (str(index), str(each.rank)) if page.gang else (str(index),)
                        count += await self._write(index, each.object, each.chunks, under, links=True)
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

    async def _save_item(self, index: int, under: Parts, files: Collected) -> int:
        await self._write(index, files.object, files.chunks, under, links=False)
        for why in files.skipped:
            self._job.connection.notify(f"not collected from item {index}: {why}")
        return files.count

    async def _write(self, index: int, name: str, chunks: int, under: Parts, *, links: bool) -> int:
        """Downloads an archive and unpacks it at `under`. Returns the number of entries."""
        # Next to its destination: the system's temporary folder is often held in memory.
        with tempfile.TemporaryFile(dir=self._folder) as spool:
            async for chunk in self._job.chunks(name, chunks):
                await asyncio.to_thread(spool.write, chunk)
            spool.flush()
            os.lseek(spool.fileno(), 0, os.SEEK_SET)
            with archive.ArchiveFile(io.FileIO(spool.fileno(), closefd=False)) as whole:
                entries = await asyncio.to_thread(_unpack, whole, self._folder, index, under, links)
        for parts in (each.parts for each in entries if each.is_file and not self._by_index):
            if (other := self._written.setdefault(parts, index)) != index:
                path, fix = (
                    os.path.join(self._folder, *parts),
                    "give each a folder of its own, as with {index}",
                )
                raise invalid(f"items {other} and {index} both leave {path}; {fix}")
        return len(entries)


@contextlib.contextmanager
def _writing(folder: str, index: int) -> Iterator[None]:
    """Turns an `OSError` into a `MeshdError` that names the item."""
    try:
        yield
    except OSError as error:
        why = explained(error)
        raise invalid(f"the files of item {index} cannot be written to {folder}: {why}") from None


def _unpack(
    file: archive.ArchiveFile, folder: str, index: int, under: Parts, links: bool
) -> list[archive.Unpacked]:
    with _writing(folder, index), Tree.at(folder) as tree:
        try:
            return [
                each for each in archive.unpack(file, tree, links=links, under=under) if each.parts != under
            ]
        except MeshdError as error:
            why = f"the files of item {index} are damaged: {error}"
            raise MeshdError(ErrorCode.RESULTS_LOST, why) from None


class EarlierFiles:
    """Labels each item's folder with its run. Another run's is moved aside, and never deleted.

    Unless folders are named `by_index`, one that has no label is the user's own, and stays so.
    """

    def __init__(self, folder: str, *, by_index: bool) -> None:
        self._by_index = by_index
        # Unless `by_index`, several items can have one folder.
        self._claimed = {""}
        self._folder = folder
        # The folder that files were moved to, once any have been.
        self.moved_to: str | None = None

    def clear_other_jobs(self, tokens: Collection[str]) -> None:
        with contextlib.suppress(FileNotFoundError):
            for name in filter(str.isdecimal, os.listdir(self._folder)):
                if (label := self._label(name)) and label.partition(" ")[0] not in tokens:
                    self._move(name)

    def clear_failed(self, name: str, tokens: Collection[str]) -> None:
        """Moves aside the folder of a failed item with no files, unless it is known to be from this job."""
        path, label = os.path.join(self._folder, name), self._label(name)
        has_files = name and os.path.isdir(path) and os.listdir(path)
        if has_files and (label or self._by_index) and label.partition(" ")[0] not in tokens:
            self._move(name)

    def claim(self, name: str, token: str, run: str) -> None:
        """Makes and labels an item's folder. Call it before the run's files are written."""
        path, label = os.path.join(self._folder, name), f"{token} {run}"
        if not self._by_index:
            if name in self._claimed or (os.path.lexists(path) and not self._label(name)):
                return
            self._claimed.add(name)
        if self._label(name) not in ("", label):
            self._move(name)
        with (
            Tree.at(self._folder) as tree,
            tree.below(parts_of(name)[:-1], make=True),
            contextlib.suppress(FileExistsError),
        ):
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
            here = os.path.samefile(self._folder, ".") and not self._by_index
            stem = "meshd-output" if here else os.path.realpath(self._folder)
            self.moved_to = self.moved_to or new_folder(stem + ".earlier")
            os.makedirs(os.path.dirname(os.path.join(self.moved_to, name)), exist_ok=True)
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

"""One runner's folders. Their paths stay the same from item to item, and what is in them does not."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from meshd.base.logs import Logger
from meshd.config.daemon import Config
from meshd.files import archive
from meshd.files.archive import ArchiveFile
from meshd.files.globs import Globs
from meshd.files.listing import FileKind, Listing, listing_of
from meshd.files.tree import Tree, explained
from meshd.member.core.events import Run
from meshd.member.scratch.cache import Cache
from meshd.member.scratch.checkpoints import Checkpoint
from meshd.member.scratch.disk_room import DiskRoom
from meshd.member.scratch.folder_copy import FolderCopy, Marks, copy_of
from meshd.member.scratch.sent_folder import SentFolder
from meshd.member.scratch.transfers import TransferBoard, Transfers
from meshd.member.scratch.worker import Worker
from meshd.runner import template
from meshd_protocol.errors import MeshdError, invalid, over_limit
from meshd_protocol.files import Collected, parts_of
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import CHUNK_BYTES
from meshd_protocol.units import format_size

_WORK, _CHECKPOINT, _OUTBOX, _INPUT = "work", "checkpoint", "outbox", "input"
_STDIN = "stdin"
_MOST_SKIPPED_NAMED = 5
_QUOTA = "quota of {} a job ([limits] job_bytes)"


@dataclass(frozen=True)
class Site:
    """What a member's scratch folders share. `opened` gives the folder at `path` that holds them."""

    opened: Callable[[], contextlib.AbstractContextManager[Tree]]
    path: str
    config: Config
    board: TransferBoard
    cache: Cache
    room: DiskRoom
    log: Logger


@dataclass(frozen=True)
class Item:
    """An item that has ended. Its files are added to its `details`, and so is an error that fails it."""

    run: Run
    position: int
    value: Any
    details: dict[str, Any]

    @property
    def ok(self) -> bool:
        return "error" not in self.details

    @property
    def may_count(self) -> bool:
        """Whether its record can be the item's: it is a success or a last try, and a gang's rank 0."""
        grant = self.run.grant
        last = "no_retry" in self.details or grant.attempt >= self.run.job.max_attempts
        return (self.ok or last) and not (grant.lease.part and grant.lease.part.rank)


class Scratch:
    def __init__(self, site: Site, name: str, run: Run) -> None:
        self._site = site
        self._name = name
        job = self._job = run.job
        self._quota = run.grant.quota
        self._transfers = Transfers(site.board, run.grant.lease.job)
        self._worker = Worker(site.config.run.user)
        self._sent = SentFolder(job.send)
        # The SHA-256 of the save that the item's checkpoint was restored from, and of its latest.
        self._restored: str | None = None
        self._saved: str | None = None
        self._saved_marks: Marks | None = None
        self._closed = self._has_stdin = False
        self.stdin = os.path.join(self._path(_INPUT), _STDIN) if job.stdin else None
        self.folder = self._path(_WORK) if job.send or job.collect else None
        self.checkpoint = self._path(_CHECKPOINT) if job.checkpoint else None

    @property
    def env(self) -> dict[str, str]:
        paths = {"MESHD_SCRATCH": self.folder, "MESHD_CHECKPOINT": self.checkpoint}
        return {name: path for name, path in paths.items() if path}

    @property
    def has_save(self) -> bool:
        return self._saved is not None

    @property
    def advanced(self) -> bool:
        """Whether the item's latest save differs from the one that it started with."""
        return self._saved != self._restored

    @property
    def has_placeholders(self) -> bool:
        return bool(self._job.batch and self._job.has_items and template.names_in(self._job.collect or []))

    def item_by_item(self, *, command: bool) -> bool:
        """Calls in one process share its memory, so it is no use to keep their sent files apart."""
        return (command and bool(self.folder)) or bool(self._job.collect) or self._job.checkpoint

    def outbox(self, *, command: bool) -> str | None:
        """Where the runner puts each call's new files, if the daemon does not look between calls."""
        shared = self._job.keeps_new_files and not self.item_by_item(command=command)
        return self._path(_OUTBOX) if shared else None

    async def fill(self) -> None:
        """Leaves the sent files as they were sent, and nothing else."""
        with _blaming("its scratch folder cannot be made"):
            await self._worker.do(self._sweep)
        cache, transfers, send = self._site.cache, self._transfers, self._job.send
        copies: list[tuple[str, str, Callable[[ArchiveFile], None]]] = [
            (
                f"the sent {'archive' if send[number].archive else 'file'} {send[number].path[:200]!r}",
                send[number].sha256,
                partial(self._lay, number),
            )
            for number in self._sent.lacking
        ]
        if self._job.stdin and not self._has_stdin:
            copies.append(("its standard input", self._job.stdin, self._lay_stdin))
        if not copies:
            return
        size = 0
        for what, sha256, _ in copies:
            with _blaming(what):
                size += await cache.warm(sha256, transfers)
        async with self._site.room.reserved(self, size):
            for what, sha256, lay in copies:
                # If this is cancelled, closing the file is what stops the worker.
                with _blaming(what), await cache.open(sha256, transfers) as content:
                    await self._worker.do(partial(lay, content))
        self._has_stdin = True

    async def begin(self, run: Run, position: int) -> None:
        self._restored = self._saved = self._saved_marks = None
        await self.fill()
        if self.checkpoint:
            site = self._site
            with _blaming("its checkpoint cannot be restored"):
                saved = await self.checkpoint_of(run, position).latest(
                    run.grant.lineage, site.cache, site.log
                )
                if saved:
                    with saved.file:
                        await self._worker.do(partial(self._restore, saved.file))
                    self._restored = self._saved = saved.sha256

    async def collect(self, item: Item, *, with_common_files: bool = True) -> None:
        if self._job.keeps_new_files:
            await self._collect(item, _WORK, self._list_new)
        elif self._job.collect:
            filling = (self._index(item.position), item.value) if self._job.has_items else None
            globs = Globs.for_item(self._job.collect, filling, with_common=with_common_files)
            await self._collect(item, _WORK, partial(self._list, _WORK, globs))

    async def collect_outbox(self, item: Item, name: str) -> None:
        which = f"{_OUTBOX}/{name}"
        await self._collect(item, which, partial(self._list, which, Globs()))
        await self._worker.do(partial(self._empty, which))

    async def save(self, run: Run, position: int) -> bool:
        """Saves the checkpoint of an item whose processes are dead. Returns whether there was any."""
        with _explaining():
            found = await self._worker.do(self._list_checkpoint)
            if found.entries:
                pieces = self._packed(_CHECKPOINT, found)
                self._saved = await self.checkpoint_of(run, position).save(pieces, found.size)
        return bool(found.entries)

    async def copy_checkpoint(self, pids: list[int]) -> FolderCopy | None:
        """For an item that is running. None if there is nothing new."""
        assert self.checkpoint is not None
        packed = partial(self._pieces, _CHECKPOINT)
        copy = partial(copy_of, self.checkpoint, self._list_checkpoint, packed, pids, self._saved_marks)
        with _explaining():
            return await self._worker.do(copy)

    async def save_copy(self, run: Run, position: int, copy: FolderCopy | None) -> bool:
        """Returns whether it differed from the last save."""
        if copy is None:
            return False
        with copy.file, _explaining():
            if new := copy.sha256 != self._saved:
                pieces = self._worker.each(iter(partial(copy.file.read, CHUNK_BYTES), b""))
                self._saved = await self.checkpoint_of(run, position).save(pieces, copy.size)
        self._saved_marks = copy.marks
        return new

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await asyncio.shield(asyncio.wrap_future(self._worker.last(self._remove)))
            self._site.room.release(self)

    async def _collect(self, item: Item, which: str, find: Callable[[], Listing]) -> None:
        if not item.may_count:
            return
        lease = item.run.grant.lease
        name = f"{lease.id}-{self._index(item.position)}-files"
        try:
            with _blaming("its files cannot be collected"):
                found = await self._worker.do(find)
                if not found.entries and not found.skipped:
                    return
                advice = "; say which to keep with collect" if self._job.keeps_new_files else ""
                _check_size(found, self._quota, _QUOTA + advice)
                written = await self._transfers.put(lease.token, name, self._packed(which, found), found.size)
        except MeshdError as error:
            item.details.setdefault("error", error.message)
            return
        files = Collected(
            object=name,
            chunks=written.chunks,
            size=written.size,
            count=sum(entry.kind is FileKind.FILE for entry in found.entries),
            skipped=found.skipped[:_MOST_SKIPPED_NAMED],
        )
        item.details["files"] = files.model_dump(exclude_defaults=True)

    def checkpoint_of(self, run: Run, position: int) -> Checkpoint:
        return Checkpoint(self._transfers, run.grant.lease, self._index(position))

    def _index(self, position: int) -> int:
        return next(self._job.indexes.of(Ranges.span(position, position + 1)))

    def _path(self, which: str) -> str:
        return os.path.join(self._site.path, self._name, which)

    def _packed(self, which: str, found: Listing) -> AsyncIterator[bytes]:
        return self._worker.each(self._pieces(which, found))

    # The rest runs on the worker.

    def _pieces(self, which: str, found: Listing) -> Iterator[bytes]:
        above = self._path(which) + "/"
        with self._opened(which) as tree:
            yield from archive.pack(found.entries, lambda path: tree.read(parts_of(path.removeprefix(above))))

    def _list_checkpoint(self) -> Listing:
        found = self._list(_CHECKPOINT, Globs())
        if (chosen := self._site.config.files.checkpoint_bytes) is not None:
            _check_size(found, chosen, "limit of {} ([files] checkpoint_bytes)")
        _check_size(found, self._quota, _QUOTA)
        if found.skipped:
            self._site.log.warning(
                "a checkpoint is incomplete", job=self._transfers.job, why=found.skipped[0]
            )
        return found

    @contextlib.contextmanager
    def _opened(self, which: str) -> Iterator[Tree]:
        with contextlib.ExitStack() as stack:
            tree = stack.enter_context(self._site.opened())
            for name in (self._name, *which.split("/")):
                tree = stack.enter_context(tree.reclaimed(name))
            yield tree

    def _sweep(self) -> None:
        if self.folder:
            with self._opened(_WORK) as tree:
                self._sent.sweep(tree)
        if self.checkpoint:
            with self._opened(_CHECKPOINT) as tree:
                tree.empty()

    def _lay(self, number: int, content: archive.ArchiveFile) -> None:
        with self._opened(_WORK) as tree:
            self._sent.lay(tree, number, content)

    def _lay_stdin(self, content: archive.ArchiveFile) -> None:
        with self._opened(_INPUT) as tree:
            tree.write((_STDIN,), content, executable=False)

    def _restore(self, saved: archive.ArchiveFile) -> None:
        with self._opened(_CHECKPOINT) as tree:
            for _ in archive.unpack(saved, tree, links=True):
                pass

    def _list(self, which: str, globs: Globs) -> Listing:
        with self._opened(which):
            return listing_of(self._path(which), globs, keep_links=which == _CHECKPOINT)

    def _list_new(self) -> Listing:
        with self._opened(_WORK):
            return listing_of(self._path(_WORK), keep_links=False, passed_over=self._sent.is_no_output)

    def _empty(self, which: str) -> None:
        parent, name = which.split("/")
        with self._opened(parent) as tree:
            tree.remove(name)

    def _remove(self) -> None:
        try:
            with self._site.opened() as root, contextlib.suppress(FileNotFoundError):
                root.remove(self._name)
        except OSError as error:
            self._site.log.warning("a scratch folder cannot be removed", why=explained(error))


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise invalid(explained(error)) from None


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        with _explaining():
            yield
    except MeshdError as error:
        raise invalid(f"{what}: {error}") from None


def _check_size(found: Listing, limit: int, named: str) -> None:
    if found.size > limit:
        raise over_limit(f"{format_size(found.size)} is over the {named.format(format_size(limit))}")

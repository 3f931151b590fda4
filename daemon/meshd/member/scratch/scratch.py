"""One runner's scratch folders, which it refills for each item, collects files from, and checkpoints."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from meshd.files import archive
from meshd.files.archive import ArchiveFile
from meshd.files.listing import FileKind, Globs, Listing, listing_of
from meshd.files.tree import Tree, explained
from meshd.guard.account import Account
from meshd.member.core.events import Run
from meshd.member.scratch.checkpoints import Checkpoint, FolderCopy, Signatures, consistent_copy
from meshd.member.scratch.own_files import of_earlier_stage
from meshd.member.scratch.sent_files import Source, StoredContent, sent, uploaded
from meshd.member.scratch.sent_folder import SentFolder
from meshd.member.scratch.transfers import JobTransfers
from meshd.member.scratch.workspace import FileWorker, Workspace, opened_root
from meshd.runner import template
from meshd_protocol.errors import MeshdError, invalid, over_limit
from meshd_protocol.files import Collected, parts_of
from meshd_protocol.results import CHUNK_BYTES
from meshd_protocol.units import format_size

_WORK, _CHECKPOINT, _OUTBOX, _INPUT = "work", "checkpoint", "outbox", "input"
_STDIN = "stdin"
_MAX_SKIPPED_NAMES = 5
_QUOTA = "quota of {} a job ([limits] job_bytes)"


@dataclass(frozen=True)
class EndedItem:
    """An item that has ended. Its files are added to its `details`, and so is an error that fails it."""

    run: Run
    index: int
    value: Any
    details: dict[str, Any]

    @property
    def may_count(self) -> bool:
        """Whether its record can be the item's: it is a success or a last try, and a gang's rank 0."""
        last = "no_retry" in self.details or self.run.grant.attempt >= self.run.job.max_attempts
        return ("error" not in self.details or last) and self.run.rules.primary


class Scratch:
    # The current item's stored checkpoint. `begin` sets it.
    saves: Checkpoint

    def __init__(self, workspace: Workspace, name: str, run: Run, account: Account | None) -> None:
        self._workspace = workspace
        self._name = name
        job = self._job = run.job
        self._quota = run.grant.quota
        self._transfers = JobTransfers(workspace.tracker, run.grant.lease.job)
        self._worker = FileWorker(account)
        self._root, self._uid = workspace.root_for(account), account.uid if account else os.geteuid()
        self._uploaders = job.person, *run.grant.uploaders
        self._sent = SentFolder([])
        # The SHA-256 of the save that the item's checkpoint was restored from, and of its latest.
        self._restored: str | None = None
        self._saved: str | None = None
        self.saved_bytes = 0
        self._saved_signatures: Signatures | None = None
        self._closed = self._has_stdin = False
        self.stdin = os.path.join(self._path(_INPUT), _STDIN) if job.stdin else None
        self.folder = self._path(_WORK) if job.in_scratch else None
        self.checkpoint = self._path(_CHECKPOINT) if job.checkpoint else None

    @classmethod
    async def create(cls, workspace: Workspace, run: Run, account: Account | None) -> "Scratch":
        """Makes a runner's folders, with the job's files in them. It waits out a bus outage."""
        await workspace.ready()
        scratch = cls(workspace, f"{run.grant.lease.job}-{secrets.token_hex(4)}", run, account)
        try:
            await scratch._fill_common(run)
        except BaseException:
            await scratch.close()
            raise
        return scratch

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
        """Whether the daemon has to handle the files between one item and the next."""
        # Calls in one process share its memory, so it is no use to keep their sent files apart.
        job = self._job
        return (command and bool(self.folder)) or bool(job.collect) or job.checkpoint or job.has_own_files

    def outbox(self, *, command: bool) -> str | None:
        """Where the runner puts each call's new files, if the daemon does not look between calls."""
        shared = self._job.keeps_new_files and not self.item_by_item(command=command)
        return self._path(_OUTBOX) if shared else None

    async def _fill_common(self, run: Run) -> None:
        common = [sent(each, self._uploaders, self._transfers) for each in self._job.send]
        if self._job.gather:
            common += await of_earlier_stage(run, self._transfers)
        self._sent = SentFolder(common)
        await self._fill([])

    async def _fill(self, own: list[Source]) -> None:
        """Leaves the job's files and the item's `own` as they were sent, and nothing else."""
        with _error_context("its scratch folder cannot be made"):
            await self._worker.run(partial(self._reset, own))
        copies: list[tuple[str, StoredContent, Callable[[ArchiveFile], None]]] = []
        for number in self._sent.missing:
            source = self._sent.sources[number]
            copies.append((source.what, source.content, partial(self._copy_sent, number)))
        if self._job.stdin and not self._has_stdin:
            content = uploaded(self._job.stdin, self._uploaders, self._transfers)
            copies.append(("its standard input", content, self._copy_stdin))
        if not copies:
            return
        cache, size = self._workspace.cache, 0
        for what, content, _ in copies:
            with _error_context(what):
                size += await cache.warm(content)
        async with self._workspace.disk.reserved(self, size):
            for what, content, copy_in in copies:
                # If this is cancelled, closing the file is what stops the worker.
                with _error_context(what), await cache.open(content) as file:
                    await self._worker.run(partial(copy_in, file))
        self._has_stdin = True

    async def _own_files(self, run: Run, indexes: list[int]) -> list[Source]:
        job, uploaders, transfers, own = self._job, self._uploaders, self._transfers, []
        with _error_context("its own files cannot be found"):
            if job.send_each:
                listed = (
                    await self._workspace.own_files.get(uploaded(job.send_each, uploaders, transfers))
                ).files
                if missing := [index for index in indexes if index not in listed]:
                    raise invalid(f"send_each does not list item {missing[0]}")
                entries = dict.fromkeys(each for index in indexes for each in listed[index])
                own += [sent(each, uploaders, transfers) for each in entries]
            if job.after_each and self.folder:
                own += await of_earlier_stage(run, transfers)
        return own

    async def begin(self, run: Run) -> None:
        """Resets the folders for the run's item, or its batch, and restores its checkpoint."""
        self._restored = self._saved = self._saved_signatures = None
        index, *_ = indexes = list(self._job.indexes.of(run.grant.lease.items))
        await self._fill(await self._own_files(run, indexes))
        if self.checkpoint:
            self.saves, workspace = Checkpoint(self._transfers, run.grant.lease, index), self._workspace
            with _error_context("its checkpoint cannot be restored"):
                if saved := await self.saves.latest(run.grant.lineage, workspace.cache, workspace.log):
                    with saved.file:
                        await self._worker.run(partial(self._restore, saved.file))
                    self._restored = self._saved = saved.sha256

    async def collect(self, item: EndedItem, *, with_common_files: bool = True) -> None:
        if self._job.keeps_new_files:
            await self._collect(item, _WORK, self._list_new)
        elif self._job.collect:
            filling = (item.index, item.value) if self._job.has_items else None
            globs = Globs.for_item(self._job.collect, filling, with_common=with_common_files)
            await self._collect(item, _WORK, partial(self._list, _WORK, globs))

    async def collect_outbox(self, item: EndedItem, name: str) -> None:
        subfolder = f"{_OUTBOX}/{name}"
        await self._collect(item, subfolder, partial(self._list, subfolder, Globs()))
        await self._worker.run(partial(self._empty, subfolder))

    async def save(self) -> bool:
        """Saves the checkpoint of an item whose processes are dead. Returns whether there was any."""
        with _converting_os_errors():
            found = await self._worker.run(self._list_checkpoint)
            if found.entries:
                self._saved = await self.saves.save(self._packed(_CHECKPOINT, found), found.size)
                self.saved_bytes = found.size
        return bool(found.entries)

    async def copy_checkpoint(self, pids: list[int]) -> FolderCopy | None:
        """Copies a running item's checkpoint folder. None if there is nothing new."""
        assert self.checkpoint is not None
        packed, unless = partial(self._pieces, _CHECKPOINT), self._saved_signatures
        copy = partial(consistent_copy, self.checkpoint, self._list_checkpoint, packed, pids, unless)
        with _converting_os_errors():
            return await self._worker.run(copy)

    async def save_copy(self, copy: FolderCopy | None) -> bool:
        """Stores the copy if it differs from the last save, and returns whether it did."""
        if copy is None:
            return False
        with copy.file, _converting_os_errors():
            if new := copy.sha256 != self._saved:
                pieces = self._worker.iterate(iter(partial(copy.file.read, CHUNK_BYTES), b""))
                self._saved = await self.saves.save(pieces, copy.size)
                self.saved_bytes = copy.size
        self._saved_signatures = copy.signatures
        return new

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await asyncio.shield(asyncio.wrap_future(self._worker.finish_with(self._remove)))
            self._workspace.disk.release(self)

    async def _collect(self, item: EndedItem, subfolder: str, find: Callable[[], Listing]) -> None:
        if not item.may_count:
            return
        lease = item.run.grant.lease
        name = f"{lease.id}-{item.index}-files"
        try:
            with _error_context("its files cannot be collected"):
                found = await self._worker.run(find)
                if not found.entries and not found.skipped:
                    return
                advice = "; say which to keep with collect" if self._job.keeps_new_files else ""
                _check_size(found, self._quota, _QUOTA + advice)
                pieces = self._workspace.cache.keeping(self._packed(subfolder, found), found.size)
                async with contextlib.aclosing(pieces):
                    written = await self._transfers.put(lease.token, name, pieces, found.size)
        except MeshdError as error:
            item.details.setdefault("error", error.message)
            return
        files = Collected(
            object=name,
            chunks=written.chunks,
            size=written.size,
            count=sum(entry.kind is FileKind.FILE for entry in found.entries),
            sha256=written.sha256,
            skipped=found.skipped[:_MAX_SKIPPED_NAMES],
        )
        item.details["files"] = files.model_dump(exclude_defaults=True)

    def _path(self, subfolder: str) -> str:
        return os.path.join(self._root, self._name, subfolder)

    def _packed(self, subfolder: str, found: Listing) -> AsyncIterator[bytes]:
        return self._worker.iterate(self._pieces(subfolder, found))

    # The rest runs on the worker.

    def _pieces(self, subfolder: str, found: Listing) -> Iterator[bytes]:
        above = self._path(subfolder) + "/"
        with self._opened(subfolder) as tree:

            def open_file(path: str) -> BinaryIO:
                return tree.read(parts_of(path.removeprefix(above)))

            # With times, a checkpoint would seem to have changed whenever it was written again.
            yield from archive.pack(found.entries, open_file, times=subfolder != _CHECKPOINT)

    def _list_checkpoint(self) -> Listing:
        found = self._list(_CHECKPOINT, Globs())
        if (chosen := self._workspace.config.files.checkpoint_bytes) is not None:
            _check_size(found, chosen, "limit of {} ([files] checkpoint_bytes)")
        _check_size(found, self._quota, _QUOTA)
        if found.skipped:
            job, why = self._transfers.job, found.skipped[0]
            self._workspace.log.warning("a checkpoint is incomplete", job=job, why=why)
        return found

    @contextlib.contextmanager
    def _opened(self, subfolder: str) -> Iterator[Tree]:
        with contextlib.ExitStack() as stack:
            tree = stack.enter_context(opened_root(self._root, self._uid))
            for name in (self._name, *subfolder.split("/")):
                tree = stack.enter_context(tree.reclaimed(name))
            yield tree

    def _reset(self, own: list[Source]) -> None:
        if self.folder:
            with self._opened(_WORK) as tree:
                self._sent.reset(tree, own)
        if self.checkpoint:
            with self._opened(_CHECKPOINT) as tree:
                tree.empty()

    def _copy_sent(self, number: int, content: archive.ArchiveFile) -> None:
        with self._opened(_WORK) as tree:
            self._sent.copy_in(tree, number, content)

    def _copy_stdin(self, content: archive.ArchiveFile) -> None:
        with self._opened(_INPUT) as tree:
            tree.write((_STDIN,), content, executable=False)

    def _restore(self, saved: archive.ArchiveFile) -> None:
        with self._opened(_CHECKPOINT) as tree:
            for _ in archive.unpack(saved, tree, links=True):
                pass

    def _list(self, subfolder: str, globs: Globs) -> Listing:
        with self._opened(subfolder):
            return listing_of(self._path(subfolder), globs, keep_links=subfolder == _CHECKPOINT)

    def _list_new(self) -> Listing:
        with self._opened(_WORK):
            return listing_of(self._path(_WORK), keep_links=False, passed_over=self._sent.is_no_output)

    def _empty(self, subfolder: str) -> None:
        parent, name = subfolder.split("/")
        with self._opened(parent) as tree:
            tree.remove(name)

    def _remove(self) -> None:
        try:
            with opened_root(self._root, self._uid) as root, contextlib.suppress(FileNotFoundError):
                root.remove(self._name)
        except OSError as error:
            self._workspace.log.warning("a scratch folder cannot be removed", why=explained(error))


@contextlib.contextmanager
def _converting_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise invalid(explained(error)) from None


@contextlib.contextmanager
def _error_context(what: str) -> Iterator[None]:
    try:
        with _converting_os_errors():
            yield
    except MeshdError as error:
        raise invalid(f"{what}: {error}") from None


def _check_size(found: Listing, limit: int, named: str) -> None:
    if found.size > limit:
        raise over_limit(f"{format_size(found.size)} is over the {named.format(format_size(limit))}")

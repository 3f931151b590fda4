"""One runner's folders. Their paths stay the same from item to item, and what is in them does not."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from meshd.config import Config
from meshd.files import archive
from meshd.files.cache import Cache
from meshd.files.checkpoints import Checkpoint
from meshd.files.globs import Globs
from meshd.files.listing import Kind, Listing, listing_of
from meshd.files.sent_folder import SentFolder
from meshd.files.transfers import Transfers
from meshd.files.tree import Tree, explained
from meshd.files.worker import Worker
from meshd.logs import Logger
from meshd.member.events import Run
from meshd.runner import template
from meshd_protocol.errors import MeshdError, invalid, over_limit
from meshd_protocol.files import Collected, parts_of
from meshd_protocol.job import JobDocument
from meshd_protocol.ranges import Ranges
from meshd_protocol.units import format_size

_WORK, _CHECKPOINT, _OUTBOX, _INPUT = "work", "checkpoint", "outbox", "input"
_STDIN = "stdin"
# An evicted item is handed back without its checkpoint once the store has been silent for this long.
_EVICTION_PATIENCE = 10.0
_MOST_SKIPPED_NAMED = 5


@dataclass(frozen=True)
class Site:
    """What a member's scratch folders share. `opened` gives the folder at `path` that holds them."""

    opened: Callable[[], contextlib.AbstractContextManager[Tree]]
    path: str
    config: Config
    transfers: Transfers
    cache: Cache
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
    def __init__(self, site: Site, name: str, job: JobDocument) -> None:
        self._site = site
        self._name = name
        self._job = job
        self._worker = Worker(site.config.run.user)
        self._sent = SentFolder(job.send)
        # The checkpoint folder holds an item's state: wholly restored, and not yet saved.
        self._unsaved = False
        # The SHA-256 of the save that it was restored from.
        self._restored: str | None = None
        self._closed = self._has_stdin = False
        self.stdin = os.path.join(self._path(_INPUT), _STDIN) if job.stdin else None
        self.folder = self._path(_WORK) if job.send or job.collect else None
        self.checkpoint = self._path(_CHECKPOINT) if job.checkpoint else None

    @property
    def env(self) -> dict[str, str]:
        paths = {"MESHD_SCRATCH": self.folder, "MESHD_CHECKPOINT": self.checkpoint}
        return {name: path for name, path in paths.items() if path}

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
        for number in self._sent.lacking:
            entry = self._job.send[number]
            with (
                _blaming(f"the sent {'archive' if entry.archive else 'file'} {entry.path[:200]!r}"),
                # If this is cancelled, closing the file is what stops the worker.
                await self._site.cache.open(entry.sha256) as content,
            ):
                await self._worker.do(partial(self._lay, number, content))
        if self._job.stdin and not self._has_stdin:
            with _blaming("its standard input"), await self._site.cache.open(self._job.stdin) as content:
                await self._worker.do(partial(self._lay_stdin, content))
            self._has_stdin = True

    async def begin(self, run: Run, position: int) -> None:
        self._unsaved, self._restored = False, None
        await self.fill()
        if self.checkpoint:
            site = self._site
            with _blaming("its checkpoint cannot be restored"):
                saved = await self._checkpoint(run, position).latest(run.grant.lineage, site.cache, site.log)
                if saved:
                    with saved.file:
                        await self._worker.do(partial(self._restore, saved.file))
                    self._restored = saved.sha256
            self._unsaved = True

    async def finish(self, item: Item, *, with_common_files: bool = True) -> None:
        """Collects the item's files, and saves or drops its checkpoint."""
        job, part, checkpoint = (
            self._job,
            item.run.grant.lease.part,
            self._checkpoint(item.run, item.position),
        )
        # Often only rank 0 of a gang saves, so no other can tell that the item has got no further.
        if not item.ok and (await self._save(checkpoint) or (self.checkpoint and part and part.rank)):
            item.details.pop("no_retry", None)
        if job.keeps_new_files:
            await self._collect(item, _WORK, self._list_new)
        elif job.collect:
            filling = (self._index(item.position), item.value) if job.has_items else None
            globs = Globs.for_item(job.collect, filling, with_common=with_common_files)
            await self._collect(item, _WORK, partial(self._list, _WORK, globs))
        # A part that succeeds runs again if another fails, and a replica always does.
        if not item.ok or part or job.service:
            await self._save(checkpoint)
        elif self.checkpoint:
            await checkpoint.drop()
        self._unsaved = False

    async def collect_outbox(self, item: Item, name: str) -> None:
        which = f"{_OUTBOX}/{name}"
        await self._collect(item, which, partial(self._list, which, Globs()))
        await self._worker.do(partial(self._empty, which))

    async def interrupted(self, run: Run, position: int) -> None:
        """Call it once the item's processes are dead, and before the item is handed back."""
        transfers = replace(self._site.transfers, patience=_EVICTION_PATIENCE)
        await self._save(replace(self._checkpoint(run, position), transfers=transfers))

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await asyncio.shield(asyncio.wrap_future(self._worker.last(self._remove)))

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
                quota = "quota of {} a job ([limits] job_bytes)" + advice
                _check_size(found, self._site.config.limits.job_bytes, quota)
                written = await self._site.transfers.put(lease.token, name, self._packed(which, found))
        except MeshdError as error:
            item.details.setdefault("error", error.message)
            return
        files = Collected(
            object=name,
            chunks=written.chunks,
            size=written.size,
            count=sum(entry.kind is Kind.FILE for entry in found.entries),
            skipped=found.skipped[:_MOST_SKIPPED_NAMED],
        )
        item.details["files"] = files.model_dump(exclude_defaults=True)

    async def _save(self, checkpoint: Checkpoint) -> bool:
        """Returns whether it has advanced. A save that fails costs only the progress since the last one."""
        unsaved, self._unsaved, saved = self._unsaved, False, None
        if not unsaved:
            return False
        site, about = self._site, {"job": checkpoint.lease.job, "index": checkpoint.index}
        try:
            with _blaming("it was not saved"):
                found = await self._worker.do(partial(self._list, _CHECKPOINT, Globs()))
                _check_size(
                    found, site.config.files.checkpoint_bytes, "limit of {} ([files] checkpoint_bytes)"
                )
                if found.entries:
                    saved = await checkpoint.save(self._packed(_CHECKPOINT, found))
            if found.skipped:
                site.log.warning("a checkpoint is incomplete", **about, why=found.skipped[0])
        except MeshdError as error:
            site.log.warning("a checkpoint was lost", **about, why=error.message)
        return saved not in (None, self._restored)

    def _checkpoint(self, run: Run, position: int) -> Checkpoint:
        return Checkpoint(self._site.transfers, run.grant.lease, self._index(position))

    def _index(self, position: int) -> int:
        return next(self._job.indexes.of(Ranges.span(position, position + 1)))

    def _path(self, which: str) -> str:
        return os.path.join(self._site.path, self._name, which)

    def _packed(self, which: str, found: Listing) -> AsyncIterator[bytes]:
        def pieces() -> Iterator[bytes]:
            above = self._path(which) + "/"
            with self._opened(which) as tree:
                yield from archive.pack(
                    found.entries, lambda path: tree.read(parts_of(path.removeprefix(above)))
                )

        return self._worker.each(pieces())

    # The rest runs on the worker.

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
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except MeshdError as error:
        raise invalid(f"{what}: {error}") from None
    except OSError as error:
        raise invalid(f"{what}: {explained(error)}") from None


def _check_size(found: Listing, limit: int, named: str) -> None:
    if found.size > limit:
        raise over_limit(f"{format_size(found.size)} is over the {named.format(format_size(limit))}")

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
from meshd_protocol.errors import MeshdError, invalid, over_limit
from meshd_protocol.files import Collected, parts_of
from meshd_protocol.job import JobDocument
from meshd_protocol.ranges import Ranges
from meshd_protocol.units import format_size

_WORK, _CHECKPOINT = "work", "checkpoint"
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


class Scratch:
    def __init__(self, site: Site, name: str, job: JobDocument) -> None:
        self._site = site
        self._name = name
        self._job = job
        self._worker = Worker(site.config.run.user)
        self._sent = SentFolder(job.send)
        # The checkpoint folder holds an item's state: wholly restored, and not yet saved.
        self._unsaved = False
        self._closed = False
        self.folder = self._path(_WORK) if job.send or job.collect else None
        self.checkpoint = self._path(_CHECKPOINT) if job.checkpoint else None

    @property
    def env(self) -> dict[str, str]:
        paths = {"MESHD_SCRATCH": self.folder, "MESHD_CHECKPOINT": self.checkpoint}
        return {name: path for name, path in paths.items() if path}

    def item_by_item(self, command: bool) -> bool:
        """Calls in one process share its memory, so it is no use to keep their sent files apart."""
        return command or bool(self._job.collect) or self._job.checkpoint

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

    async def begin(self, run: Run, position: int) -> None:
        self._unsaved = False
        await self.fill()
        if self.checkpoint:
            site = self._site
            with _blaming("its checkpoint cannot be restored"):
                saved = await self._checkpoint(run, position).latest(run.grant.lineage, site.cache, site.log)
                if saved:
                    with saved:
                        await self._worker.do(partial(self._restore, saved))
            self._unsaved = True

    async def finish(self, run: Run, position: int, value: Any, *, ok: bool) -> dict[str, Any]:
        """Returns what to add to the item's details. With an `error`, the item has failed."""
        details: dict[str, Any] = {}
        part = run.grant.lease.part
        # Files are kept only of a run whose record can count: a success or a last try, and a gang's rank 0.
        if self._job.collect and (ok or run.grant.attempt >= self._job.attempts) and not (part and part.rank):
            try:
                with _blaming("its files cannot be collected"):
                    details = await self._collect(run, position, value)
            except MeshdError as error:
                details = {"error": error.message}
        # A part that succeeds runs again if another fails, and a replica always does.
        if not ok or "error" in details or part or self._job.service:
            await self._save(self._checkpoint(run, position))
        elif self.checkpoint:
            await self._checkpoint(run, position).drop()
        self._unsaved = False
        return details

    async def interrupted(self, run: Run, position: int) -> None:
        """Call it once the item's processes are dead, and before the item is handed back."""
        transfers = replace(self._site.transfers, patience=_EVICTION_PATIENCE)
        await self._save(replace(self._checkpoint(run, position), transfers=transfers))
        self._unsaved = False

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await asyncio.shield(asyncio.wrap_future(self._worker.last(self._remove)))

    async def _collect(self, run: Run, position: int, value: Any) -> dict[str, Any]:
        lease, index = run.grant.lease, self._index(position)
        globs = Globs.for_item(self._job.collect, index, value)
        found = await self._worker.do(partial(self._list, _WORK, globs))
        if not found.entries and not found.skipped:
            return {}
        _check_size(found, self._site.config.limits.job_bytes, "quota of {} a job ([limits] job_bytes)")
        name = f"{lease.id}-{index}-files"
        written = await self._site.transfers.put(lease.token, name, self._packed(_WORK, found))
        files = Collected(
            object=name,
            chunks=written.chunks,
            size=written.size,
            count=sum(entry.kind is Kind.FILE for entry in found.entries),
            skipped=found.skipped[:_MOST_SKIPPED_NAMED],
        )
        return {"files": files.model_dump(exclude_defaults=True)}

    async def _save(self, checkpoint: Checkpoint) -> None:
        """A save that fails costs the item only its progress since the last one."""
        if not self._unsaved:
            return
        site, about = self._site, {"job": checkpoint.lease.job, "index": checkpoint.index}
        try:
            with _blaming("it was not saved"):
                found = await self._worker.do(partial(self._list, _CHECKPOINT, Globs()))
                _check_size(
                    found, site.config.files.checkpoint_bytes, "limit of {} ([files] checkpoint_bytes)"
                )
                if found.entries:
                    await checkpoint.save(self._packed(_CHECKPOINT, found))
            if found.skipped:
                site.log.warning("a checkpoint is incomplete", **about, why=found.skipped[0])
        except MeshdError as error:
            site.log.warning("a checkpoint was lost", **about, why=error.message)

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
        with self._site.opened() as root, root.reclaimed(self._name) as own, own.reclaimed(which) as tree:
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

    def _restore(self, saved: archive.ArchiveFile) -> None:
        with self._opened(_CHECKPOINT) as tree:
            for _ in archive.unpack(saved, tree, links=True):
                pass

    def _list(self, which: str, globs: Globs) -> Listing:
        with self._opened(which):
            return listing_of(self._path(which), globs, keep_links=which == _CHECKPOINT)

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

"""Saves, restores and drops an item's checkpoint, and copies its folder while the item runs.

`store/objects.py` has the stored format, and `exec/item_files.py` decides when to save.
"""

import contextlib
import hashlib
import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

from meshd.base.logs import Logger
from meshd.files.archive import ArchiveFile
from meshd.files.listing import Listing
from meshd.guard.tree import file_open_for_writing
from meshd.member.scratch.sent_files import ContentCache
from meshd.member.scratch.transfers import JobTransfers
from meshd.store.objects import Save, best_first, saves_on
from meshd.store.streams import erase
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Holding
from meshd_protocol.results import CHUNK_BYTES

Signatures = dict[tuple[str, ...], tuple[int, ...]]
# File times move in ticks. A file that changed in this one could change again unnoticed.
TICK_SECONDS = 0.02


class FetchedSave(NamedTuple):
    file: ArchiveFile
    sha256: str


@dataclass(frozen=True)
class Checkpoint:
    """One item's checkpoint under one lease. It is named by index, which a retry keeps, and by gang rank."""

    transfers: JobTransfers
    lease: Holding
    index: int

    async def latest(self, lineage: Sequence[str], cache: ContentCache, log: Logger) -> FetchedSave | None:
        """The best save that is whole, of this job or else of the nearest one that it retries."""
        for token in (self.lease.token, *lineage):
            damaged: list[Save] = []
            # Listed anew each time: a save also goes missing when a better one has just replaced it.
            while save := next((each for each in await self._saves(token) if each not in damaged), None):
                try:
                    size = save.chunks * CHUNK_BYTES
                    pieces = self.transfers.get_object(token, save.object, save.chunks, size)
                    return FetchedSave(await cache.spool(pieces, save.sha256), save.sha256)
                except MeshdError as error:
                    log.warning("a checkpoint is not whole", job=self.lease.job, why=error.message)
                    damaged.append(save)
        return None

    async def save(self, pieces: AsyncIterator[bytes], size: int) -> str:
        """Stores an archive, deletes all saves but the best, and returns the archive's SHA-256."""
        transfers, token = self.transfers, self.lease.token
        name = f"{self.lease.id}-{self.index}-{secrets.token_hex(3)}"
        written = await transfers.put(token, name, pieces, size, "saving")
        save = Save(age=self.lease.age, object=name, chunks=written.chunks, sha256=written.sha256)
        record = partial(transfers.store.objects.append, self._subject(token), codec.encode(save))
        await transfers.repeated(record)
        listed = await self._listed(token)
        best = max(listed, key=lambda seq: (listed[seq].age, seq), default=0)
        for replaced in {each.object for each in listed.values() if each.object != listed[best].object}:
            await transfers.discard(token, replaced, "*")
        if best > min(listed, default=0):
            erase_older = partial(erase, transfers.store.objects, self._subject(token), below=best)
            await transfers.repeated(erase_older)
        return written.sha256

    async def drop(self) -> None:
        """Deletes the saves, once the item's success is stored. An earlier job's stay with that job."""
        token = self.lease.token
        if saves := await self._saves(token):
            await self.transfers.discard(token, *self._path)
            for name in {save.object for save in saves}:
                await self.transfers.discard(token, name, "*")

    @property
    def _path(self) -> tuple[str, str]:
        return "checkpoint", f"{self.index}-{self.lease.part.rank if self.lease.part else 0}"

    def _subject(self, token: str) -> str:
        return self.transfers.store.subjects.object(token, *self._path)

    async def _saves(self, token: str) -> list[Save]:
        return best_first(await self._listed(token))

    async def _listed(self, token: str) -> dict[int, Save]:
        return await self.transfers.repeated(partial(saves_on, self.transfers.store, self._subject(token)))


class FolderBusyError(Exception):
    """The folder is being written. With `changing`, no file was seen open."""

    def __init__(self, why: str, *, changing: bool = True) -> None:
        super().__init__(why)
        self.changing = changing


@dataclass(frozen=True)
class FolderCopy:
    """An archive in a file that has no name."""

    file: BinaryIO
    size: int
    sha256: str
    signatures: Signatures


def consistent_copy(
    folder: str,
    listed: Callable[[], Listing],
    packed: Callable[[Listing], Iterator[bytes]],
    pids: list[int],
    unless: Signatures | None,
) -> FolderCopy | None:
    """Archives a folder in a state that it really had, while the processes `pids` may be writing to it.

    Returns None if it is empty, or still has the signatures `unless`.
    """
    try:
        found = listed()
        signatures = _signatures(folder, found)
        if not signatures or signatures == unless:
            return None
        if name := file_open_for_writing(pids, folder):
            raise FolderBusyError(f"{name[:200]!r} stays open for writing", changing=False)
        if any(abs(time.time_ns() - signature[-1]) < TICK_SECONDS * 1e9 for signature in signatures.values()):
            raise FolderBusyError("its files never stop changing")
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile(dir=os.path.dirname(folder)))
            digest = hashlib.sha256()
            try:
                for piece in packed(found):
                    digest.update(piece)
                    file.write(piece)
            except MeshdError as error:
                raise FolderBusyError(error.message) from None
            if _signatures(folder, listed()) != signatures:
                raise FolderBusyError("its files change faster than they can be copied")
            copy = FolderCopy(file, file.tell(), digest.hexdigest(), signatures)
            file.seek(0)
            on_failure.pop_all()
        return copy
    except FileNotFoundError:
        raise FolderBusyError("its files never stop changing") from None


def _signatures(folder: str, found: Listing) -> Signatures:
    statuses = ((entry.parts, os.lstat(os.path.join(folder, *entry.parts))) for entry in found.entries)
    return {parts: (each.st_ino, each.st_size, each.st_ctime_ns) for parts, each in statuses}

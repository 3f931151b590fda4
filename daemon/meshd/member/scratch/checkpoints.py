"""Saves, restores and drops one item's checkpoint. `store/checkpoints.py` has the format."""

import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from meshd.base.logs import Logger
from meshd.files.archive import ArchiveFile
from meshd.member.scratch.cache import Cache
from meshd.member.scratch.transfers import Transfers
from meshd.store.checkpoints import Save, best_first, saves_on
from meshd.store.erasing import erase
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Holding
from meshd_protocol.results import CHUNK_BYTES


class Saved(NamedTuple):
    file: ArchiveFile
    sha256: str


@dataclass(frozen=True)
class Checkpoint:
    """That of one item under one lease. It goes by index, which a retry keeps, and by a gang's rank."""

    transfers: Transfers
    lease: Holding
    index: int

    async def latest(self, lineage: Sequence[str], cache: Cache, log: Logger) -> Saved | None:
        """The best save that is whole, of this job or else of the nearest one that it retries."""
        for token in (self.lease.token, *lineage):
            spoiled: list[Save] = []
            # Listed anew each time: a save also goes missing when a better one has just replaced it.
            while save := next((each for each in await self._saves(token) if each not in spoiled), None):
                try:
                    pieces = self.transfers.get_object(
                        token, save.object, save.chunks, save.chunks * CHUNK_BYTES
                    )
                    return Saved(await cache.spool(pieces, save.sha256), save.sha256)
                except MeshdError as error:
                    log.warning("a checkpoint is not whole", job=self.lease.job, why=error.message)
                    spoiled.append(save)
        return None

    async def save(self, pieces: AsyncIterator[bytes], size: int) -> str:
        """Returns the archive's SHA-256."""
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
            await transfers.repeated(
                partial(erase, transfers.store.objects, self._subject(token), below=best)
            )
        return written.sha256

    async def drop(self) -> None:
        """The item's success is stored. What an earlier job saved stays with that job."""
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

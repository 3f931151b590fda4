"""Fetches a lease's inputs, and keeps the last few chunks, since the next lease is likely to need them."""

from collections import OrderedDict
from itertools import pairwise
from typing import Any

from meshd.member.core.events import Run
from meshd.member.scratch.transfers import TransferTracker
from meshd_protocol import codec
from meshd_protocol.errors import invalid
from meshd_protocol.ranges import Ranges

_KEPT_CHUNKS = 6


class Inputs:
    def __init__(self, board: TransferTracker) -> None:
        self._board = board
        self._chunks: OrderedDict[tuple[str, int], list[Any]] = OrderedDict()

    async def of(self, run: Run) -> list[Any] | None:
        """None when the items have only indexes. It waits out a bus outage."""
        items = run.grant.lease.items
        if run.job.upload is None:
            return None if run.job.inputs is None else _picked(run.job.inputs, 0, items)
        values: list[Any] = []
        for start, stop in pairwise(run.grant.chunks):
            if wanted := items & Ranges.span(start, stop):
                values += _picked(await self._chunk(run, run.job.upload, start, stop), start, wanted)
        return values

    async def _chunk(self, run: Run, upload: str, start: int, stop: int) -> list[Any]:
        key = run.grant.lease.token, start
        if key not in self._chunks:
            store = self._board.store
            with self._board.tracking(run.grant.lease.job, "fetching", 0):
                values = codec.unpack(await store.blobs.fetch(store.inputs_subject(upload, start, stop)))
            if not isinstance(values, list) or len(values) != stop - start:
                raise invalid(f"the stored inputs {start} to {stop} are damaged")
            self._chunks[key] = values
        self._chunks.move_to_end(key)
        if len(self._chunks) > _KEPT_CHUNKS:
            self._chunks.popitem(last=False)
        return self._chunks[key]


def _picked(values: list[Any], offset: int, items: Ranges) -> list[Any]:
    picked: list[Any] = []
    for start, stop in items.spans():
        picked += values[start - offset : stop - offset]
    return picked

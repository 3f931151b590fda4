"""Reads the batches that a page plan names, and fills one message with them."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from meshd.bus.store import Store, read_chunks
from meshd.leader.events import PagePlan, Source
from meshd.leader.shell.campaign import batch_in
from meshd_protocol import codec, limits
from meshd_protocol.api import BatchPage, PagePart, cursor_text
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.indexes import Indexes
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch, records, with_text

_CACHE_BYTES = 16 * limits.MIB
_CACHE_BATCHES = 256
_BATCH_OVERHEAD = 2 * limits.KIB
_PAGE_BYTES = 800 * limits.KIB
# Records are built one by one, and the leader does nothing else meanwhile.
_PAGE_RECORDS = 5000
_CUT_OUTPUT_BYTES = 48 * limits.KIB


class Pager:
    """It keeps the newest batches, which a client that follows a job is about to ask for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: OrderedDict[int, ResultBatch] = OrderedDict()
        self._recent_bytes = 0

    def remember(self, seq: int, batch: ResultBatch) -> None:
        if seq not in self._recent:
            self._recent[seq] = batch
            self._recent_bytes += len(batch.body) + _BATCH_OVERHEAD
        while self._recent_bytes > _CACHE_BYTES or len(self._recent) > _CACHE_BATCHES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1].body) + _BATCH_OVERHEAD

    async def batches(self, plan: PagePlan) -> dict[str, Any]:
        parts: list[PagePart] = []
        size = len(plan.array or "")
        for source in plan.sources:
            batch = await self._batch(plan, source)
            size += len(batch.body) + _BATCH_OVERHEAD + 9 * len(source.items.bounds + batch.failed.bounds)
            if parts and size > _PAGE_BYTES:
                break
            parts.append(PagePart(batch=batch, items=source.items))
        # Batches interleave. A page holds nothing beyond the first item that it leaves out.
        if left_out := plan.sources[len(parts) :]:
            before = Ranges.span(0, left_out[0].items.first)
            parts = [PagePart(batch=part.batch, items=part.items & before) for part in parts]
        return BatchPage(
            parts=parts,
            token=plan.token,
            array=plan.array,
            cursor=cursor_text(plan.delivered | Ranges.union(part.items for part in parts)),
            final=plan.final and not left_out,
            status=plan.status,
        ).model_dump()

    async def records(self, plan: PagePlan, form: codec.Format) -> dict[str, Any]:
        indexes = Indexes.of_job(plan.array)
        planned = Ranges.union(source.items for source in plan.sources)
        wanted = planned.slice(0, _PAGE_RECORDS)
        owner = {position: source for source in plan.sources for position in source.items & wanted}
        opened: dict[int, tuple[ResultBatch, Iterator[dict[str, Any]]]] = {}
        page: list[dict[str, Any]] = []
        size = 0
        for position in wanted:
            source = owner[position]
            if id(source) not in opened:
                batch = await self._batch(plan, source)
                if batch.spilled and page:
                    break
                opened[id(source)] = batch, records(batch, await self._body(batch), source.items, indexes)
            batch, remaining = opened[id(source)]
            record = next(remaining)
            shown = with_text(record)
            size += len(codec.dump(shown, form)) + 2
            if size > _PAGE_BYTES:
                page = page or [_cut(record, batch)]
                break
            page.append(shown)
        sent = wanted.slice(0, len(page))
        return {
            "records": page,
            "cursor": cursor_text(plan.delivered | sent),
            "final": plan.final and sent == planned,
        }

    async def _batch(self, plan: PagePlan, source: Source) -> ResultBatch:
        if not isinstance(source.place, int):
            return source.place
        batch = self._recent.get(source.place)
        if batch is None and (message := await self._store.results.at(source.place)):
            batch = batch_in(message)
        if batch is None or batch.token != plan.token or source.items - batch.items:
            raise MeshdError(
                ErrorCode.RESULTS_LOST, f"the store no longer holds the results of job {plan.status.id}"
            )
        self.remember(source.place, batch)
        return batch

    async def _body(self, batch: ResultBatch) -> Body:
        if spilled := batch.spilled:
            prefix = self._store.subjects.object(batch.token, spilled.name)
            return Body.unpacked(await read_chunks(self._store.objects, prefix, spilled.chunks))
        return Body.unpacked(batch.body)


def _cut(record: dict[str, Any], batch: ResultBatch) -> dict[str, Any]:
    """A record that is too large for one message. The whole of it is in the batch's object, if it has one."""
    cut = {key: value for key, value in record.items() if key not in ("input", "value")}
    for stream in cut.keys() & {"stdout", "stderr"}:
        cut[stream] = cut[stream][:_CUT_OUTPUT_BYTES]
    return (
        with_text(cut)
        | {"truncated": True}
        | ({"object": batch.spilled.model_dump()} if batch.spilled else {})
    )

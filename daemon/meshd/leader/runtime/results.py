"""Reads stored batches, keeps those that a client is about to ask for again, and fills pages with them."""

import asyncio
import base64
import codecs
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from cachetools import FIFOCache, TTLCache

from meshd.leader.events import PagePlan, PageSource
from meshd.store.streams import Store
from meshd_protocol import codec, limits
from meshd_protocol.answers import BatchPage, FilesPage, ItemFiles, PagePart, RecordPiece, cursor_text
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import (
    CHUNK_BYTES,
    Body,
    ResultBatch,
    StoredOutput,
    records,
    stored_outputs,
    with_text,
    without_stored,
)

T = TypeVar("T")

BATCH_OVERHEAD = 2 * limits.KIB
_CACHE_BYTES = 16 * limits.MIB
# A batch counts as at least this much, which bounds their number too.
_MIN_BATCH_BYTES = 64 * limits.KIB
_MAX_LARGE_VALUES = 2
_LARGE_SECONDS = 10
_PAGE_BYTES = 800 * limits.KIB
# Records are built one by one, and the leader does nothing else meanwhile.
_PAGE_RECORDS = 5000
_PAGE_FILES = 1000
_CUT_OUTPUT_BYTES = 32 * limits.KIB
# Of JSON text, which at most doubles when it is quoted again.
_PIECE_CHARACTERS = 480 * limits.KIB
# A multiple of three, so that slices of base64 join.
_SLICE = 48 * limits.KIB
# Of a stored output. As JSON that is quoted again, a byte can take seven.
_OUTPUT_PIECE_BYTES = 2 * _SLICE


def batch_in(data: bytes) -> ResultBatch | None:
    """Decodes a message of the results stream. Anybody can store junk there, which gives None."""
    try:
        return codec.decode(ResultBatch, data)
    except MeshdError:
        return None


class LargeValueCache(Generic[T]):
    """Values that take many pages to send. Each is made once, and dropped soon after its last use."""

    def __init__(self) -> None:
        self._kept: TTLCache[Hashable, asyncio.Future[T]] = TTLCache(_MAX_LARGE_VALUES, _LARGE_SECONDS)

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        making = self._kept[key] = self._kept.get(key) or asyncio.ensure_future(make())
        asyncio.get_running_loop().call_later(_LARGE_SECONDS + 0.1, self._kept.expire)
        try:
            return await making
        except Exception:
            self._kept.pop(key, None)
            raise


class ResultCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent = FIFOCache[int, ResultBatch](
            _CACHE_BYTES,
            lambda batch: min(max(len(batch.body) + BATCH_OVERHEAD, _MIN_BATCH_BYTES), _CACHE_BYTES),
        )
        self._spilled = LargeValueCache[Body]()

    def remember(self, seq: int, batch: ResultBatch) -> None:
        self._recent.setdefault(seq, batch)

    def drop(self, tokens: Collection[str]) -> None:
        for seq in [seq for seq, batch in self._recent.items() if batch.token in tokens]:
            del self._recent[seq]

    async def batch(self, seq: int, tokens: Collection[str]) -> ResultBatch | None:
        """Reads a batch. None when the store has lost it, or has given its sequence to another job's."""
        batch = self._recent.get(seq)
        if batch is None and (data := await self._store.results.data_at(seq)):
            batch = batch_in(data)
        if batch is None or batch.token not in tokens:
            return None
        self.remember(seq, batch)
        return batch

    async def following(self, seq: int, token: str) -> tuple[int, ResultBatch | None] | None:
        """A job's next message after `seq`, if there is one."""
        if (cached := self._recent.get(seq + 1)) and cached.token == token:
            return seq + 1, cached
        message = await self._store.results.first_after(seq, self._store.subjects.results(token))
        if message is None:
            return None
        batch = batch_in(message.data)
        return message.seq, batch if batch and batch.token == token else None

    async def output(self, token: str, stored: StoredOutput, end: bytes, start: int, size: int) -> bytes:
        """`size` bytes from `start` of a long output, which is `stored` and then `end`."""
        pieces, stop = [], start + size
        while start < min(stop, stored.size):
            number, at = divmod(start, CHUNK_BYTES)
            subject = self._store.subjects.object(token, stored.name, str(number))
            pieces.append((await self._store.blobs.get(subject))[at : at + stop - start])
            start = min(stop, stored.size, (number + 1) * CHUNK_BYTES)
        return b"".join((*pieces, end[max(0, start - stored.size) : max(0, stop - stored.size)]))

    async def body(self, batch: ResultBatch) -> Body:
        if not (spilled := batch.spilled):
            return Body.unpacked(batch.body)
        prefix = self._store.subjects.object(batch.token, spilled.name)

        async def read() -> Body:
            return Body.unpacked(await self._store.blobs.get_whole(prefix, spilled.chunks))

        return await self._spilled.get(prefix, read)


class Pager:
    def __init__(self, store: Store, cache: ResultCache) -> None:
        self._store = store
        self._cache = cache
        self._texts = LargeValueCache[tuple[dict[str, Any], str]]()

    async def batches(self, plan: PagePlan) -> dict[str, Any]:
        parts: list[PagePart] = []
        size = len(plan.array or "")
        for source in plan.sources:
            batch = await self._batch(plan, source)
            size += len(batch.body) + BATCH_OVERHEAD + 9 * len(source.items.bounds + batch.failed.bounds)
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
            lineage=plan.lineage,
            array=plan.array,
            cursor=cursor_text(plan.delivered | Ranges.union(part.items for part in parts)),
            final=plan.final and not left_out,
            status=plan.status,
        ).model_dump()

    async def records(self, plan: PagePlan, form: codec.Format) -> dict[str, Any]:
        planned = Ranges.union(source.items for source in plan.sources)
        wanted = planned.slice(0, _PAGE_RECORDS)
        owner = {position: source for source in plan.sources for position in source.items & wanted}
        opened: dict[int, Iterator[dict[str, Any]]] = {}
        page: list[dict[str, Any]] = []
        size = 0
        for position in wanted:
            source = owner[position]
            if id(source) not in opened:
                batch = await self._batch(plan, source)
                if batch.spilled and page:
                    break
                opened[id(source)] = records(batch, await self._cache.body(batch), source.items, plan.indexes)
            record = next(opened[id(source)])
            shown = with_text(record) if _may_fit(record) else None
            if shown is None or (size := size + len(codec.dump(shown, form)) + 2) > _PAGE_BYTES:
                page = page or [await self._cut(await self._batch(plan, source), record)]
                break
            page.append(shown)
        sent = wanted.slice(0, len(page))
        cursor = cursor_text(plan.delivered | sent)
        return {"records": page, "cursor": cursor, "final": plan.final and sent == planned}

    async def files(self, plan: PagePlan) -> FilesPage:
        found: list[ItemFiles] = []
        read = plan.delivered
        for source in plan.sources:
            if len(found) >= _PAGE_FILES:
                break
            if (batch := await self._batch(plan, source)).files_size:
                every = records(batch, await self._cache.body(batch), source.items, plan.indexes)
                for record in (each for each in every if each["ok"] and "files" in each):
                    files = record["files"] | {"skipped": []}
                    found.append(ItemFiles(index=record["index"], token=batch.token, files=files))
            read |= source.items
        more = bool(Ranges.span(0, plan.status.total) - read) and bool(plan.sources)
        return FilesPage(token=plan.token, items=found, cursor=cursor_text(read), more=more)

    async def piece(self, plan: PagePlan, offset: int) -> RecordPiece:
        """Sends part of one record as JSON. Offsets count the other fields' text, then each stored output."""
        (source,) = plan.sources
        batch = await self._batch(plan, source)

        async def render() -> tuple[dict[str, Any], str]:
            record = next(records(batch, await self._cache.body(batch), source.items, plan.indexes))
            rest = record
            if stored := stored_outputs(record):
                rest = {key: value for key, value in without_stored(record).items() if key not in stored}
            text = await asyncio.to_thread(lambda: "".join(json_parts(with_text(rest))))
            return record, text.removesuffix("}") if stored else text

        record, text = await self._texts.get((plan.token, source.items), render)
        if "stored" in record and offset >= len(text):
            return await self._output_piece(batch, record, offset, len(text))
        stop = min(offset + _PIECE_CHARACTERS, len(text))
        more = stop < len(text) or "stored" in record
        return RecordPiece(text=text[offset:stop], next=stop if more else None)

    async def _output_piece(
        self, batch: ResultBatch, record: dict[str, Any], offset: int, begins: int
    ) -> RecordPiece:
        for stream, stored in stored_outputs(record).items():
            start, size = offset - begins, stored.size + len(record[stream])
            begins += size
            if start >= size:
                continue
            data = await self._cache.output(batch.token, stored, record[stream], start, _OUTPUT_PIECE_BYTES)
            if stored.text:
                # A character that is cut in two is left for the next piece.
                text, taken = codecs.utf_8_decode(data, "replace", start + len(data) == size)
            else:
                text, taken = base64.b64encode(data).decode(), len(data)
            name = stream if stored.text else f"{stream}_base64"
            opening = "" if start else f', "{name}": "'
            closing = '"' if start + taken == size else ""
            return RecordPiece(text=opening + codec.to_json(text)[1:-1] + closing, next=offset + taken)
        return RecordPiece(text="}", next=None)

    async def _cut(self, batch: ResultBatch, record: dict[str, Any]) -> dict[str, Any]:
        """What can be sent of a record that is too large for one message."""
        cut = {key: value for key, value in record.items() if key not in ("input", "value", "stored")}
        for stream, stored in stored_outputs(record).items():
            cut[stream] = await self._cache.output(batch.token, stored, b"", 0, _CUT_OUTPUT_BYTES)
        for key in cut.keys() & {"stdout", "stderr", "error"}:
            cut[key] = cut[key][:_CUT_OUTPUT_BYTES]
        return with_text(cut) | {"truncated": True, "partial": True}

    async def chunk(self, tokens: Iterable[str], name: str, number: int) -> bytes:
        """Reads a chunk of an object. Its name is its lease's, so at most one job of a lineage has it."""
        for token in tokens:
            subject = self._store.subjects.object(token, name, str(number))
            if (data := await self._store.blobs.find(subject)) is not None:
                return data
        raise MeshdError(ErrorCode.RESULTS_LOST, f"the store holds no chunk {number} of the object {name}")

    async def _batch(self, plan: PagePlan, source: PageSource) -> ResultBatch:
        if not isinstance(source.place, int):
            return source.place
        batch = await self._cache.batch(source.place, (plan.token, *plan.lineage))
        if batch is None or source.items - batch.items:
            why = f"the store no longer holds the results of job {plan.status.id}"
            raise MeshdError(ErrorCode.RESULTS_LOST, why)
        return batch


def json_parts(record: dict[str, Any]) -> Iterator[str]:
    """Encodes a record in slices. One call that encodes 32 MiB keeps the GIL, and beacons have to go on."""
    for number, (name, value) in enumerate(record.items()):
        yield f"{', ' if number else '{'}{codec.to_json(name)}: "
        if isinstance(value, str | bytes | list):
            opening, comma, closing = ("[", ", ", "]") if isinstance(value, list) else ('"', "", '"')
            yield opening
            for start in range(0, len(value), _SLICE):
                yield (comma if start else "") + codec.to_json(value[start : start + _SLICE])[1:-1]
            yield closing
        else:
            yield codec.to_json(value)
    yield "}"


def _may_fit(record: dict[str, Any]) -> bool:
    """False for a record that is plainly too large, which saves encoding megabytes to learn so."""
    sizes = (len(each) for each in record.values() if isinstance(each, str | bytes | list | dict))
    return "stored" not in record and sum(sizes) <= _PAGE_BYTES

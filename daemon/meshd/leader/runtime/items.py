"""Makes a page of `items` from the batches that hold their runs."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from meshd.leader.events import ItemsPlan
from meshd.leader.log.indexes import TraceKind
from meshd.leader.runtime.transcript import clipped
from meshd.runner.template import as_text
from meshd_protocol.history import ItemRow
from meshd_protocol.limits import KIB
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch

Row = dict[str, Any]
_MAX_TEXT = 1000
# JSON can take six bytes for a character, and twelve for a rare one.
_PAGE_CHARACTERS, _ROW_CHARACTERS, _FILES_CHARACTERS = 72 * KIB, 20, 25
_BLANK = ItemRow(index=0, state="queued").model_dump()


async def item_page(
    plan: ItemsPlan,
    inputs: list[Any] | None,
    read: Callable[[int], Awaitable[tuple[ResultBatch, Body] | None]],
) -> dict[str, Any]:
    """An `ItemPage` as it is sent. `inputs` are the items' own, if they came with the job."""
    indexes = plan.document.indexes.of(plan.items)
    rows: dict[int, Row] = {
        position: _BLANK | {"index": index} for position, index in zip(plan.items, indexes, strict=True)
    }
    seen: set[tuple[str, int]] = set()
    last_seq, stored = 0, None
    for items, trace in plan.traces:
        if trace.kind is TraceKind.STORED:
            last_seq, stored = trace.seq, stored if trace.seq == last_seq else await read(trace.seq)
            if stored:
                _add_runs(rows, items, *stored, seen)
        elif trace.kind is TraceKind.EVICTED:
            for position in items:
                rows[position]["evictions"] += 1
    for position, seconds in plan.lost_seconds:
        rows[position]["runs"] += 1
        rows[position]["seconds"] = (rows[position]["seconds"] or 0) + seconds
    for items, why in plan.causes:
        for position in items & plan.items:
            rows[position]["error"] = why
    for row, given in zip(rows.values(), inputs or (), strict=False):
        row["input"] = _text(given)
    page: list[Row] = []
    room = _PAGE_CHARACTERS
    for position, row in rows.items():
        if room < 0:
            return {"items": page, "next": position}
        page.append(row | _state(plan, position))
        room -= _FILES_CHARACTERS if row["files"] else 0
        room -= _ROW_CHARACTERS + sum(len(row[key] or "") for key in ("input", "error", "member"))
    return {"items": page, "next": plan.next}


def _state(plan: ItemsPlan, position: int) -> Row:
    if position in plan.settled:
        return {"state": "failed"} if position in plan.failed else {"state": "succeeded", "error": None}
    if position in plan.running:
        return {"state": "running", "member": plan.running[position]}
    return {"state": "unfinished" if plan.final else "queued"}


def _add_runs(
    rows: dict[int, Row], items: Ranges, batch: ResultBatch, body: Body, seen: set[tuple[str, int]]
) -> None:
    every, use = batch.items or batch.stopped, batch.use
    # Quick calls are measured by the batch, and each gets an even share.
    share = {"seconds": batch.seconds / len(every)}
    if use:
        share |= {"cpu_seconds": use.cpu_seconds / len(every), "peak_memory": use.peak_memory}
    for position, offset in zip(items, _offsets(items, every), strict=False):
        # A lease runs an item once, so a second batch under it is a copy.
        if (batch.lease, position) in seen:
            continue
        seen.add((batch.lease, position))
        row, details = rows[position], body.details.get(offset, {})
        measured = share if len(every) == 1 else share | details
        for key in ("seconds", "cpu_seconds"):
            row[key] = (row[key] or 0) + measured[key] if key in measured else row[key]
        row["peak_memory"] = max(row["peak_memory"] or 0, int(measured.get("peak_memory") or 0)) or None
        error = details.get("error", batch.error) if position in batch.failed else None
        row.update(runs=row["runs"] + 1, member=batch.member, exit_code=details.get("exit_code"))
        row["files"] = details["files"] | {"skipped": []} if "files" in details else None
        row["error"] = error and clipped(error, _MAX_TEXT)
        if body.inputs:
            row["input"] = _text(body.inputs[offset])


def _offsets(items: Ranges, every: Ranges) -> Iterator[int]:
    return (offset for span in (items & every).offsets_in(every) for offset in range(*span))


def _text(given: Any) -> str:
    return clipped(as_text(given), _MAX_TEXT)

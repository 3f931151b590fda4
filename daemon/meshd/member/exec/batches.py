"""Packs a runner's report into result batches that each fit a message.

Results have one stored format, `ResultBatch`. They arrive pickled, since a runner may have only the standard
library, or as `PackedValues`, which are copied into a batch unread: that keeps trivial calls off the daemon.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from meshd.member.core.events import Run
from meshd.runner.packing import BLOCK_VALUES
from meshd.scheduling.shares import Holdings
from meshd_protocol import codec, limits
from meshd_protocol.errors import MeshdError
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import MEASUREMENTS, Body, ResultBatch, RunUse, stored_outputs
from meshd_protocol.units import format_size

# A larger body is split, or stored as an object if it is one item's.
INLINE_BYTES = 512 * limits.KIB
_MAX_DETAILS = 2000
# A long report is cut by the size of a sample, so that its values are packed once. Two fill a page.
_SAMPLE = 256
_TARGET_BYTES = 384 * limits.KIB
_ERROR_CHARACTERS = 300
# What is kept of an item whose output the job does not want.
_KEPT_OF_SUCCESS = ("files", *MEASUREMENTS)
_KEPT_OF_FAILURE = (*_KEPT_OF_SUCCESS, "error", "exit_code")


@dataclass(frozen=True)
class PackedValues:
    """Values that a runner has packed already. They are unpacked only to be cut inside a block."""

    blocks: list[bytes]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> "PackedValues | list[Any]":
        start, stop, _ = span.indices(self.count)
        first, skipped = divmod(start, BLOCK_VALUES)
        end = -(-stop // BLOCK_VALUES)
        covered = min(self.count, end * BLOCK_VALUES) - first * BLOCK_VALUES
        whole = PackedValues(self.blocks[first:end], covered)
        return whole if covered == stop - start else whole.unpacked()[skipped : skipped + stop - start]

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    def unpacked(self) -> list[Any]:
        values: list[Any] = codec.unpack(codec.pack_with({}, "values", self.blocks, self.count))["values"]
        return values


@dataclass(frozen=True)
class ItemResults:
    """The results of consecutive items of a lease, from the offset `first`."""

    first: int
    values: list[Any] | PackedValues
    details: dict[int, dict[str, Any]]
    seconds: float
    peak_memory: int | None = None
    cpu_seconds: float = 0

    def part(self, start: int, stop: int) -> "ItemResults":
        details = {at - start: each for at, each in self.details.items() if start <= at < stop}
        share = (stop - start) / max(1, len(self.values))
        seconds, cpu = self.seconds * share, self.cpu_seconds * share
        # Commands are measured one by one.
        if details and all("seconds" in each for each in details.values()):
            seconds, cpu = (sum(each[key] for each in details.values()) for key in ("seconds", "cpu_seconds"))
        return ItemResults(
            self.first + start, self.values[start:stop], details, seconds, self.peak_memory, cpu
        )

    def pieces(self, step: int) -> Iterator["ItemResults"]:
        count = len(self.values)
        for start in range(0, count, step):
            yield self if step >= count else self.part(start, min(count, start + step))


@dataclass(frozen=True)
class BatchPacker:
    run: Run
    member: str
    inputs: list[Any] | None
    has_values: bool
    # How the lease's items are run.
    described: dict[str, Any] = field(default_factory=dict)
    held: Holdings = field(default_factory=Holdings)

    def batches(self, finished: ItemResults) -> Iterator[ResultBatch]:
        for piece in finished.pieces(self._items_per_batch(finished)):
            yield from self._split_to_fit(piece)

    def _items_per_batch(self, finished: ItemResults) -> int:
        values, count = finished.values, len(finished.values)
        if count > 4 * _SAMPLE and self.run.job.results == "all":
            with suppress(MeshdError):
                size = values.size if isinstance(values, PackedValues) else _estimated_size(values)
                size += _estimated_size((self.inputs or [])[finished.first : finished.first + count])
                return _items_per_piece(finished, 1 + size // _TARGET_BYTES)
        return max(1, count)

    def _split_to_fit(self, finished: ItemResults) -> Iterator[ResultBatch]:
        count = len(finished.values)
        try:
            body = self._packed_body(finished)
            if count == 1 and len(body) > limits.VALUE_BYTES + INLINE_BYTES and finished.values != [None]:
                raise ValueError(f"it is over the limit of {format_size(limits.VALUE_BYTES)}")
        except (MeshdError, ValueError) as error:
            if count == 1:
                details = {0: {"error": f"its value cannot be stored: {error}"}}
                yield from self._split_to_fit(replace(finished, values=[None], details=details))
                return
            body = None
        size = len(body) if body is not None else 0
        if count > 1 and (body is None or size > INLINE_BYTES or len(finished.details) > _MAX_DETAILS):
            for piece in finished.pieces(_items_per_piece(finished, 2 + size // INLINE_BYTES)):
                yield from self._split_to_fit(piece)
        else:
            yield self._batch(finished, body or b"")

    def stopped(
        self, offset: int, details: dict[str, Any], seconds: float, cpu_seconds: float
    ) -> ResultBatch:
        """A batch with the output of an item that was stopped from outside. It charges no attempt."""
        kept = {} if self.run.job.results == "none" else details
        body = Body(self.inputs and self.inputs[offset : offset + 1], None, {0: kept}, self.described)
        batch = self._batch(
            ItemResults(offset, [None], {}, seconds, details.get("peak_memory"), cpu_seconds), body.packed()
        )
        return batch.model_copy(update={"items": NOTHING, "stopped": batch.items, "blank": False})

    def saving(self, error: str | None, size: int) -> ResultBatch:
        """A batch that says that the item's checkpoint has been saved, or why not."""
        batch = self._batch(ItemResults(0, [None], {}, 0), b"")
        text = error and error[:_ERROR_CHARACTERS]
        save = {
            "saving": batch.items,
            "saved_bytes": size,
            "saved_rank": batch.part.rank if batch.part else 0,
        }
        return batch.model_copy(update=save | {"items": NOTHING, "part": None, "error": text, "use": None})

    def _packed_body(self, finished: ItemResults) -> bytes:
        keep = self.run.job.results
        details = finished.details
        if keep != "all":
            details = {at: kept for at, each in details.items() if (kept := _without_output(each, keep))}
        with_inputs = self.inputs and (
            keep == "all"
            or (keep == "failures" and any(each.keys() - MEASUREMENTS for each in details.values()))
        )
        inputs = (self.inputs or [])[finished.first : finished.first + len(finished.values)]
        run = self.described | {"peak_memory": finished.peak_memory}
        body = Body(inputs if with_inputs else None, None, details, run)
        values = finished.values if self.has_values and keep == "all" else None
        if isinstance(values, PackedValues):
            return body.packed_with(values.blocks, values.count)
        return replace(body, values=values).packed()

    def _batch(self, finished: ItemResults, body: bytes) -> ResultBatch:
        lease = self.run.grant.lease
        items = lease.items.slice(finished.first, finished.first + len(finished.values))
        failures = {at: each for at, each in finished.details.items() if "error" in each}
        return ResultBatch(
            job=lease.job,
            token=lease.token,
            lease=lease.id,
            member=self.member,
            attempt=self.run.grant.attempt,
            items=items,
            failed=_at_offsets(items, failures),
            spent=_at_offsets(items, {at for at, each in failures.items() if "no_retry" in each}),
            outgrew=max((each.get("outgrew", 0) for each in failures.values()), default=0),
            error=_summary(failures[min(failures)]) if failures else None,
            seconds=finished.seconds,
            use=self._use(finished),
            body=body,
            part=lease.part,
            blank=self._blank(finished),
            files_size=sum(map(_size_of_objects, finished.details.values())),
            objects=[name for each in finished.details.values() for name in _objects(each)]
            if self.run.job.open
            else [],
        )

    def _use(self, finished: ItemResults) -> RunUse:
        peaks = (each.get("peak_memory") or 0 for each in finished.details.values())
        return RunUse(
            ended_at=time.time(),
            millicpus=self.held.millicpus,
            device_millis=self.held.device_millis,
            cpu_seconds=finished.cpu_seconds,
            peak_memory=max((finished.peak_memory or 0, *peaks)),
        )

    def _blank(self, finished: ItemResults) -> bool:
        kept = self.run.job.results == "all"
        worth_reading = ("error", "files", *(("stdout", "stderr") if kept else ()))
        has_details = any(each.get(key) for each in finished.details.values() for key in worth_reading)
        return not has_details and not (kept and self.has_values)


def _at_offsets(items: Ranges, offsets: Collection[int]) -> Ranges:
    return Ranges.of(each for at, each in enumerate(items) if at in offsets) if offsets else NOTHING


def _size_of_objects(details: dict[str, Any]) -> int:
    size = sum(each.size for each in stored_outputs(details).values()) if "stored" in details else 0
    return size + int(details["files"]["size"]) if "files" in details else size


def _objects(details: dict[str, Any]) -> list[str]:
    names = [each.name for each in stored_outputs(details).values()] if "stored" in details else []
    return [*names, details["files"]["object"]] if "files" in details else names


def _estimated_size(column: list[Any]) -> int:
    sample = column[:: max(1, len(column) // _SAMPLE)]
    return len(codec.pack(sample)) * len(column) // max(1, len(sample))


def _items_per_piece(finished: ItemResults, pieces: int) -> int:
    """How many items go into each piece. In whole blocks, where that leaves enough pieces."""
    share = -(-len(finished.values) // pieces)
    if isinstance(finished.values, PackedValues) and share >= BLOCK_VALUES:
        return -(-share // BLOCK_VALUES) * BLOCK_VALUES
    return share


def _without_output(details: dict[str, Any], keep: str) -> dict[str, Any]:
    if "error" in details and keep == "failures":
        return details
    keys = _KEPT_OF_FAILURE if "error" in details else _KEPT_OF_SUCCESS
    return {key: details[key] for key in keys if key in details}


def _summary(details: dict[str, Any]) -> str:
    text = (
        details.get("stderr", b"")[-2000:].decode(errors="replace").strip()
        if details.get("exit_code")
        else ""
    )
    return ": ".join([details["error"], *text.splitlines()[-1:]])[:_ERROR_CHARACTERS]

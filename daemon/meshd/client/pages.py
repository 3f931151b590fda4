"""Results in item order, kept as slices of the batches that members stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from meshd_protocol.answers import BatchPage, JobStatus
from meshd_protocol.indexes import Indexes
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch, records_at


@dataclass
class Source:
    """A batch, and its body once that is needed. Several stretches can share it."""

    batch: ResultBatch
    indexes: Indexes
    body: Body | None = None


@dataclass(frozen=True)
class Stretch:
    """Consecutive items of one batch. They begin at `offset` in its columns."""

    source: Source
    start: int
    stop: int
    offset: int

    @property
    def body(self) -> Body:
        assert self.source.body is not None
        return self.source.body

    @property
    def failed(self) -> Ranges:
        return self.source.batch.failed & Ranges.span(self.start, self.stop)

    def values(self) -> list[Any]:
        """Those before the first failure."""
        stop = failed.first if (failed := self.failed) else self.stop
        values, count = self.body.values or [], stop - self.start
        return values if count == len(values) else values[self.offset : self.offset + count]

    def records(self, items: Ranges | None = None) -> Iterator[dict[str, Any]]:
        chosen = Ranges.span(self.start, self.stop) if items is None else items
        offsets = (position - self.start + self.offset for position in chosen)
        return records_at(self.source.batch, self.body, chosen, self.source.indexes, offsets)


@dataclass(frozen=True)
class Page:
    """What came next, which may be nothing, and how the job stood at the time."""

    status: JobStatus
    stretches: list[Stretch]
    # The job's, and those of the jobs that it retries.
    tokens: tuple[str, ...] = ()

    @property
    def has_files(self) -> bool:
        """Whether an item of it has succeeded and left files."""
        stretches = (each for each in self.stretches if each.source.batch.files_size)
        return any("files" in record and record["ok"] for each in stretches for record in each.records())

    def records(self) -> Iterator[dict[str, Any]]:
        """Outputs are bytes here."""
        for stretch in self.stretches:
            yield from stretch.records()


def stretches_of(page: BatchPage, indexes: Indexes) -> Iterator[Stretch]:
    for part in page.parts:
        source = Source(part.batch, indexes)
        offsets = part.items.offsets_in(part.batch.items)
        for (start, stop), (offset, _) in zip(part.items.spans(), offsets, strict=True):
            yield Stretch(source, start, stop, offset)

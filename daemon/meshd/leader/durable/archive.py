"""Jobs that have ended, kept packed. Tens of thousands then cost a snapshot or a takeover next to nothing."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from meshd.leader.durable.job_record import JobRecord
from meshd_protocol import codec
from meshd_protocol.job import JobState

# More than a page of `jobs`, which `top` asks for again and again.
_KEPT_UNPACKED = 512


class Archived(NamedTuple):
    """A job's record, beside what the ledger has to know without unpacking it."""

    job: int
    state: JobState
    ended_clock: float
    key: str | None
    aliases: tuple[int, ...]
    owns: tuple[str, ...]
    packed: bytes


class Archive(Mapping[int, JobRecord]):
    """In the order that they ended, which is the order that they expire in."""

    def __init__(self) -> None:
        self.entries: OrderedDict[int, Archived] = OrderedDict()
        self._unpacked: OrderedDict[int, JobRecord] = OrderedDict()

    def put(self, record: JobRecord) -> None:
        """Call it again after any change to the record."""
        assert record.outcome is not None
        admitted, clock = record.admitted, record.ended_clock or 0
        self.entries[admitted.job] = Archived(
            admitted.job,
            record.outcome,
            clock,
            admitted.key,
            tuple(record.aliases),
            record.owns,
            codec.encode(record),
        )
        self._keep(record)

    def discard(self, job: int) -> None:
        self.entries.pop(job, None)
        self._unpacked.pop(job, None)

    def __getitem__(self, job: int) -> JobRecord:
        return self._keep(self._unpacked.get(job) or codec.decode(JobRecord, self.entries[job].packed))

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def _keep(self, record: JobRecord) -> JobRecord:
        self._unpacked[record.admitted.job] = record
        self._unpacked.move_to_end(record.admitted.job)
        if len(self._unpacked) > _KEPT_UNPACKED:
            self._unpacked.popitem(last=False)
        return record

"""Jobs that have ended, kept packed. Tens of thousands then cost a takeover next to nothing.

They are stored in parts, and a snapshot writes only the parts that have changed since the last.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from meshd.leader.log.job_record import JobRecord
from meshd_protocol import codec
from meshd_protocol.job import JobState
from meshd_protocol.journal import SnapshotPart
from meshd_protocol.models import WireModel
from meshd_protocol.results import CHUNK_BYTES

# More than a page of `jobs`, which `top` asks for again and again.
_MAX_UNPACKED = 512
_PART_JOBS = 256


class ArchivedJob(NamedTuple):
    """A job's record, beside what the ledger has to know without unpacking it."""

    job: int
    state: JobState
    ended_clock: float
    key: str | None
    aliases: tuple[int, ...]
    owns: tuple[str, ...]
    packed: bytes
    # Nothing of it is left to fetch.
    spare: bool = False
    owner: str | None = None
    sizes: dict[str, int] | None = None
    # Empty if it has none. Format 1 does not say.
    name: str | None = None
    # For the filters of `jobs`: its user or "", when it ended, and its size. Format 1 does not say.
    facts: tuple[str, float, int] | None = None


class PartContent(WireModel):
    ended: list[ArchivedJob]


@dataclass(eq=False)
class _Part:
    jobs: dict[int, None] = field(default_factory=dict)
    # None once it has changed.
    stored: SnapshotPart | None = None


class Archive(Mapping[int, JobRecord]):
    """Ended jobs by id, in the order that they ended, which is the order that they expire in."""

    def __init__(self) -> None:
        self.entries: OrderedDict[int, ArchivedJob] = OrderedDict()
        # The jobs that may go before their retention ends, in the order that they became so.
        self.spare: OrderedDict[int, None] = OrderedDict()
        self._parts: list[_Part] = []
        self._part_of: dict[int, _Part] = {}
        self._unpacked = LRUCache[int, JobRecord](_MAX_UNPACKED)

    def put(self, record: JobRecord) -> None:
        """Packs and stores a record. Call it again after any change to the record."""
        assert record.outcome is not None
        admitted, clock = record.admitted, record.ended_clock or 0
        entry = ArchivedJob(
            admitted.job,
            record.outcome,
            clock,
            admitted.key,
            tuple(record.aliases),
            record.owns,
            codec.pack(record.model_dump(exclude_none=True, by_alias=True)),
            spare=bool(admitted.rejected) or record.unfetched == "nothing",
            owner=record.owner,
            sizes=record.sizes or None,
            name=(record.document.name or "") if admitted.spec else "",
            facts=_facts(record),
        )
        if entry.job not in self._part_of and (not self._parts or len(self._parts[-1].jobs) >= _PART_JOBS):
            self._parts.append(_Part())
        self._enter(entry, self._part_of.get(entry.job) or self._parts[-1]).stored = None
        self._unpacked[entry.job] = record

    def facts(self, entry: ArchivedJob) -> tuple[str, float, int]:
        return entry.facts or _facts(self[entry.job])

    def restore(self, entries: Iterable[ArchivedJob], stored: SnapshotPart | None) -> None:
        self._parts.append(part := _Part(stored=stored))
        for entry in entries:
            self._enter(entry, part)

    def pack_parts(self, prefix: str) -> tuple[list[SnapshotPart], dict[str, bytes]]:
        """Every part, and by name the content of those that are yet to be stored."""
        self._merge_small_parts()
        new = {}
        for number, part in enumerate(self._parts):
            if part.stored is None:
                name = f"{prefix}{number}"
                data = new[name] = codec.pack({"ended": [self.entries[job] for job in part.jobs]})
                part.stored = SnapshotPart(name=name, chunks=-(-len(data) // CHUNK_BYTES))
        return [part.stored for part in self._parts if part.stored], new

    def keep_parts(self, names: Collection[str]) -> None:
        """Notes that the store holds only these parts, so that the next snapshot writes the others again."""
        for part in self._parts:
            if part.stored and part.stored.name not in names:
                part.stored = None

    def discard(self, job: int) -> None:
        self.entries.pop(job, None)
        self.spare.pop(job, None)
        self._unpacked.pop(job, None)
        if part := self._part_of.pop(job, None):
            del part.jobs[job]
            part.stored = None

    def __getitem__(self, job: int) -> JobRecord:
        if job not in self._unpacked:
            self._unpacked[job] = codec.decode(JobRecord, self.entries[job].packed)
        return self._unpacked[job]

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def _enter(self, entry: ArchivedJob, part: _Part) -> _Part:
        self.entries[entry.job], self._part_of[entry.job], part.jobs[entry.job] = entry, part, None
        if entry.spare:
            self.spare[entry.job] = None
        return part

    def _merge_small_parts(self) -> None:
        merged: list[_Part] = []
        for part in (each for each in self._parts if each.jobs):
            last = merged[-1] if merged else None
            if last and len(last.jobs) + len(part.jobs) <= _PART_JOBS and not (last.stored and part.stored):
                last.jobs, last.stored = last.jobs | part.jobs, None
                self._part_of.update(dict.fromkeys(part.jobs, last))
            else:
                merged.append(part)
        self._parts = merged


def _facts(record: JobRecord) -> tuple[str, float, int]:
    return record.user or "", record.wall_time(record.ended_clock or 0), 0 if record.emptied else record.size

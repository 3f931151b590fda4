"""Answers that the state machine only plans. The runtime completes them, from the store or from members."""

from dataclasses import dataclass
from typing import Literal

from meshd.leader.log.indexes import Trace
from meshd_protocol.answers import JobStatus
from meshd_protocol.indexes import Indexes
from meshd_protocol.job import JobDocument
from meshd_protocol.journal import Admitted
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import ResultBatch


@dataclass(frozen=True)
class PageSource:
    """Where some items' records are: at a results sequence, or in a batch that no member wrote."""

    items: Ranges
    place: int | ResultBatch


@dataclass(frozen=True)
class PagePlan:
    """A page of results. The runtime may send fewer items than are named here."""

    token: str
    lineage: list[str]
    array: str | None
    indexes: Indexes
    sources: list[PageSource]
    delivered: Ranges
    # Whether these are the last records that the job will ever have.
    final: bool
    status: JobStatus


@dataclass(frozen=True)
class ItemPlan:
    """One item's state, and the traces of its runs."""

    position: int
    index: int
    state: Literal["queued", "succeeded", "failed", "unfinished"]
    traces: list[Trace]
    # The attempt that runs, or will. Every earlier one is over.
    attempt: int


@dataclass(frozen=True)
class RunsPlan:
    """Where the runs of a job, or of one `item` of it, are to be found."""

    admitted: Admitted
    document: JobDocument
    item: ItemPlan | None
    first_seq: int
    last_seq: int
    # Members that may be running them now.
    holders: list[str]
    # The leases whose batches may still come. None while a new leader does not know.
    leases: frozenset[str] | None
    # Whether there will never be another run.
    final: bool

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.admitted.token, *self.admitted.lineage


@dataclass(frozen=True)
class ObjectsPlan:
    """The tokens that a job's files and checkpoints are under: its own, then those of the jobs it retries."""

    tokens: tuple[str, ...]


Plan = PagePlan | RunsPlan | ObjectsPlan

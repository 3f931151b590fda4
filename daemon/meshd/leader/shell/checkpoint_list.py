"""Lists the latest saves of a job's items."""

from meshd.leader.durable.job_record import JobRecord
from meshd.store.checkpoints import best_first, saves_on
from meshd.store.streams import Store
from meshd_protocol.answers import Checkpoints, SavedCheckpoint
from meshd_protocol.limits import PAGE_ROWS


async def checkpoints_of(store: Store, record: JobRecord, after: int) -> Checkpoints:
    """A retry has the saves of the jobs before it, where it has none of its own."""
    subjects: dict[tuple[int, int], str] = {}
    for token in reversed(record.tokens):
        for subject in await store.objects.subjects(store.subjects.object(token, "checkpoint", "*")):
            index, _, rank = subject.rpartition(".")[2].partition("-")
            subjects[int(index), int(rank)] = subject
    indexes = sorted({index for index, _ in subjects if index >= after})
    stop = indexes[PAGE_ROWS] if len(indexes) > PAGE_ROWS else None
    found = [
        SavedCheckpoint(index=index, rank=rank, object=save.object, chunks=save.chunks)
        for index, rank in sorted(subjects)
        if index >= after and (stop is None or index < stop)
        for save in best_first(await saves_on(store, subjects[index, rank]))[:1]
    ]
    return Checkpoints(checkpoints=found, gang=any(rank for _, rank in subjects), next=stop)

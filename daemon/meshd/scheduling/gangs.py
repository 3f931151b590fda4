"""Which members make up a gang, and in which ranks."""

from collections.abc import Collection, Iterable
from itertools import islice

from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.tpu import SLICE_LABEL, WORKER_LABEL


def pick_gang(job: JobDocument, members: Iterable[MemberView]) -> list[MemberView] | None:
    """The first members that make a whole gang, by rank. A TPU slice is all its hosts, by worker number."""
    size = job.gang_size
    if job.slice_type is None:
        first = list(islice(members, size))
        return first if len(first) == size else None
    workers = [str(rank) for rank in range(size)]
    slices: dict[str, dict[str, MemberView]] = {}
    for member in members:
        # A slice of one host needs no name to be told from another.
        hosts = slices.setdefault(member.labels.get(SLICE_LABEL, member.name), {})
        hosts.setdefault(member.labels.get(WORKER_LABEL, "0"), member)
        if len(hosts) >= size and all(worker in hosts for worker in workers):
            return [hosts[worker] for worker in workers]
    return None


def gang_shortfall(job: JobDocument, eligible: Collection[MemberView]) -> str | None:
    """Why these members could not hold the gang even if they were empty."""
    if pick_gang(job, eligible):
        return None
    count = f"{len(eligible)} {'is' if len(eligible) == 1 else 'are'} eligible"
    if job.slice_type:
        return f"a {job.slice_type} slice needs all {job.gang_size} hosts of one slice, and {count}"
    return f"the gang needs {job.gang_size} members, and {count}"

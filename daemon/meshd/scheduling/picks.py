"""Chooses the members of a gang, and tells selection in words: one pick for each member, best first."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from meshd.scheduling.filter import Rejection, RejectionCause, rejections
from meshd.scheduling.score import Score, natural, ranked
from meshd_protocol.fleet import MemberView, Pick
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Refusal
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


Reason = TypeVar("Reason")


def pick(
    job: JobDocument, members: Iterable[MemberView], refusals: Mapping[str, Refusal] | None = None
) -> list[Pick]:
    able: list[MemberView] = []
    rejected: dict[str, Rejection] = {}
    for member in members:
        if rejection := next(rejections(job, member, (refusals or {}).get(member.name)), None):
            rejected[member.name] = rejection
        else:
            able.append(member)
    if pick_gang(job, idle := [member for member in able if not member.busy]):
        busy = {member.name: member.busy for member in able if member.busy}
        rejected |= {name: Rejection(RejectionCause.BUSY, actual=why) for name, why in busy.items()}
        able = idle
    others = [_rejected(name, rejected[name]) for name in sorted(rejected, key=natural)]
    return [*map(_eligible, ranked(job, able)), *others]


def shortfall(picks: Sequence[Pick]) -> str:
    """Why no member is eligible, with like reasons grouped."""
    return shortfall_of(grouped({each.member: each.reason for each in picks}))


def grouped(reasons: Mapping[str, Reason]) -> list[tuple[Reason, str, int]]:
    """The first few reasons, each with its first member and how many have it. `down` comes last."""
    counts = Counter(reasons.values())
    first = {reasons[name]: name for name in sorted(reasons, key=natural, reverse=True)}
    down = RejectionCause.DOWN.value
    order = sorted(first, key=lambda reason: (str(reason) == down, natural(first[reason])))
    return [(reason, first[reason], counts[reason]) for reason in order[:5]]


def shortfall_of(groups: Iterable[tuple[object, str, int]]) -> str:
    told = [f"{name}{f' and {count - 1} more' if count > 1 else ''}: {why}" for why, name, count in groups]
    return f"no member can run it ({'; '.join(told)})" if told else "the fleet has no members"


def _eligible(score: Score) -> Pick:
    name, busy = score.member.name, bool(score.member.busy)
    terms = " + ".join(
        f"{term} {value:.2f}{'*' if term == 'perf' and not score.measured else ''}"
        for term, value in score.terms.items()
        if value or term in ("perf", "load", "mem")
    )
    line = f"pick system {name} eligible {score.total:.3f} = {terms}{'; busy: floor-sized leases' * busy}"
    return Pick(member=name, eligible=True, reason=None, score=score.total, floor_sized=busy, line=line)


def _rejected(name: str, rejection: Rejection) -> Pick:
    line = f"pick system {name} rejected: {rejection}"
    return Pick(member=name, eligible=False, reason=str(rejection), score=None, floor_sized=False, line=line)

"""Selection told in words: one pick for each member, best first."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from meshd.scheduling.filter import Rejection, RejectionCause, rejections
from meshd.scheduling.gangs import pick_gang
from meshd.scheduling.score import Score, natural, ranked
from meshd_protocol.fleet import MemberView, Pick
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Refusal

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
        rejected |= {
            member.name: Rejection(RejectionCause.BUSY, actual=member.busy) for member in able if member.busy
        }
        able = idle
    return [
        *map(_eligible, ranked(job, able)),
        *(_rejected(name, rejected[name]) for name in sorted(rejected, key=natural)),
    ]


def shortfall(picks: Sequence[Pick]) -> str:
    """Why no member is eligible, with like reasons grouped."""
    return shortfall_of(grouped({each.member: each.reason for each in picks}))


def grouped(reasons: Mapping[str, Reason]) -> list[tuple[Reason, str, int]]:
    """The first few reasons, each with its first member and how many have it. `down` comes last."""
    counts = Counter(reasons.values())
    first = {reasons[name]: name for name in sorted(reasons, key=natural, reverse=True)}
    order = sorted(
        first, key=lambda reason: (str(reason) == RejectionCause.DOWN.value, natural(first[reason]))
    )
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

"""Selection told in words: one pick for each member, best first."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from meshd.scheduling.filter import Cause, Rejection, rejections
from meshd.scheduling.score import Score, natural, ranked
from meshd_protocol.fleet import MemberView, Pick
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Refusal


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
    if idle := [member for member in able if not member.busy]:
        rejected |= {member.name: Rejection(Cause.BUSY, actual=member.busy) for member in able if member.busy}
        able = idle
    return [
        *map(_eligible, ranked(job, able)),
        *(_rejected(name, rejected[name]) for name in sorted(rejected, key=natural)),
    ]


def shortfall(picks: Sequence[Pick]) -> str:
    """Why no member is eligible, with like reasons grouped."""
    if not picks:
        return "the fleet has no members"
    counts = Counter(each.reason for each in picks)
    first = {each.reason: each.member for each in reversed(picks)}
    groups = [
        f"{first[reason]}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in sorted(counts.items(), key=lambda group: group[0] == Cause.DOWN.value)[:5]
    ]
    return f"no member can run it ({'; '.join(groups)})"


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

"""The order in which eligible members are served."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from meshd.scheduling.filter import usable_devices
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument

WEIGHTS = {"perf": 1.0, "load": 0.6, "mem": 0.3, "prefer": 0.25, "warm": 0.1, "owner": -0.6}
_UNKNOWN_SHARE = 0.75
_UNKNOWN_FACTOR = 0.5
_FULL_CPU_PRESSURE = 0.25
_FULL_MEMORY_PRESSURE = 0.1


@dataclass(frozen=True)
class Score:
    member: MemberView
    terms: dict[str, float]
    measured: bool

    @property
    def total(self) -> float:
        # Rounded, so that the order in which floats were added cannot break a tie.
        return round(sum(self.terms.values()), 6)


def ranked(job: JobDocument, members: Collection[MemberView]) -> list[Score]:
    times = (member.item_seconds.get(job.program_key, 0) for member in members)
    best_time = min((time for time in times if time > 0), default=0.0)
    scores = (_score(job, member, best_time) for member in members)
    return sorted(scores, key=lambda score: (-score.total, natural(score.member.name)))


@lru_cache(maxsize=16_384)
def natural(name: str) -> tuple[tuple[str | int, ...], str]:
    """A sort key that puts `2` before `10`."""
    parts = re.split(r"([0-9]+)", name)
    return tuple(int(part) if odd % 2 else part for odd, part in enumerate(parts)), name


def _score(job: JobDocument, member: MemberView, best_time: float) -> Score:
    item_time = member.item_seconds.get(job.program_key, 0)
    speed = best_time / item_time if item_time > 0 else 1.0
    factors = {
        "perf": speed * _share(job, member),
        "load": _load(member),
        "mem": _memory(member),
        "prefer": len(job.prefer.items() & member.labels.items()),
        "warm": job.program_key in member.warm,
        "owner": bool(member.busy),
    }
    return Score(member, {term: WEIGHTS[term] * factor for term, factor in factors.items()}, item_time > 0)


def _share(job: JobDocument, member: MemberView) -> float:
    if job.slot_needs.device_count:
        shares = (device.share for device in usable_devices(job.slot_needs, member))
        return max((_UNKNOWN_SHARE if share is None else share for share in shares), default=_UNKNOWN_SHARE)
    return _UNKNOWN_SHARE if member.others_cpu is None else 1 - member.others_cpu


def _load(member: MemberView) -> float:
    free = _UNKNOWN_FACTOR if member.others_cpu is None else 1 - member.others_cpu
    return free * (1 - min(1, (member.cpu_pressure or 0) / _FULL_CPU_PRESSURE))


def _memory(member: MemberView) -> float:
    free = _UNKNOWN_FACTOR
    if member.memory and member.memory_available is not None:
        free = min(1, member.memory_available / member.memory)
    return free * (1 - min(1, (member.memory_pressure or 0) / _FULL_MEMORY_PRESSURE))

"""What has run and what it used: a job's items and its timeline, and the fleet's usage."""

import math
from typing import Literal

from meshd_protocol.files import Collected
from meshd_protocol.limits import GIB, MIB
from meshd_protocol.models import WireModel
from meshd_protocol.units import format_size

DAY_SECONDS = 86_400
UsageKey = Literal["user", "member", "day"]
# `evicted` is by a machine's owner. `stopped` is by the fleet: a cancel, a drain, or a more urgent job.
SpanEnding = Literal["succeeded", "failed", "evicted", "stopped", "lost", "running"]
# Shorter runs are mostly start-up, and say little about a claim.
_MIN_MEASURED_SECONDS, _MIN_RUN_SECONDS = 1.0, 0.25
_MEMORY_MARGIN, _MEMORY_STEP = 1.5, 64 * MIB


class JobUse(WireModel):
    """What each item claims, and what the runs that ended by themselves have used."""

    cpus: float
    memory: int | None = None
    runs: int
    seconds: float
    cpu_seconds: float
    # Of the largest process.
    peak_memory: int
    advice: str | None = None


def claim_advice(use: JobUse, *, has_devices: bool) -> str | None:
    """The options that would fit the runs so far better, and why."""
    if use.seconds < max(_MIN_MEASURED_SECONDS, _MIN_RUN_SECONDS * use.runs):
        return None
    busy, better = use.cpu_seconds / use.seconds, []
    # A program that feeds a device needs its CPUs in bursts.
    spare = use.cpus > 1 and busy < use.cpus / 2 and not has_devices
    if spare or busy > max(1, use.cpus) * 1.25:
        better.append(f"--cpus {max(1, math.ceil(busy - 0.1))}")
    # Where several processes work at once, their sum is not known.
    enough = math.ceil(use.peak_memory * _MEMORY_MARGIN * max(1, round(busy)) / _MEMORY_STEP) * _MEMORY_STEP
    tight = use.memory and use.peak_memory > use.memory * 0.9
    if use.peak_memory and (tight or (enough <= use.memory / 2 if use.memory else use.peak_memory > GIB)):
        enough = math.ceil(enough / GIB) * GIB if enough > 2 * GIB else enough
        better.append(f"--memory {enough // GIB}GiB" if enough % GIB == 0 else f"--memory {enough // MIB}MiB")
    if not better:
        return None
    used = f"{busy:.1f} CPUs and at most {format_size(use.peak_memory)}"
    return f"{' '.join(better)} would fit better: its items used {used}"


class ItemRow(WireModel):
    """One item. Its times add up all of its runs, and `member`, `exit_code` and `error` are of the last."""

    index: int
    state: Literal["queued", "running", "succeeded", "failed", "unfinished"]
    member: str | None = None
    runs: int = 0
    evictions: int = 0
    seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    exit_code: int | None = None
    error: str | None = None
    # As `{}` would give it, cut at 1,000 characters.
    input: str | None = None
    files: Collected | None = None


class ItemPage(WireModel):
    """Ask again with `after` set to `next`, until that is null."""

    items: list[ItemRow]
    next: int | None


class Span(WireModel):
    """Runs that followed or overlapped each other on one member, and ended alike. `index` is the first's."""

    # Null for all members beyond the first forty.
    member: str | None
    ending: SpanEnding
    start: float
    end: float
    runs: int
    index: int


class Timeline(WireModel):
    spans: list[Span]


class UsageRow(WireModel):
    """Of a user, a member or a day in UTC, whichever is not null. Seconds are as claimed, but for `used_`."""

    user: str | None = None
    member: str | None = None
    day: str | None = None
    runs: int = 0
    cpu_seconds: float = 0
    gpu_seconds: float = 0
    used_cpu_seconds: float = 0
    # The runs that owners stopped, and their part of the above.
    evictions: int = 0
    evicted_cpu_seconds: float = 0
    evicted_gpu_seconds: float = 0
    # Of a user: what their jobs keep in the store now.
    stored_bytes: int | None = None


class UsageTable(WireModel):
    """`first_day` is the first that the rows count. In a large fleet it can be before the one asked for."""

    rows: list[UsageRow]
    first_day: str | None

"""How fast a job goes, from its statuses over time, and how such figures are written."""

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshd_protocol.answers import JobStatus

_WINDOW_SECONDS = 30
_STEP_SECONDS = 0.5
# Items that take minutes finish too rarely for the window, so it always keeps this many changes.
_FEWEST_CHANGES = 8


class Pace:
    """It starts from the job's mean since admission, so a first look already has a rate."""

    def __init__(self) -> None:
        self._changes = deque([(0.0, 0)])

    def rate(self, job: "JobStatus") -> float | None:
        """Items a second of late, or None until one has settled."""
        changes, now, settled = self._changes, job.seconds, job.succeeded + job.failed - job.inherited
        if not settled and not job.running:
            # The wait for its turn says nothing of its speed.
            changes[0] = now, 0
        if settled != changes[-1][1] and now - changes[-1][0] >= _STEP_SECONDS:
            changes.append((now, settled))
        while len(changes) > _FEWEST_CHANGES and changes[0][0] < now - _WINDOW_SECONDS:
            changes.popleft()
        since, before = changes[0]
        return (settled - before) / (now - since) if settled > before and now > since else None


def seconds_left(job: "JobStatus", rate: float | None) -> float | None:
    return (job.running + job.queued) / rate if rate else None


def format_count(count: int) -> str:
    """Rounded down, so that a job that is nearly done does not look it."""
    for scale, unit in ((10**9, "G"), (10**6, "M"), (1000, "k")):
        if count >= max(scale, 10_000):
            tenths = 10 * count // scale
            return f"{tenths // 10 if tenths >= 1000 else tenths / 10:g}{unit}"
    return str(count)


def format_rate(rate: float) -> str:
    if rate >= 10:
        return f"{format_count(round(rate))}/s"
    count, unit = (rate, "s") if rate >= 1 else (rate * 60, "min") if rate * 60 >= 1 else (rate * 3600, "h")
    return f"{count:.{int(count < 10)}f}/{unit}"


def format_duration(seconds: float) -> str:
    """Its two largest units, as the options take them."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    if hours:
        return f"{hour}h{minute:02}m"
    return f"{minute}m{second:02}s" if minute else f"{second}s"

"""How fast a job goes, and how long it has left."""

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshd_protocol.answers import JobStatus

_WINDOW_SECONDS = 30
_STEP_SECONDS = 0.5
# Items that take minutes finish too rarely for the window, so it always keeps this many changes.
_MIN_CHANGES = 8


class RateEstimator:
    """Estimates a job's recent rate. It starts from the mean since admission, so a first status has one."""

    def __init__(self) -> None:
        self._changes = deque([(0.0, 0)])

    def rate(self, job: "JobStatus") -> float | None:
        """Takes the latest status. Returns items a second, or None until one has ended."""
        changes, now, settled = self._changes, job.seconds, job.succeeded + job.failed - job.inherited
        if not settled and not job.running:
            # The wait for its turn says nothing of its speed.
            changes[0] = now, 0
        if settled != changes[-1][1] and now - changes[-1][0] >= _STEP_SECONDS:
            changes.append((now, settled))
        while len(changes) > _MIN_CHANGES and changes[0][0] < now - _WINDOW_SECONDS:
            changes.popleft()
        since, before = changes[0]
        return (settled - before) / (now - since) if settled > before and now > since else None


def seconds_left(job: "JobStatus", rate: float | None) -> float | None:
    return (job.running + job.queued) / rate if rate else None

"""Decides when the owner's own load makes a member busy. It enters fast and leaves slowly."""

from typing import Literal

from meshd_protocol.messages import Availability, Load
from meshd_protocol.models import Written

_ENTER_SECONDS = 2.0
_LEAVE_SECONDS = 10.0
# The share of the CPUs that others use: busy above the first figure, calm again below the second.
_THRESHOLDS = {"workstation": (0.35, 0.2), "server": (0.75, 0.5)}


class OwnerSettings(Written):
    policy: Literal["workstation", "server", "off"] = "workstation"


class OwnerPolicy:
    def __init__(self, settings: OwnerSettings) -> None:
        self._thresholds = _THRESHOLDS.get(settings.policy)
        self._busy: str | None = None
        self._turning_since: float | None = None

    def observe(self, load: Load, now: float) -> Availability:
        if self._thresholds:
            others = load.others_cpu or 0
            enter, leave = self._thresholds
            if not (others < leave if self._busy else others > enter):
                self._turning_since = None
            elif self._turning_since is None:
                self._turning_since = now
            elif now - self._turning_since >= (_LEAVE_SECONDS if self._busy else _ENTER_SECONDS):
                self._busy = None if self._busy else f"others' cpu {others:.2f}"
                self._turning_since = None
        return Availability(busy=self._busy)

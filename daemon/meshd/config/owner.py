"""`[owner]`, and its allowed hours. A preset fills in whatever the owner leaves out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from meshd_protocol.models import InputModel, Share
from meshd_protocol.units import Duration, Size

DAY = 24 * 60
_WEEK = 7 * DAY
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY_NAME = f"(?:{'|'.join(_DAYS)})"
_DAY_RANGE = f"{_DAY_NAME}(?:-{_DAY_NAME})?"
_TIME = "(?:[01]?[0-9]|2[0-3]):[0-5][0-9]"
_ENTRY = re.compile(rf"({_DAY_RANGE}(?:, ?{_DAY_RANGE})*)? ?(?:({_TIME})-({_TIME}|24:00))?")
# The fields' own defaults are the `workstation` preset.
_SERVER_PRESET = {
    "others_cpu": 0.75,
    "cpu_pressure": 0.5,
    "memory_pressure": 0.25,
    "others_gpu": 1.0,
    "others_vram": 0,
    "idle_after": 0,
    "run_on_battery": True,
    "max_grace": 300,
}
# More than a desktop and a browser hold.
_DESKTOP_VRAM = 3 << 30


@dataclass(frozen=True)
class WeeklyWindow:
    """A weekly window of allowed hours. `start` counts minutes from the midnight that begins Monday."""

    start: int
    minutes: int

    def holds(self, minute: int) -> bool:
        return (minute - self.start) % _WEEK < self.minutes


def parse_hours(entries: Iterable[str]) -> list[WeeklyWindow]:
    return [window for entry in entries for window in _parse_entry(entry)]


def _parse_entry(entry: str) -> list[WeeklyWindow]:
    match = _ENTRY.fullmatch(" ".join(entry.lower().split()))
    if not match or not match[0]:
        raise ValueError(f"{entry[:40]!r} is not like 'Mon-Fri 18:00-08:00', 'Sat,Sun' or '22:00-06:00'")
    start, end = _parse_time(match[2] or "0:00"), _parse_time(match[3] or "0:00")
    # An end that is not after the start is on the next day.
    days = _parse_days(match[1] or "mon-sun")
    return [WeeklyWindow(day * DAY + start, (end - start) % DAY or DAY) for day in days]


def _parse_days(text: str) -> Iterable[int]:
    for run in text.split(","):
        names = run.strip().split("-")
        first, last = _DAYS.index(names[0]), _DAYS.index(names[-1])
        yield from range(first, first + (last - first) % 7 + 1)


def _parse_time(text: str) -> int:
    hour, minute = text.split(":")
    return int(hour) * 60 + int(minute)


class OwnerSettings(InputModel):
    policy: Literal["workstation", "server", "off"] = "workstation"
    on_busy: Literal["share", "freeze", "evict"] = "share"

    # The machine is busy above any of these, so 1 turns a signal off.
    others_cpu: Share = 0.25
    cpu_pressure: Share = 0.25
    memory_pressure: Share = 0.1
    # One device is the owner's above either of these. The second follows its size: see `vram_ceiling`.
    others_gpu: Share = 0.3
    others_vram: Size | None = None
    # Unset, it follows the size of the machine: see `memory_floor`.
    min_memory: Size | None = None
    idle_after: Duration = 180
    run_on_battery: bool = False
    # No suspend while items run.
    keep_awake: bool = False
    hours: list[str] = Field(default_factory=list)

    busy_after: Duration = 1.5
    calm_after: Duration = 10
    calm_ratio: float = Field(default=0.6, gt=0, le=1)
    freeze_limit: Duration = 600
    max_grace: Duration = 30

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: Any) -> Any:
        return _SERVER_PRESET | data if isinstance(data, dict) and data.get("policy") == "server" else data

    @field_validator("hours", mode="before")
    @classmethod
    def _as_list(cls, hours: Any) -> Any:
        return [hours] if isinstance(hours, str) else hours

    @field_validator("hours")
    @classmethod
    def _check_hours(cls, hours: list[str]) -> list[str]:
        parse_hours(hours)
        return hours

    def vram_ceiling(self, total: int | None) -> int:
        """Others' VRAM use above which a device is the owner's; 0 is off. The default allows a desktop."""
        if self.others_vram is not None:
            return self.others_vram
        return min(total // 4, _DESKTOP_VRAM) if total else _DESKTOP_VRAM

    def memory_floor(self, total: int) -> int:
        if self.min_memory is not None:
            return self.min_memory
        return min(total // 20, 1 << 30) if self.policy == "server" else min(total // 10, 2 << 30)

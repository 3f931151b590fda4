"""The `[owner]` table. A preset fills in whatever the owner leaves out."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from meshd.owner.hours import parse_hours
from meshd_protocol.models import Share, Written
from meshd_protocol.units import Duration, Size

# The fields' own defaults are the `workstation` preset.
_SERVER = {
    "others_cpu": 0.75,
    "cpu_pressure": 0.5,
    "memory_pressure": 0.25,
    "others_gpu": 1.0,
    "others_vram": 0,
    "idle_after": 0,
    "run_on_battery": True,
    "max_grace": 300,
}
_DESKTOP_VRAM = 3 << 30


class OwnerSettings(Written):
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
    hours: list[str] = Field(default_factory=list)

    busy_after: Duration = 1.5
    calm_after: Duration = 10
    calm_ratio: float = Field(default=0.6, gt=0, le=1)
    freeze_limit: Duration = 600
    max_grace: Duration = 30

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: Any) -> Any:
        return _SERVER | data if isinstance(data, dict) and data.get("policy") == "server" else data

    @field_validator("hours", mode="before")
    @classmethod
    def _listed(cls, hours: Any) -> Any:
        return [hours] if isinstance(hours, str) else hours

    @field_validator("hours")
    @classmethod
    def _check_hours(cls, hours: list[str]) -> list[str]:
        parse_hours(hours)
        return hours

    def vram_ceiling(self, total: int | None) -> int:
        """By default, more than a desktop and a browser hold. 0 is off."""
        if self.others_vram is not None:
            return self.others_vram
        return min(total // 4, _DESKTOP_VRAM) if total else _DESKTOP_VRAM

    def memory_floor(self, total: int) -> int:
        if self.min_memory is not None:
            return self.min_memory
        return min(total // 20, 1 << 30) if self.policy == "server" else min(total // 10, 2 << 30)

"""Which devices the owner is using. That takes those devices from the fleet, and nothing else."""

from collections.abc import Sequence

from meshd.config.owner import OwnerSettings
from meshd.member.owner.latch import Latch
from meshd_protocol.fleet import Device
from meshd_protocol.units import format_size

_ROUNDING = 0.01


class DeviceUse:
    def __init__(self, settings: OwnerSettings) -> None:
        self._settings = settings
        self._latches: dict[str, Latch] = {}

    @property
    def in_use(self) -> dict[str, str]:
        latches = self._latches.items()
        return {key: f"in use by its owner ({latch.reason})" for key, latch in latches if latch.reason}

    def observe(self, devices: Sequence[Device], now: float) -> None:
        found = {each.key: each for each in devices}
        for key in found:
            if key not in self._latches:
                self._latches[key] = Latch(self._settings.busy_after, self._settings.calm_after)
        for key, latch in self._latches.items():
            device = found.get(key)
            latch.observe((self._work(device, latch) or self._memory(device)) if device else None, now)

    def _work(self, device: Device, latch: Latch) -> str | None:
        limit = self._settings.others_gpu
        if device.share is None or limit == 1:
            return None
        others = round(1 - device.share, 6)
        # `share` falls with others' memory too, and that has a threshold of its own.
        if device.memory and others <= (device.others_memory or 0) / device.memory + _ROUNDING:
            return None
        over = others > limit * (self._settings.calm_ratio if latch.reason else 1)
        return f"others' gpu {others:.2f}" if over else None

    def _memory(self, device: Device) -> str | None:
        # No `calm_ratio` here: a desktop holds its memory for good, and may hold more than that leaves.
        ceiling, held = self._settings.vram_ceiling(device.memory), device.others_memory or 0
        # Unified memory is the machine's own, which `min_memory` watches.
        return f"others' vram {format_size(held)}" if 0 < ceiling < held and not device.unified else None

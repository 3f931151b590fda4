"""What the sensors tell the policy. None is a sensor that gave no answer, and counts as calm."""

from dataclasses import dataclass

from meshd_protocol.fleet import Device
from meshd_protocol.messages import Load

# Below this share of the CPUs nobody else is at work, so any pressure is our own items' doing.
OTHERS_PRESENT = 0.15


@dataclass(frozen=True)
class Readings:
    others_cpu: float | None = None
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    memory_available: int | None = None
    memory_total: int = 0
    devices: tuple[Device, ...] = ()
    # Seconds since the last input of anyone logged in; infinite when nobody is.
    login_idle: float | None = None
    on_battery: bool | None = None
    # Local time, in minutes since Monday's midnight.
    minute: int = 0
    unknown: tuple[str, ...] = ()

    @property
    def load(self) -> Load:
        present = (self.others_cpu or 0) > OTHERS_PRESENT
        return Load(
            memory_available=self.memory_available,
            others_cpu=self.others_cpu,
            cpu_pressure=self.cpu_pressure and self.cpu_pressure * present,
            memory_pressure=self.memory_pressure and self.memory_pressure * present,
            unknown_sensors=list(self.unknown),
        )

"""What a probe reports, and checks on its figures. None means unknown, which is never the same as zero."""

import json
from dataclasses import asdict, dataclass, field

MIB = 1 << 20


@dataclass(frozen=True)
class Process:
    pid: int
    memory: int | None = None
    utilization: float | None = None
    # It only draws, as a desktop does.
    graphics: bool = False


@dataclass(frozen=True)
class Sample:
    """One device at one moment."""

    # The same for as long as this is the same device, however the vendor renumbers it.
    identity: str
    # The index that it should have, and the number that the vendor's mask has for it.
    index: int
    ordinal: int
    name: str = ""
    uuid: str | None = None
    # The UUID of the card that a slice is cut from.
    parent: str | None = None
    # An NPU's number on its host, which a container does not change.
    physical: int | None = None
    address: str | None = None
    compute_capability: str | None = None
    unified: bool = False
    memory: int | None = None
    memory_used: int | None = None
    # The driver itself holds gigabytes of `memory_used`, so only what processes hold is anyone's use.
    driver_holds_memory: bool = False
    # What the driver keeps for itself, which is in neither `memory_used` nor any program's reach.
    driver_memory: int = 0
    utilization: float | None = None
    processes: list[Process] | None = None
    # The list has those that only draw too, but their figures leave out managed memory.
    lists_all_users: bool = False
    # A processor's own graphics, which is offered only where it is named.
    built_in: bool = False
    # Why it cannot be used, and what is amiss although it can.
    fault: str | None = None
    warning: str | None = None
    # A fault that the driver tells of once, and that lasts until the device is reset.
    fatal_event: str | None = None


@dataclass(frozen=True)
class ProbeReading:
    """One answer of a probe: all of its backend's devices at one moment."""

    samples: list[Sample] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    # What could not be read.
    note: str | None = None
    # Devices may have been missed, so this is no proof that one is gone.
    partial: bool = False

    @classmethod
    def failed(cls, why: str) -> "ProbeReading":
        return cls(note=why, partial=True)

    def to_line(self) -> bytes:
        return json.dumps(asdict(self), ensure_ascii=False).encode(errors="replace") + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> "ProbeReading":
        fields = json.loads(line)
        for sample in fields["samples"]:
            if sample["processes"]:
                sample["processes"] = [Process(**process) for process in sample["processes"]]
        return cls(**fields | {"samples": [Sample(**sample) for sample in fields["samples"]]})


def checked_memory(used: int | None, total: int | None) -> tuple[int | None, int | None]:
    """Return used and total memory, or None for both if they are absurd or contradict each other."""
    if total is None or not 0 < total < 1 << 50 or (used is not None and not 0 <= used <= total):
        return None, None
    return used, total


def unreadable(source: str, **figures: object) -> str | None:
    """A warning that names those of the figures that are None, if any are."""
    unknown = " and ".join(name for name, figure in figures.items() if figure is None)
    return f"its {unknown} cannot be read from {source}" if unknown else None

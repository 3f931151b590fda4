"""What the probes know of this machine."""

from dataclasses import dataclass, field

from meshd_protocol.fleet import Device


@dataclass(frozen=True)
class Survey:
    devices: list[Device] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    # By backend, why its probe failed or what it could not read.
    errors: dict[str, str] = field(default_factory=dict)

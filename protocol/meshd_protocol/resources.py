"""What an item needs of a member, what a slot claims there, and the names of backends and devices."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from meshd_protocol.models import Count, InputModel, Name, OsText, Token, WireModel
from meshd_protocol.tpu import CHIP_REQUESTS
from meshd_protocol.units import Size

BACKENDS = ("cuda", "rocm", "npu", "musa", "mps", "tpu")
_BACKEND_ALIASES = {"metal": "mps", "cann": "npu", "ascend": "npu"}
_ARCH_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}


def capability(text: str | None) -> tuple[int, int] | None:
    """Parse a compute capability, or return None when it is not `major.minor`."""
    match = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", (text or "").strip())
    return (int(match[1]), int(match[2])) if match else None


def _canonical_backend(name: str) -> str:
    backend = _BACKEND_ALIASES.get(name.lower(), name.lower())
    if backend not in (*BACKENDS, "cpu"):
        raise ValueError(f"unknown backend {name[:40]!r}; choose from {', '.join(BACKENDS)} and cpu")
    return backend


def _check_capability(text: str) -> str:
    if capability(text) is None:
        raise ValueError(f"{text[:40]!r} is not a compute capability such as 8.0")
    return text.strip()


def _canonical_device_id(text: str) -> str:
    match = re.fullmatch(r"(.+):([^:]+):([0-9]{1,9})", text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a device id such as ws1:cuda:0")
    return f"{match[1]}:{_canonical_backend(match[2])}:{int(match[3])}"


Backend = Annotated[str, AfterValidator(_canonical_backend)]
Arch = Annotated[Name, AfterValidator(lambda name: _ARCH_ALIASES.get(name.lower(), name.lower()))]


class Needs(InputModel):
    """What one item needs of a member."""

    cpus: float = Field(1, ge=0.1, le=100_000, strict=True)
    memory: Size = 0
    gpus: float = Field(0, ge=0, le=100_000, strict=True)
    vram: Size = 0
    backends: list[Backend] = Field(default_factory=list)
    compute_capability: Annotated[str, AfterValidator(_check_capability)] | None = None
    arch: Arch | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    paths: list[OsText] = Field(default_factory=list)
    devices: list[Annotated[str, AfterValidator(_canonical_device_id)]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus > 1 and self.gpus != int(self.gpus):
            raise ValueError("gpus is a whole number, or a fraction of one device")
        if self.backends == ["tpu"] and self.gpus not in (0, *CHIP_REQUESTS):
            raise ValueError(f"a request for TPU chips is 1, 2, 4 or 8, not {self.gpus:g}")
        if self.backends == ["cpu"] and (self.gpus or self.vram or self.devices):
            raise ValueError("backends names only cpu, so there is no device to give")
        return self

    @property
    def millicpus(self) -> int:
        """`cpus` in thousandths. Claims are summed as integers, so that ten tenths make one CPU."""
        return round(self.cpus * 1000)

    @property
    def device_count(self) -> float:
        accelerated = bool(self.backends) and "cpu" not in self.backends
        return self.gpus or float(any((accelerated, self.vram, self.compute_capability, self.devices)))


# A device is claimed in thousandths.
WHOLE = 1000
Port = Annotated[int, Field(ge=1, le=65535)]


def device_key(backend: str, index: int) -> str:
    """Name a device within its member, such as `cuda:0`."""
    return f"{backend}:{index}"


class DeviceClaim(WireModel):
    """A share of one device. Claims may add up to 1000 `millis` and to its `memory`; 1000 is exclusive."""

    backend: Backend
    index: Count
    millis: int = Field(0, ge=0, le=WHOLE)
    memory: Count = 0

    @property
    def key(self) -> str:
        return device_key(self.backend, self.index)


class Claim(WireModel):
    """The CPUs, memory, devices and port that one slot holds on its member."""

    millicpus: Count
    memory: Count = 0
    devices: list[DeviceClaim] = Field(default_factory=list)
    port: Port | None = None


class Part(WireModel):
    """One member's share of a gang's item. `gang` names one start of that item."""

    gang: Token
    rank: Count
    size: int = Field(ge=1)


class Peer(WireModel):
    member: Name
    address: str | None = None
    port: Port

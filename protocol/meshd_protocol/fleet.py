"""Members and their devices as the scheduler sees them. A list of `MemberView` is a fleet file."""

from pydantic import ConfigDict, Field

from meshd_protocol.models import Count, InputModel, Name, Share, WireModel
from meshd_protocol.resources import Arch, Backend, device_key


class Device(WireModel):
    backend: Backend
    index: Count = 0
    name: str = ""
    memory: Count | None = None
    claimed: Count = 0
    share: Share | None = None
    unified: bool = False
    healthy: bool = True
    compute_capability: str | None = None
    uuid: str | None = None
    # Its number now in `CUDA_VISIBLE_DEVICES` or the like. `index` stays put when another card vanishes.
    ordinal: Count | None = None
    address: str | None = None
    # Why it is unhealthy. On a healthy device, what is degraded.
    problem: str | None = None
    # Why its owner keeps it from the fleet.
    unavailable: str | None = None
    # Memory that the member's configuration keeps back. What others hold counts toward it.
    reserved: Count = 0
    # The part of `memory` that its driver keeps.
    driver_memory: Count = 0
    memory_used: Count | None = None
    others_memory: Count | None = None
    utilization: Share | None = None
    # Thousandths of the device that are claimed, beside the bytes in `claimed`.
    claimed_millis: Count = 0
    replicas: Count = 0

    @property
    def key(self) -> str:
        return device_key(self.backend, self.index)


class Holder(InputModel):
    """What one job holds on a member. `devices` are keys such as `cuda:0`."""

    job: int
    user: str | None = None
    cpus: float = 0
    devices: list[str] = Field(default_factory=list)


class MemberView(InputModel):
    """A member's resources, load and claims. What is null is unknown, which affects only the score."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Name
    address: str | None = None
    version: str | None = None
    up: bool = True
    leader: bool = False
    cordoned: bool = False
    busy: str | None = None
    unavailable: str | None = None
    arch: Arch | None = None
    cpus: float | None = Field(None, ge=0)
    memory: Count | None = None
    memory_available: Count | None = None
    others_cpu: Share | None = None
    cpu_pressure: Share | None = None
    memory_pressure: Share | None = None
    unknown_sensors: list[str] = Field(default_factory=list)
    labels: dict[str, str] = Field(default_factory=dict)
    allow_adhoc: bool = True
    programs: list[str] = Field(default_factory=list)
    engines: list[str] | None = None
    # Whether it runs llama.cpp's RPC server, which has no authentication.
    rpc: bool | None = None
    # The hub's models that it has fetched. One that needed a token is listed by a hash.
    models: list[str] = Field(default_factory=list)
    warm: list[str] = Field(default_factory=list)
    failed: dict[str, str] = Field(default_factory=dict)
    item_seconds: dict[str, float] = Field(default_factory=dict)
    devices: list[Device] = Field(default_factory=list)
    # By backend, why a probe failed.
    device_errors: dict[str, str] = Field(default_factory=dict)
    # The job fields that its version of meshd does not know. It gets no job that uses one.
    unknown_fields: list[str] = Field(default_factory=list)
    slots: Count | None = None
    cpus_claimed: float = Field(0, ge=0)
    memory_claimed: Count = 0
    replicas: Count = 0
    holders: list[Holder] = Field(default_factory=list)


class Pick(WireModel):
    """The scheduler's verdict on one member for one job: its score, or the reason it is not eligible."""

    member: str
    eligible: bool
    reason: str | None = None
    score: float | None = None
    floor_sized: bool
    line: str

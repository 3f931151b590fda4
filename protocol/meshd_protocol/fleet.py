"""Members as selection sees them. A list of `MemberView` is a fleet file."""

from pydantic import ConfigDict, Field

from meshd_protocol.job import Arch, Backend
from meshd_protocol.models import Count, Name, Share, Wire, Written


class Device(Wire):
    backend: Backend
    index: Count = 0
    name: str = ""
    memory: Count | None = None
    claimed: Count = 0
    share: Share | None = None
    unified: bool = False
    healthy: bool = True
    compute_capability: str | None = None


class MemberView(Written):
    """None means unknown. What is unknown never rejects a member; it only affects the score."""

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
    unknown_sensors: list[str] = []
    labels: dict[str, str] = {}
    allow_adhoc: bool = True
    programs: list[str] = []
    engines: list[str] = []
    warm: list[str] = []
    failed: dict[str, str] = {}
    item_seconds: dict[str, float] = {}
    devices: list[Device] = []
    unknown_fields: list[str] = []
    slots: Count | None = None


class Pick(Wire):
    member: str
    eligible: bool
    reason: str | None
    score: float | None
    floor_sized: bool
    line: str

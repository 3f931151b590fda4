"""Whether a member can run a job. The first failure is its reason; the checks run in `Cause` order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.job import JobDocument, Needs, capability
from meshd_protocol.messages import Refusal
from meshd_protocol.units import format_size

# Each of these makes a named program load code of the submitter's choosing.
_LOADER_PREFIXES = ("LD_", "DYLD_", "PYTHON", "BASH_", "PERL", "RUBY", "NODE_", "JAVA_", "_JAVA_", "JDK_")
_LOADER_NAMES = {"PATH", "HOME", "ENV", "SHELLOPTS", "PS4", "GCONV_PATH", "CLASSPATH"}


class Cause(Enum):
    """The value is the sentence that a rejection is told in."""

    DOWN = "down"
    NOT_LISTED = "not in the job's members"
    NOT_OFFERED = "{wanted} does not run there{actual}"
    CORDONED = "cordoned"
    UNAVAILABLE = "{actual}"
    BACKENDS = "backends {wanted}: it runs {actual}"
    ARCH = "arch {wanted}: it is {actual}"
    LABELS = "labels {wanted}: it has {actual}"
    AVOID = "avoid {wanted}: it has {actual}"
    CPUS = "cpus {wanted}: it has {actual}"
    MEMORY = "memory {wanted}: it has {actual}"
    CAPABILITY = "compute capability {wanted}: it has {actual}"
    DEVICES = "devices {wanted}: it has {actual}"
    PATH = "path {actual}"
    VERSION = "version that knows {wanted}: it has {actual}"
    FAILED = "{wanted} failed there: {actual}"
    BUSY = "busy (owner policy: {actual}): leases go to the idle members"


class Outlook(Enum):
    """What could change for a job that a member does not run now."""

    NEVER = auto()
    WHEN_FREED = auto()
    WHEN_UNMARKED = auto()


@dataclass(frozen=True)
class Rejection:
    cause: Cause
    wanted: str = ""
    actual: str = ""

    def __str__(self) -> str:
        return self.cause.value.format(wanted=self.wanted, actual=self.actual)


def rejections(job: JobDocument, member: MemberView, refusal: Refusal | None = None) -> Iterator[Rejection]:
    if not member.up:
        yield Rejection(Cause.DOWN)
    if job.members is not None and member.name not in job.members:
        yield Rejection(Cause.NOT_LISTED)
    if (why := _not_offered(job, member)) is not None:
        yield Rejection(Cause.NOT_OFFERED, job.label, why)
    if member.cordoned:
        yield Rejection(Cause.CORDONED)
    if member.unavailable:
        yield Rejection(Cause.UNAVAILABLE, actual=member.unavailable)
    yield from _unmet_needs(job, member)
    if refusal and refusal.kind == "path":
        yield Rejection(Cause.PATH, actual=refusal.why)
    if unknown := job.fields_used.intersection(member.unknown_fields):
        yield Rejection(Cause.VERSION, ", ".join(sorted(unknown)), member.version or "an older one")
    if why := refusal.why if refusal else member.failed.get(job.program_key):
        yield Rejection(Cause.FAILED, job.label, why)


def outlook(job: JobDocument, member: MemberView, refusal: Refusal | None) -> Outlook:
    causes = {rejection.cause for rejection in rejections(job, member, refusal)}
    if refusal or causes - {Cause.CORDONED, Cause.UNAVAILABLE, Cause.FAILED}:
        return Outlook.NEVER
    return Outlook.WHEN_UNMARKED if causes == {Cause.FAILED} else Outlook.WHEN_FREED


def usable_devices(needs: Needs, member: MemberView) -> list[Device]:
    least = capability(needs.compute_capability)
    return [
        device
        for device in member.devices
        if device.healthy
        and (not needs.backends or device.backend in needs.backends)
        and (least is None or (capability(device.compute_capability) or (-1, 0)) >= least)
        and (device.memory is None or device.memory >= needs.vram)
        and (not needs.devices or f"{member.name}:{device.backend}:{device.index}" in needs.devices)
    ]


def _not_offered(job: JobDocument, member: MemberView) -> str | None:
    if job.program is not None and job.program not in member.programs:
        return ""
    if member.allow_adhoc:
        return None
    if job.program is None:
        return ": it does not allow ad-hoc work (allow_adhoc)"
    for name in job.env:
        if name in _LOADER_NAMES or name.startswith(_LOADER_PREFIXES):
            return f": setting {name} is ad-hoc work, which it does not allow (allow_adhoc)"
    return None


def _unmet_needs(job: JobDocument, member: MemberView) -> Iterator[Rejection]:
    needs = job.needs
    backends = sorted({device.backend for device in member.devices})
    if needs.backends and not {*backends, "cpu"}.intersection(needs.backends):
        yield Rejection(Cause.BACKENDS, ", ".join(needs.backends), ", ".join(backends) or "cpu")
    if needs.arch and member.arch and needs.arch != member.arch:
        yield Rejection(Cause.ARCH, needs.arch, member.arch)
    if not needs.labels.items() <= member.labels.items():
        yield Rejection(Cause.LABELS, _pairs(needs.labels), _pairs(member.labels))
    if job.avoid.items() & member.labels.items():
        yield Rejection(Cause.AVOID, _pairs(job.avoid), _pairs(member.labels))
    if member.cpus is not None and needs.millicpus > round(member.cpus * 1000):
        yield Rejection(Cause.CPUS, f"{needs.cpus:g}", f"{member.cpus:g}")
    if member.memory is not None and needs.memory > member.memory:
        yield Rejection(Cause.MEMORY, format_size(needs.memory), format_size(member.memory))
    if needs.device_count:
        yield from _unmet_devices(needs, member)


def _unmet_devices(needs: Needs, member: MemberView) -> Iterator[Rejection]:
    if needs.compute_capability:
        found = [capability(device.compute_capability) for device in member.devices]
        best = max(filter(None, found), default=None)
        if best is None or best < (capability(needs.compute_capability) or best):
            actual = f"{best[0]}.{best[1]}" if best else "none"
            yield Rejection(Cause.CAPABILITY, needs.compute_capability, actual)
    if (count := len(usable_devices(needs, member))) < needs.device_count:
        wanted = ", ".join(needs.devices) or f"{needs.device_count:g}"
        with_vram = f" with {format_size(needs.vram)}" if needs.vram else ""
        yield Rejection(Cause.DEVICES, wanted + with_vram, str(count))


def _pairs(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items()) or "none"

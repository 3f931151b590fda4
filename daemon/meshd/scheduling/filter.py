"""Whether a member can run a job. The checks run in `RejectionCause` order, and the first failure counts."""

import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Refusal
from meshd_protocol.resources import Needs, capability
from meshd_protocol.tpu import CHIP_REQUESTS, TYPE_LABEL
from meshd_protocol.units import format_size

# Each of these makes a named program load code of the submitter's choosing.
_LOADER_PREFIXES = ("LD_", "DYLD_", "PYTHON", "BASH_", "PERL", "RUBY", "NODE_", "JAVA_", "_JAVA_", "JDK_")
_LOADER_NAMES = {"PATH", "HOME", "ENV", "SHELLOPTS", "PS4", "GCONV_PATH", "CLASSPATH"}


class RejectionCause(Enum):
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
    DEVICES_OUT = "devices {wanted}: for now it has {actual}"
    PATH = "path {actual}"
    VERSION = "version that knows {wanted}: it has {actual}"
    FAILED = "{wanted} failed there: {actual}"
    BUSY = "busy (owner policy: {actual}): leases go to the idle members"


# These end without a change to the job or to what the member offers.
TEMPORARY = frozenset(
    {RejectionCause.CORDONED, RejectionCause.UNAVAILABLE, RejectionCause.DEVICES_OUT, RejectionCause.FAILED}
)


class Outlook(Enum):
    """What could change for a job that a member does not run now."""

    NEVER = auto()
    WHEN_FREED = auto()
    WHEN_UNMARKED = auto()


class Rejection(NamedTuple):
    cause: RejectionCause
    wanted: str = ""
    actual: str = ""

    def __str__(self) -> str:
        return self.cause.value.format(wanted=self.wanted, actual=self.actual)


def rejections(job: JobDocument, member: MemberView, refusal: Refusal | None = None) -> Iterator[Rejection]:
    if not member.up:
        yield Rejection(RejectionCause.DOWN)
    if job.members is not None and member.name not in job.members:
        yield Rejection(RejectionCause.NOT_LISTED)
    if (why := _not_offered(job, member)) is not None:
        yield Rejection(RejectionCause.NOT_OFFERED, job.label, why)
    if member.cordoned:
        yield Rejection(RejectionCause.CORDONED)
    if member.unavailable:
        yield Rejection(RejectionCause.UNAVAILABLE, actual=member.unavailable)
    yield from _unmet_needs(job, member)
    if refusal and refusal.kind == "path" and _may_assist(job, member):
        refusal = None
    if refusal and refusal.kind == "path":
        yield Rejection(RejectionCause.PATH, actual=refusal.why)
    if unknown := job.fields_used.intersection(member.unknown_fields):
        yield Rejection(RejectionCause.VERSION, ", ".join(sorted(unknown)), member.version or "an older one")
    if why := refusal.why if refusal else member.failed.get(job.program_key):
        yield Rejection(RejectionCause.FAILED, job.label, why)


def outlook(job: JobDocument, member: MemberView, refusal: Refusal | None) -> Outlook:
    causes = {rejection.cause for rejection in rejections(job, member, refusal)}
    if refusal or causes - TEMPORARY:
        return Outlook.NEVER
    return Outlook.WHEN_UNMARKED if causes == {RejectionCause.FAILED} else Outlook.WHEN_FREED


def usable_devices(needs: Needs, member: MemberView) -> list[Device]:
    return [each for each in _suitable_devices(needs, member) if each.healthy and not each.unavailable]


def devices_wanted(needs: Needs, member: str) -> int:
    """How many devices one slot takes there. With no count, it takes all that are named on that member."""
    return math.ceil(needs.gpus) or len(_named(needs, member)) or 1


def loader_variable(job: JobDocument) -> str | None:
    loaders = (name for name in job.env if name in _LOADER_NAMES or name.startswith(_LOADER_PREFIXES))
    return next(loaders, None)


def has_engine(job: JobDocument, member: MemberView) -> bool:
    return member.engines is None or bool(job.model and job.model.engine in member.engines)


def _may_assist(job: JobDocument, member: MemberView) -> bool:
    """A subordinate of llama.cpp needs neither the server nor the model's file."""
    model = job.model
    may_span = model and model.engine == "llama.cpp" and (model.distributed or job.needs.devices)
    return bool(may_span and member.rpc)


def _not_offered(job: JobDocument, member: MemberView) -> str | None:
    if job.program is not None and job.program not in member.programs:
        return ""
    if job.model and not has_engine(job, member) and not _may_assist(job, member):
        return f": it has no {job.model.engine} in [engines]"
    if member.allow_adhoc:
        return None
    if job.model:
        # An engine has flags and variables that load code.
        act = "giving an engine args or env" if job.args or job.env else None
    elif job.program:
        act = (name := loader_variable(job)) and f"setting {name}"
    else:
        return ": it does not allow ad-hoc work (allow_adhoc)"
    return act and f": {act} is ad-hoc work, which it does not allow (allow_adhoc)"


def _unmet_needs(job: JobDocument, member: MemberView) -> Iterator[Rejection]:
    needs = job.slot_needs
    if needs.backends:
        yield from _unmet_backends(needs, member)
    if needs.arch and member.arch and needs.arch != member.arch:
        yield Rejection(RejectionCause.ARCH, needs.arch, member.arch)
    if needs.labels and not needs.labels.items() <= member.labels.items():
        yield Rejection(RejectionCause.LABELS, _pairs(needs.labels), _pairs(member.labels))
    if job.slice_type and member.labels.get(TYPE_LABEL) != str(job.slice_type):
        yield Rejection(RejectionCause.LABELS, f"{TYPE_LABEL}={job.slice_type}", _pairs(member.labels))
    if job.avoid and job.avoid.items() & member.labels.items():
        yield Rejection(RejectionCause.AVOID, _pairs(job.avoid), _pairs(member.labels))
    if member.cpus is not None and needs.millicpus > round(member.cpus * 1000):
        yield Rejection(RejectionCause.CPUS, f"{needs.cpus:g}", f"{member.cpus:g}")
    if member.memory is not None and needs.memory > member.memory:
        yield Rejection(RejectionCause.MEMORY, format_size(needs.memory), format_size(member.memory))
    if needs.device_count:
        yield from _unmet_capability(needs, member)
        # How many devices a model takes, and how large, is for its placement to say.
        if not job.model:
            yield from _unmet_devices(needs, member)
        elif needs.devices and not _named(needs, member.name):
            yield Rejection(RejectionCause.DEVICES, ", ".join(needs.devices), "none of them")


def _unmet_backends(needs: Needs, member: MemberView) -> Iterator[Rejection]:
    backends = sorted({device.backend for device in member.devices})
    if not {*backends, "cpu"}.intersection(needs.backends):
        actual = (", ".join(backends) or "cpu") + _probe_errors(member)
        yield Rejection(RejectionCause.BACKENDS, ", ".join(needs.backends), actual)


def _unmet_capability(needs: Needs, member: MemberView) -> Iterator[Rejection]:
    if needs.compute_capability:
        found = [capability(device.compute_capability) for device in member.devices]
        best = max(filter(None, found), default=None)
        if best is None or best < (capability(needs.compute_capability) or best):
            actual = f"{best[0]}.{best[1]}" if best else "none"
            yield Rejection(RejectionCause.CAPABILITY, needs.compute_capability, actual)


def _unmet_devices(needs: Needs, member: MemberView) -> Iterator[Rejection]:
    count = devices_wanted(needs, member.name)
    if (usable := _most_of_a_backend(usable_devices(needs, member))) >= count:
        return
    wanted = ", ".join(needs.devices) or f"{needs.device_count:g}"
    wanted += f" with {format_size(needs.vram)}" if needs.vram else ""
    suitable = _suitable_devices(needs, member)
    if _most_of_a_backend(suitable) >= count:
        out = (each for each in suitable if each.unavailable or not each.healthy)
        why = "; ".join(
            f"{each.key}: {each.unavailable if each.healthy else each.problem or 'unhealthy'}"
            for each in islice(out, 2)
        )
        yield Rejection(RejectionCause.DEVICES_OUT, wanted, f"{usable} ({why})")
        return
    largest = max((_size(each) or 0 for each in member.devices), default=0)
    note = f" (the largest has {format_size(largest)})" if 0 < largest < needs.vram else _probe_errors(member)
    if any(each.backend == "tpu" for each in member.devices) and (needs.gpus or count) not in CHIP_REQUESTS:
        note = " (TPU chips go by 1, 2, 4 or 8)"
    yield Rejection(RejectionCause.DEVICES, wanted, f"{usable}{note}")


def _suitable_devices(needs: Needs, member: MemberView) -> list[Device]:
    if not member.devices:
        return []
    least = capability(needs.compute_capability) if needs.compute_capability else None
    named = _named(needs, member.name) if needs.devices else ()
    chips_fit = (needs.gpus or len(named)) in (0, *CHIP_REQUESTS)
    return [
        device
        for device in member.devices
        if (not needs.backends or device.backend in needs.backends)
        and (least is None or (capability(device.compute_capability) or (-1, 0)) >= least)
        and (not needs.vram or (size := _size(device)) is None or size >= needs.vram)
        and (not needs.devices or device.key in named)
        and (device.backend != "tpu" or chips_fit)
    ]


def _named(needs: Needs, member: str) -> set[str]:
    """The keys of the devices that `needs.devices` names on this member."""
    parts = (each.rsplit(":", 2) for each in needs.devices)
    return {f"{backend}:{index}" for name, backend, index in parts if name == member}


def _size(device: Device) -> int | None:
    return device.memory and max(0, device.memory - device.reserved)


def _most_of_a_backend(devices: list[Device]) -> int:
    backends = [device.backend for device in devices]
    return max(map(backends.count, set(backends)), default=0)


def _probe_errors(member: MemberView) -> str:
    return "".join(f" ({backend} probe: {why})" for backend, why in member.device_errors.items())


def _pairs(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items()) or "none"

"""NVIDIA's cards and their MIG slices, through NVML."""

import importlib
import itertools
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from meshd.member.devices.probes.base import Probe, ProbeError, ProbeHost, excerpt, fraction
from meshd.member.devices.probes.reading import ProbeReading, Process, Sample, checked_memory, unreadable

_DRIVER_FILES = ("proc/driver/nvidia", "dev/nvidiactl", "dev/nvidia0")
_WSL_AND_JETSON_FILES = ("usr/lib/wsl/lib/nvidia-smi", "dev/nvmap")
# A site may bring an NVML of its own, for cards that are forwarded from elsewhere.
_OWN_NVML = {"LD_LIBRARY_PATH": ("libnvidia-ml.so.1",), "PYTHONPATH": ("pynvml.py", "pynvml")}

# NVML's numbers. Older releases of the binding lack a name for some.
_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _NO_FUNCTION = 2, 3, 6, 13
_ABSENT = (_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _NO_FUNCTION)
_BROKEN = {15: "it has fallen off the bus", 16: "it needs a reset"}
# Many drivers say no more than "Unknown Error" of a card that has fallen off the bus.
_BROKEN_IF_SEEN = _BROKEN | {999: "NVML can no longer reach it"}
_UNCORRECTED, _VOLATILE = 1, 0
_XID_EVENTS = 0x8
_MEMORY_V2 = 0x02000028
_RECOVERY_FIELD = 230
_RECOVERIES = {1: "a reset", 2: "a reboot", 3: "its peer traffic drained", 4: "draining and a reset"}

_APPLICATION_XIDS = {13, 31, 43, 45, 68, 109}
_FATAL_XIDS = {
    48: "a double-bit ECC error",
    64: "a failure to remap memory",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained ECC error",
    119: "its firmware timed out",
    120: "a firmware error",
    140: "an unrecovered ECC error",
}
_MAX_EVENTS_PER_READING = 256
_OTHER_XID_SECONDS = 60
_UTILIZATION_SECONDS = 2


class _NvmlError(ProbeError):
    def __init__(self, function: str, error: Exception) -> None:
        super().__init__(f"NVML's {function} failed: {excerpt(str(error) or type(error).__name__)}")
        self.code = _NO_FUNCTION if isinstance(error, AttributeError) else getattr(error, "value", None)


class NvidiaProbe(Probe):
    source = "NVML"
    mask_variables = ("CUDA_VISIBLE_DEVICES",)

    def __init__(self, host: ProbeHost, nvml: Any = None) -> None:
        super().__init__(host)
        self._nvml = nvml
        self._started = False
        self._events: Any = None
        self._watched: set[str] = set()
        # By UUID: the latest Xid that is neither fatal nor a program's own, and until when it is shown.
        self._other_xids: dict[str, tuple[int, float]] = {}
        # By NVML's index. A card that is lost cannot even say what it was.
        self._last_seen: dict[int, list[Sample]] = {}

    def detect(self) -> bool:
        host = self._host
        own_nvml = (
            os.path.exists(os.path.join(folder, name))
            for variable, names in _OWN_NVML.items()
            for folder in filter(None, host.env.get(variable, "").split(os.pathsep))
            for name in names
        )
        has_driver = any(map(host.exists, _DRIVER_FILES + _WSL_AND_JETSON_FILES))
        return has_driver or bool(host.find("nvidia-smi")) or any(own_nvml)

    def read(self) -> ProbeReading:
        if not self._started:
            self._start()
        samples, notes = [], []
        for number in range(self._call("DeviceGetCount")):
            try:
                self._last_seen[number] = self._card(number)
                samples += self._last_seen[number]
            except _NvmlError as error:
                faults = _BROKEN_IF_SEEN if number in self._last_seen else _BROKEN
                if error.code in faults:
                    known = self._last_seen.get(number, [Sample(f"card {number}", number, number)])
                    samples += [_broken(sample, faults[error.code]) for sample in known]
                else:
                    notes.append(f"card {number}: {error}")
        samples = self._with_xids(_number_slices(samples))
        return ProbeReading(samples, note="; ".join(notes[:3]) or None, partial=bool(notes))

    def let_go_of(self, identities: Collection[str]) -> None:
        # NVML closes no single card. It opens one only when it is asked for its handle.
        self._call_or_none("EventSetFree", self._events)
        self._call_or_none("Shutdown")
        self._started = False
        with suppress(_NvmlError):
            self._start()
            for number, samples in self._last_seen.items():
                if samples and not any(each.identity in identities for each in samples):
                    handle = self._call("DeviceGetHandleByIndex", number)
                    self._watch(handle, samples[0].parent or samples[0].identity)

    def _start(self) -> None:
        self._nvml = self._nvml or importlib.import_module("pynvml")
        self._call("Init")
        self._events, self._watched, self._started = self._call_or_none("EventSetCreate"), set(), True

    def _watch(self, handle: Any, uuid: str) -> None:
        if self._events is not None and uuid not in self._watched:
            self._watched.add(uuid)
            self._call_or_none("DeviceRegisterEvents", handle, _XID_EVENTS, self._events)

    def _card(self, number: int) -> list[Sample]:
        """A sample of the whole card, or of each of its slices if it is in MIG mode."""
        handle = self._call("DeviceGetHandleByIndex", number)
        version = self._call_or_none("DeviceGetCudaComputeCapability", handle)
        capability = version and "{}.{}".format(*version)
        card = replace(self._device(handle, number), compute_capability=capability, fault=self._fault(handle))
        self._watch(handle, card.identity)
        mode = self._call_unless_absent("DeviceGetMigMode", handle)
        if not (mode and mode[0]):
            return [card]
        slices = []
        for slot in range(self._call("DeviceGetMaxMigDeviceCount", handle)):
            if (mig := self._call_unless_absent("DeviceGetMigDeviceHandleByIndex", handle, slot)) is not None:
                slices.append(self._device(mig, number, parent=card.uuid))
        return [
            replace(each, name=each.name or card.name, compute_capability=capability, fault=card.fault)
            for each in slices
        ]

    def _device(self, handle: Any, number: int, parent: str | None = None) -> Sample:
        uuid = _text(self._call("DeviceGetUUID", handle))
        rates = self._call_or_none("DeviceGetUtilizationRates", handle)
        sample = Sample(
            uuid,
            number,
            number,
            name=_text(self._call_or_none("DeviceGetName", handle)),
            uuid=uuid,
            parent=parent,
            utilization=fraction(rates and rates.gpu),
            processes=self._processes(handle),
            lists_all_users=True,
        )
        try:
            # The first version, which is all that drivers before 510 have, counts their reserve as used.
            memory = self._call_or_none("DeviceGetMemoryInfo", handle, _MEMORY_V2)
            memory = memory or self._call("DeviceGetMemoryInfo", handle)
        except _NvmlError as error:
            if error.code in _BROKEN:
                raise
            if error.code == _NOT_SUPPORTED and not parent:
                return replace(sample, unified=True, memory=self._host.total_memory())
            return replace(sample, warning=str(error))
        used, total = checked_memory(memory.used, memory.total)
        kept, _ = checked_memory(getattr(memory, "reserved", 0), total)
        warning = unreadable("NVML", memory=total)
        return replace(sample, memory=total, memory_used=used, driver_memory=kept or 0, warning=warning)

    def _processes(self, handle: Any) -> list[Process] | None:
        if (computing := self._call_or_none("DeviceGetComputeRunningProcesses", handle)) is None:
            return None
        drawing = self._call_or_none("DeviceGetGraphicsRunningProcesses", handle) or []
        busy: dict[int, float | None] = {}
        # In a container, some drivers give these the host's PIDs and the lists above our own.
        if computing and not self._host.in_container():
            since = int((time.time() - _UTILIZATION_SECONDS) * 1e6)
            for each in self._call_or_none("DeviceGetProcessUtilization", handle, since) or []:
                busy[each.pid] = fraction(each.smUtil)
        found = {
            each.pid: Process(each.pid, each.usedGpuMemory, busy.get(each.pid, 0) if busy else None, graphics)
            for graphics, listed in ((True, drawing), (False, computing))
            for each in listed
        }
        return list(found.values())

    def _fault(self, handle: Any) -> str | None:
        if errors := self._call_or_none("DeviceGetTotalEccErrors", handle, _UNCORRECTED, _VOLATILE):
            return f"uncorrected ECC errors: {errors}"
        for field in self._call_or_none("DeviceGetFieldValues", handle, [_RECOVERY_FIELD]) or []:
            if not field.nvmlReturn and (action := field.value.uiVal):
                return f"the driver says that it needs {_RECOVERIES.get(action, f'recovery action {action}')}"
        return None

    def _with_xids(self, samples: list[Sample]) -> list[Sample]:
        """Add the driver's Xid error events to the samples, as fatal events or warnings."""
        fatal, now = {}, time.monotonic()
        for _ in range(_MAX_EVENTS_PER_READING if self._events is not None else 0):
            if (event := self._call_or_none("EventSetWait", self._events, 1)) is None:
                break
            uuid, xid = _text(self._call_or_none("DeviceGetUUID", event.device)), event.eventData
            if xid in _FATAL_XIDS:
                fatal[uuid] = f"Xid {xid}: {_FATAL_XIDS[xid]}"
            elif xid not in _APPLICATION_XIDS:
                self._other_xids[uuid] = (xid, now + _OTHER_XID_SECONDS)
        other = {uuid: f"Xid {xid}" for uuid, (xid, until) in self._other_xids.items() if now < until}
        cards = [each.parent or each.identity for each in samples]
        return [
            replace(each, fatal_event=fatal.get(card), warning=other.get(card, each.warning))
            for each, card in zip(samples, cards, strict=True)
        ]

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            return getattr(self._nvml, f"nvml{function}")(*arguments)
        except Exception as error:
            raise _NvmlError(function, error) from None

    def _call_or_none(self, function: str, *arguments: Any) -> Any:
        """Call NVML for a figure that may be unknown. Any error gives None."""
        try:
            return self._call(function, *arguments)
        except _NvmlError:
            return None

    def _call_unless_absent(self, function: str, *arguments: Any) -> Any:
        """Call NVML. None means that NVML says there is no such thing; any other error is raised."""
        try:
            return self._call(function, *arguments)
        except _NvmlError as error:
            if error.code in _ABSENT:
                return None
            raise


def _number_slices(samples: list[Sample]) -> list[Sample]:
    """Give slices the indexes that are free. A whole card keeps the number that nvidia-smi shows."""
    taken = {sample.index for sample in samples if not sample.parent}
    free = (number for number in itertools.count() if number not in taken)
    return [replace(sample, index=next(free)) if sample.parent else sample for sample in samples]


def _broken(sample: Sample, fault: str) -> Sample:
    return replace(sample, fault=fault, memory_used=None, utilization=None, processes=None)


def _text(value: bytes | str | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""

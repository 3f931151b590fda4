"""The GPU of an Apple silicon Mac, which shares the machine's memory."""

import json
from functools import cached_property

from meshd.member.devices.probes.base import Probe, ProbeError, excerpt, whole_number
from meshd.member.devices.probes.reading import MIB, ProbeReading, Sample, checked_memory

_SMALL_MACHINE = 32 * 1024 * MIB


class AppleProbe(Probe):
    source = "system_profiler"

    def detect(self) -> bool:
        return bool(self._host.find("system_profiler", "usr/sbin"))

    def read(self) -> ProbeReading:
        if not self._gpus:
            return ProbeReading()
        return ProbeReading([Sample("gpu", 0, 0, self._gpus[0], unified=True, memory=self._usable_memory())])

    @cached_property
    def _gpus(self) -> list[str]:
        # It takes about a second, and its answer cannot change.
        tool = self._host.find("system_profiler", "usr/sbin") or "system_profiler"
        return _names(self._host.run(tool, "SPDisplaysDataType", "-json"))

    def _usable_memory(self) -> int:
        total = checked_memory(None, self._sysctl("hw.memsize"))[1] or self._host.total_memory()
        if limit := self._sysctl("iogpu.wired_limit_mb"):
            return min(limit * MIB, total)
        return total * 2 // 3 if total <= _SMALL_MACHINE else total * 3 // 4

    def _sysctl(self, name: str) -> int | None:
        try:
            output = self._host.run(self._host.find("sysctl", "usr/sbin") or "sysctl", "-n", name)
        except ProbeError:
            return None
        return whole_number(output.removeprefix(f"{name}:"))


def _names(text: str) -> list[str]:
    """The names of Apple's own GPUs. Those of an Intel Mac have their own memory, and are not offered."""
    try:
        report, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        gpus = [(gpu.get("sppci_model", ""), gpu.get("sppci_cores")) for gpu in report["SPDisplaysDataType"]]
        apples = ((model, cores) for model, cores in gpus if model.startswith("Apple"))
        return [f"{model} ({cores} cores)" if whole_number(str(cores)) else model for model, cores in apples]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ProbeError(f"`system_profiler` printed no list of GPUs, but {excerpt(text)}") from None

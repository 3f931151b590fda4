"""The GPU of an Apple silicon Mac, which shares the machine's memory."""

import json
from typing import ClassVar

from meshd.member.devices.host import Host
from meshd.member.devices.reading import MIB, ProbeError, Reading, Sample, excerpt, plausible, whole_number

_SMALL_MACHINE = 32 * 1024 * MIB


class Apple:
    source: ClassVar[str] = "system_profiler"
    masks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, host: Host) -> None:
        self._host = host
        self._names: list[str] | None = None

    def detect(self) -> bool:
        return bool(self._host.find("system_profiler", "usr/sbin"))

    def read(self) -> Reading:
        if self._names is None:
            # It takes about a second, and its answer cannot change.
            tool = self._host.find("system_profiler", "usr/sbin") or "system_profiler"
            self._names = _names(self._host.run(tool, "SPDisplaysDataType", "-json"))
        if not self._names:
            return Reading()
        return Reading([Sample("gpu", 0, 0, name=self._names[0], unified=True, memory=self._usable_memory())])

    def _usable_memory(self) -> int:
        total = plausible(None, self._sysctl("hw.memsize"))[1] or self._host.memory()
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
    """Of Apple's own GPUs. Those of an Intel Mac have memory of their own, and are not offered."""
    try:
        report, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        gpus = [(gpu.get("sppci_model", ""), gpu.get("sppci_cores")) for gpu in report["SPDisplaysDataType"]]
        return [
            f"{model} ({cores} cores)" if whole_number(str(cores)) else model
            for model, cores in gpus
            if model.startswith("Apple")
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ProbeError(f"`system_profiler` printed no list of GPUs, but {excerpt(text)}") from None

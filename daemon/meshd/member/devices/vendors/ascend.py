"""Huawei's Ascend NPUs, through npu-smi and hccn_tool."""

import ipaddress
import re
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

from meshd.member.devices.host import Host
from meshd.member.devices.reading import ProbeError, Reading, Sample, garbled
from meshd.member.devices.vendors.npu_smi import Chip, Ids, Info, Place, parse_info, parse_mapping

_TOOL_FOLDERS = ("usr/local/sbin", "usr/local/bin", "usr/local/Ascend/driver/tools")
_UNUSABLE = ("alarm", "critical", "unknown")
_PORT_SECONDS = 10


class Ascend:
    source: ClassVar[str] = "npu-smi"
    masks: ClassVar[tuple[str, ...]] = ("ASCEND_RT_VISIBLE_DEVICES",)

    def __init__(self, host: Host) -> None:
        self._host = host
        self._mapping: dict[Place, Ids] = {}
        self._lists_processes = False
        self._ports: dict[int, _Port] = {}

    def detect(self) -> bool:
        return bool(self._host.find("npu-smi", *_TOOL_FOLDERS)) or self._host.exists("dev/davinci_manager")

    def read(self) -> Reading:
        tool = self._host.find("npu-smi", *_TOOL_FOLDERS) or "npu-smi"
        info = parse_info(self._host.run(tool, "info"))
        # Output that is cut at a border looks whole, except that its second table has gone.
        partial = info.damaged or (self._lists_processes and not info.processes and bool(info.chips))
        self._lists_processes |= bool(info.processes)
        if self._mapping.keys() != info.chips.keys():
            with suppress(ProbeError):
                self._mapping = parse_mapping(self._host.run(tool, "info", "-m"))
        note = "the output of `npu-smi info` is garbled or cut short" if partial else None
        if missing := len(self._mapping.keys() - info.chips.keys()):
            note = note or f"`npu-smi info` lacks {missing} of the chips that `npu-smi info -m` lists"
        ids = self._mapping
        if not info.chips.keys() <= ids.keys():
            ids = self._counted(info)
            note = (
                note or "`npu-smi info -m` does not give every logic id, so the chips are numbered in order"
            )
        samples = [
            _sample(place, chip, ids[place], info) for place, chip in info.chips.items() if place in ids
        ]
        return Reading(self._with_ports(samples), note=note, partial=partial)

    def _counted(self, info: Info) -> dict[Place, Ids]:
        """Logic ids count the chips from 0, which tells them only if no chip was missed."""
        counted = {place: Ids(logic) for logic, place in enumerate(sorted(info.chips))}
        if info.damaged or any(
            counted.get(at, Ids(-1)).logic != ids.logic for at, ids in self._mapping.items()
        ):
            raise ProbeError("the output of `npu-smi` is garbled or cut short, so the chips' ids are unknown")
        return counted | self._mapping

    def _with_ports(self, samples: list[Sample]) -> list[Sample]:
        if not (tool := self._host.find("hccn_tool", *_TOOL_FOLDERS)):
            return samples
        numbers = [sample.physical or 0 for sample in samples]
        new = {n: _Port(self._host, tool, n) for n in numbers if n not in self._ports}
        self._ports |= new
        ports = [self._ports[number] for number in numbers]
        for port in ports:
            port.refresh()
        deadline = time.monotonic() + self._host.timeout / 4
        for port in new.values():
            port.asking.join(max(0, deadline - time.monotonic()))
        return [
            replace(sample, address=port.address, warning=sample.warning or port.warning)
            for sample, port in zip(samples, ports, strict=True)
        ]


class _Port:
    """A chip's own RoCE port. hccn_tool is slow, so it is asked aside and seldom."""

    def __init__(self, host: Host, tool: str, physical: int) -> None:
        self.address: str | None = None
        self.warning: str | None = None
        self.asking = threading.Thread()
        self._host, self._command = host, (tool, "-i", str(physical))
        self._due = 0.0

    def refresh(self) -> None:
        if time.monotonic() >= self._due and not self.asking.is_alive():
            self._due = time.monotonic() + _PORT_SECONDS
            self.asking = threading.Thread(target=self._ask, daemon=True)
            self.asking.start()

    def _ask(self) -> None:
        with suppress(ProbeError, ValueError):
            if found := re.search(r"^ipaddr: *(\S+) *\n", self._host.run(*self._command, "-ip", "-g"), re.M):
                self.address = str(ipaddress.ip_address(found[1]))
        with suppress(ProbeError):
            down = "link status: DOWN" in self._host.run(*self._command, "-link", "-g")
            self.warning = "its RoCE link is down" if down else None


def _sample(place: Place, chip: Chip, ids: Ids, info: Info) -> Sample:
    alone = all(other == place or other[0] != place[0] for other in info.chips)
    physical = (ids.physical, chip.physical, place[0] if alone else ids.logic)
    health = f"npu-smi gives its health as {chip.health[:40]!r}" if chip.health.lower() != "ok" else None
    unusable = chip.health.lower() in _UNUSABLE
    return Sample(
        "{}/{}".format(*place),
        ids.logic,
        ids.logic,
        name=chip.name,
        physical=next(number for number in physical if number is not None),
        memory=chip.memory,
        memory_used=chip.memory_used,
        driver_holds_memory=True,
        utilization=chip.utilization,
        processes=info.processes.get(place),
        fault=health if unusable else None,
        warning=health or garbled("npu-smi", memory=chip.memory, utilisation=chip.utilization),
    )

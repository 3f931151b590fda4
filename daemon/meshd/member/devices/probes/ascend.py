"""Huawei's Ascend NPUs, through npu-smi and hccn_tool.

The columns of npu-smi's tables vary by version, and a cell that is cut short counts as unknown.
"""

import ipaddress
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from meshd.member.devices.probes.base import Probe, ProbeError, ProbeHost, excerpt, fraction, whole_number
from meshd.member.devices.probes.reading import MIB, ProbeReading, Process, Sample, checked_memory, unreadable

_TOOL_FOLDERS = ("usr/local/sbin", "usr/local/bin", "usr/local/Ascend/driver/tools")
_UNUSABLE = ("alarm", "critical", "unknown")
_PORT_SECONDS = 10
_BUS_ID = re.compile(r"[0-9A-Fa-f]{4}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9]|NA|N/A|-")
_MAX_ROW_CHARS = 400

# A card's id, and a chip's within it.
ChipKey = tuple[int, int]


@dataclass
class NpuInfo:
    # These samples still lack their logic ids and their processes.
    chips: dict[ChipKey, Sample] = field(default_factory=dict)
    # Only for the chips whose processes were listed in full. Older versions list none.
    processes: dict[ChipKey, list[Process]] = field(default_factory=dict)
    damaged: bool = False


@dataclass(frozen=True)
class NpuIds:
    logic: int
    physical: int | None = None


class AscendProbe(Probe):
    source = "npu-smi"
    mask_variables = ("ASCEND_RT_VISIBLE_DEVICES",)

    def __init__(self, host: ProbeHost) -> None:
        super().__init__(host)
        self._mapping: dict[ChipKey, NpuIds] = {}
        self._lists_processes = False
        self._ports: dict[int, _RocePort] = {}

    def detect(self) -> bool:
        return bool(self._host.find("npu-smi", *_TOOL_FOLDERS)) or self._host.exists("dev/davinci_manager")

    def read(self) -> ProbeReading:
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
            ids = self._ids_by_order(info)
            unmapped = "`npu-smi info -m` does not give every logic id, so the chips are numbered in order"
            note = note or unmapped
        samples = [_numbered(key, ids[key], info) for key in info.chips if key in ids]
        return ProbeReading(self._with_ports(samples), note=note, partial=partial)

    def _ids_by_order(self, info: NpuInfo) -> dict[ChipKey, NpuIds]:
        """Number the chips in order from 0, as logic ids do. That is right only if no chip was missed."""
        counted = {key: NpuIds(logic) for logic, key in enumerate(sorted(info.chips))}
        agrees = all(key in counted and counted[key].logic == ids.logic for key, ids in self._mapping.items())
        if info.damaged or not agrees:
            raise ProbeError("the output of `npu-smi` is garbled or cut short, so the chips' ids are unknown")
        return counted | self._mapping

    def _with_ports(self, samples: list[Sample]) -> list[Sample]:
        if not (tool := self._host.find("hccn_tool", *_TOOL_FOLDERS)):
            return samples
        numbers = [sample.physical or 0 for sample in samples]
        new = {n: _RocePort(self._host, tool, n) for n in numbers if n not in self._ports}
        self._ports |= new
        ports = [self._ports[number] for number in numbers]
        for port in ports:
            port.refresh()
        deadline = time.monotonic() + self._host.timeout / 4
        for port in new.values():
            port.thread.join(max(0, deadline - time.monotonic()))
        return [
            replace(sample, address=port.address, warning=sample.warning or port.warning)
            for sample, port in zip(samples, ports, strict=True)
        ]


class _RocePort:
    """A chip's own RoCE port. hccn_tool is slow, so it is run seldom, and in a thread."""

    def __init__(self, host: ProbeHost, tool: str, physical: int) -> None:
        self.address: str | None = None
        self.warning: str | None = None
        self.thread = threading.Thread()
        self._host, self._command = host, (tool, "-i", str(physical))
        self._due = 0.0

    def refresh(self) -> None:
        if time.monotonic() >= self._due and not self.thread.is_alive():
            self._due = time.monotonic() + _PORT_SECONDS
            self.thread = threading.Thread(target=self._query, daemon=True)
            self.thread.start()

    def _query(self) -> None:
        with suppress(ProbeError, ValueError):
            if found := re.search(r"^ipaddr: *(\S+) *\n", self._host.run(*self._command, "-ip", "-g"), re.M):
                self.address = str(ipaddress.ip_address(found[1]))
        with suppress(ProbeError):
            down = "link status: DOWN" in self._host.run(*self._command, "-link", "-g")
            self.warning = "its RoCE link is down" if down else None


def _numbered(key: ChipKey, ids: NpuIds, info: NpuInfo) -> Sample:
    """A chip's sample, with its ids and its processes."""
    chip, processes = info.chips[key], info.processes.get(key)
    alone = all(other == key or other[0] != key[0] for other in info.chips)
    candidates = (ids.physical, chip.physical, key[0] if alone else ids.logic)
    physical = next(number for number in candidates if number is not None)
    return replace(chip, index=ids.logic, ordinal=ids.logic, physical=physical, processes=processes)


def parse_info(text: str) -> NpuInfo:
    """Parse `npu-smi info`: two rows for each chip, then a table of processes."""
    lines = [line.strip()[:_MAX_ROW_CHARS] for line in text.splitlines() if line.strip()]
    head = next((n for n, line in enumerate(lines) if "Bus-Id" in line and _cells(line)), None)
    if head is None:
        raise ProbeError(f"`npu-smi info` printed no table of chips, but {excerpt(text)}")
    last = max(n for n, line in enumerate(lines) if line[0] in "|+")
    end = next((n for n in range(head, last + 1) if "Process id" in lines[n]), last + 1)
    info = NpuInfo(damaged=not lines[end - 1].startswith("+"))
    rows = [_cells(line) for line in lines[head + 1 : end] if not line.startswith("+")]
    at = 0
    while at < len(rows):
        if found := _chip(rows[at : at + 2], has_hbm="HBM" in lines[head]):
            info.chips[found[0]] = found[1]
            at += 2
        else:
            info.damaged = True
            at += 1
    # With nothing after it, the border under the heading passes for the end of an empty table.
    info.damaged |= not rows and end > last
    if end < last and lines[last].startswith("+"):
        info.processes = _processes(lines[end + 1 : last], list(info.chips))
    return info


def parse_mapping(text: str) -> dict[ChipKey, NpuIds]:
    """Parse `npu-smi info -m`. A row must end with the chip's name, or its numbers may be cut short."""
    number = r"([0-9]{1,4})\s+"
    row = re.compile(rf"\s*{number * 3}{number if 'Phy-ID' in text else '()'}(?!Mcu)[A-Za-z].*")
    matches = (row.fullmatch(line[:_MAX_ROW_CHARS]) for line in text.splitlines())
    return {(int(m[1]), int(m[2])): NpuIds(int(m[3]), whole_number(m[4])) for m in matches if m}


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line[1:-1].split("|")] if line[0] == line[-1] == "|" else []


def _chip(rows: list[list[str]], *, has_hbm: bool) -> tuple[ChipKey, Sample] | None:
    if [len(row) for row in rows] != [3, 3]:
        return None
    (title, health, _), (numbers, bus, figures) = rows
    card = re.fullmatch(r"([0-9]{1,6})\s+(\S.*)", title)
    chip = re.fullmatch(r"([0-9]{1,4})(?:\s+([0-9]{1,4}))?", numbers)
    if not (card and chip and _BUS_ID.fullmatch(bus)) or _BUS_ID.fullmatch(health):
        return None
    columns = "/".join(part.strip() for part in figures.split("/")).split()
    if len(columns) != (3 if has_hbm else 2):
        columns = ["", ""]
    # HBM is the last column. A chip that has none shows 0 / 0 there.
    pair = columns[1] if columns[-1] == "0/0" else columns[-1]
    sizes = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", pair)
    used, total = checked_memory(int(sizes[1]) * MIB, int(sizes[2]) * MIB) if sizes else (None, None)
    busy = fraction(whole_number(columns[0]))
    key = int(card[1]), int(chip[1])
    unwell = f"npu-smi gives its health as {health[:40]!r}" if health.lower() != "ok" else None
    return key, Sample(
        "{}/{}".format(*key),
        index=0,
        ordinal=0,
        name=card[2][:100],
        physical=whole_number(chip[2]),
        memory=total,
        memory_used=used,
        driver_holds_memory=True,
        utilization=busy,
        fault=unwell if health.lower() in _UNUSABLE else None,
        warning=unwell or unreadable("npu-smi", memory=total, utilisation=busy),
    )


def _processes(lines: list[str], keys: list[ChipKey]) -> dict[ChipKey, list[Process]]:
    found: dict[ChipKey, list[Process]] = {}
    cards: set[int] = set()
    for line in lines:
        cells = _cells(line)
        if idle := re.fullmatch(r"No running processes found(?: in NPU ([0-9]{1,6}))?", "".join(cells)):
            cards |= {int(idle[1])} if idle[1] else {card for card, _ in keys}
        elif not line.startswith("+"):
            key = re.fullmatch(r"([0-9]{1,6})\s+([0-9]{1,4})", cells[0]) if len(cells) >= 4 else None
            if not key or (pid := whole_number(cells[1])) is None:
                return {}
            megabytes = whole_number(cells[3])
            process = Process(pid, None if megabytes is None else megabytes * MIB)
            found.setdefault((int(key[1]), int(key[2])), []).append(process)
            cards.add(int(key[1]))
    return {key: found.get(key, []) for key in keys if key[0] in cards}

"""The tables that `npu-smi` prints. Columns vary by version, and a cell that is not whole is unknown."""

import re
from dataclasses import dataclass, field

from meshd.member.devices.reading import MIB, ProbeError, Process, excerpt, fraction, plausible, whole_number

# A card's id, and a chip's within it.
Place = tuple[int, int]

_BUS_ID = re.compile(r"[0-9A-Fa-f]{4}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9]|NA|N/A|-")
_LONGEST_ROW = 400


@dataclass(frozen=True)
class Chip:
    name: str
    health: str
    physical: int | None
    utilization: float | None
    memory_used: int | None
    memory: int | None


@dataclass
class Info:
    chips: dict[Place, Chip] = field(default_factory=dict)
    # Only for the chips whose processes were listed in full. Older versions list none.
    processes: dict[Place, list[Process]] = field(default_factory=dict)
    damaged: bool = False


@dataclass(frozen=True)
class Ids:
    logic: int
    physical: int | None = None


def parse_info(text: str) -> Info:
    """`npu-smi info`: two rows for each chip, then a table of processes."""
    lines = [line.strip()[:_LONGEST_ROW] for line in text.splitlines() if line.strip()]
    head = next((n for n, line in enumerate(lines) if "Bus-Id" in line and _cells(line)), None)
    if head is None:
        raise ProbeError(f"`npu-smi info` printed no table of chips, but {excerpt(text)}")
    last = max(n for n, line in enumerate(lines) if line[0] in "|+")
    end = next((n for n in range(head, last + 1) if "Process id" in lines[n]), last + 1)
    info = Info(damaged=not lines[end - 1].startswith("+"))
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


def parse_mapping(text: str) -> dict[Place, Ids]:
    """`npu-smi info -m`. A row ends with the chip's name, which shows that its numbers are whole."""
    number = r"([0-9]{1,4})\s+"
    row = re.compile(rf"\s*{number * 3}{number if 'Phy-ID' in text else '()'}(?!Mcu)[A-Za-z].*")
    matches = (row.fullmatch(line[:_LONGEST_ROW]) for line in text.splitlines())
    return {(int(m[1]), int(m[2])): Ids(int(m[3]), whole_number(m[4])) for m in matches if m}


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line[1:-1].split("|")] if line[0] == line[-1] == "|" else []


def _chip(rows: list[list[str]], *, has_hbm: bool) -> tuple[Place, Chip] | None:
    if [len(row) for row in rows] != [3, 3]:
        return None
    (title, health, _), (numbers, bus, figures) = rows
    card = re.fullmatch(r"([0-9]{1,6})\s+(\S.*)", title)
    chip = re.fullmatch(r"([0-9]{1,4})(?:\s+([0-9]{1,4}))?", numbers)
    if not (card and chip and _BUS_ID.fullmatch(bus)) or _BUS_ID.fullmatch(health):
        return None
    columns = "/".join(part.strip() for part in figures.split("/")).split()
    if len(columns) != 2 + has_hbm:
        columns = ["", ""]
    # HBM is the last column. A chip that has none shows 0 / 0 there.
    pair = columns[1] if columns[-1] == "0/0" else columns[-1]
    sizes = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", pair)
    used, total = plausible(int(sizes[1]) * MIB, int(sizes[2]) * MIB) if sizes else (None, None)
    busy = fraction(whole_number(columns[0]))
    return (int(card[1]), int(chip[1])), Chip(card[2][:100], health, whole_number(chip[2]), busy, used, total)


def _processes(lines: list[str], places: list[Place]) -> dict[Place, list[Process]]:
    found: dict[Place, list[Process]] = {}
    cards: set[int] = set()
    for line in lines:
        cells = _cells(line)
        if idle := re.fullmatch(r"No running processes found(?: in NPU ([0-9]{1,6}))?", "".join(cells)):
            cards |= {int(idle[1])} if idle[1] else {card for card, _ in places}
        elif not line.startswith("+"):
            place = re.fullmatch(r"([0-9]{1,6})\s+([0-9]{1,4})", cells[0]) if len(cells) >= 4 else None
            if not place or (pid := whole_number(cells[1])) is None:
                return {}
            megabytes = whole_number(cells[3])
            process = Process(pid, None if megabytes is None else megabytes * MIB)
            found.setdefault((int(place[1]), int(place[2])), []).append(process)
            cards.add(int(place[1]))
    return {place: found.get(place, []) for place in places if place[0] in cards}

"""Moore Threads' cards, through mthreads-gmi. The vendor's Python binding cannot list processes."""

import re

from meshd.member.devices.probes.base import Probe, ProbeError, excerpt, fraction, whole_number
from meshd.member.devices.probes.reading import MIB, ProbeReading, Process, Sample, checked_memory, unreadable

_CARD = re.compile(r"([0-9]{1,4}) +([^| ][^|]*)\| *([0-9A-Fa-f:.]+) *\|(.*)")
_BUSY = re.compile(r" *([0-9]{1,3})%")
_MEMORY = re.compile(r" *\S+ +([0-9]{1,9})MiB ?\(([0-9]{1,9})MiB\) *")
_PROCESS = re.compile(r"([0-9]{1,4}) +([0-9]{1,10}) .* ([0-9]{1,9})MiB")
_MAX_ROW_CHARS = 400


class MooreThreadsProbe(Probe):
    source = "mthreads-gmi"
    mask_variables = ("MUSA_VISIBLE_DEVICES",)

    def detect(self) -> bool:
        return bool(self._host.find("mthreads-gmi"))

    def read(self) -> ProbeReading:
        return parse(self._host.run("mthreads-gmi"))


def parse(text: str) -> ProbeReading:
    above, _, below = text.partition("Processes:")
    rows, closed = _table(above)
    if "%GPU" not in above:
        raise ProbeError(f"`mthreads-gmi` printed no table of cards, but {excerpt(text)}")
    cards = [_CARD.fullmatch(row) for row in rows]
    processes = _processes(below)
    samples = [_sample(card, processes) for card in cards if card]
    partial = not (closed and all(cards))
    note = "the output of `mthreads-gmi` is garbled or cut short" if partial or processes is None else None
    return ProbeReading(samples, note=note, partial=partial)


def _table(text: str) -> tuple[list[str], bool]:
    """The rows below the heading, and whether a rule closes them."""
    lines = [line[:_MAX_ROW_CHARS].rstrip() for line in text.splitlines() if line.strip()]
    start = next((n + 1 for n, line in enumerate(lines) if line.startswith("ID ")), len(lines))
    # The heading and each card go on in further rows, which are indented.
    rows = [line for line in lines[start:] if line.strip("+-") and not line.startswith(" ")]
    return rows, start < len(lines) and not lines[-1].strip("-")


def _processes(text: str) -> dict[int, list[Process]] | None:
    rows, closed = _table(text)
    found: dict[int, list[Process]] = {}
    for row in rows:
        if match := _PROCESS.fullmatch(row):
            found.setdefault(int(match[1]), []).append(Process(int(match[2]), int(match[3]) * MIB))
        elif "No running processes" not in row:
            return None
    return found if closed else None


def _sample(card: re.Match[str], processes: dict[int, list[Process]] | None) -> Sample:
    number, sizes, busy = int(card[1]), _MEMORY.fullmatch(card[4]), _BUSY.match(card[4])
    used, total = checked_memory(int(sizes[1]) * MIB, int(sizes[2]) * MIB) if sizes else (None, None)
    utilization = fraction(whole_number(busy[1])) if busy else None
    return Sample(
        card[3],
        number,
        number,
        name=card[2].strip(),
        memory=total,
        memory_used=used,
        utilization=utilization,
        processes=None if processes is None else processes.get(number, []),
        warning=unreadable("mthreads-gmi", memory=total, utilisation=utilization),
    )

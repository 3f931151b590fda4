"""The CPU time of the daemon and of the bus that it embeds, neither of which is the owner's load."""

import contextlib
import time
from pathlib import Path

import psutil


class OwnCpu:
    def __init__(self, bus_folder: Path | None) -> None:
        self._bus = dict.fromkeys(_working_in(bus_folder.resolve()) if bus_folder else [], 0.0)

    def seconds(self) -> float:
        for process in self._bus:
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                self._bus[process] = times.user + times.system
        return time.process_time() + sum(self._bus.values())


def _working_in(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(folder):
                found.append(process)
    return found

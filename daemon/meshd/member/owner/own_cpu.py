"""The CPU time of the daemon and of the bus that it embeds, neither of which is the owner's load."""

import contextlib
import time
from pathlib import Path

import psutil


class OwnCpu:
    def __init__(self, bus_folder: Path | None) -> None:
        self._folder = bus_folder and bus_folder.resolve()
        self._bus: dict[psutil.Process, float] = {}
        self._ended = 0.0

    def seconds(self) -> float:
        # The server is started again after a full disk.
        if self._folder and not (self._bus and all(each.is_running() for each in self._bus)):
            known, self._bus = self._bus, dict.fromkeys(_working_in(self._folder), 0.0)
            self._ended += sum(seconds for each, seconds in known.items() if each not in self._bus)
        for process in self._bus:
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                self._bus[process] = times.user + times.system
        return time.process_time() + self._ended + sum(self._bus.values())


def _working_in(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(folder):
                found.append(process)
    return found

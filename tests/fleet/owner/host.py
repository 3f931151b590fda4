"""A `host_root` whose load a test decides, whatever else the real machine is doing."""

import os
import time
from pathlib import Path

GIB = 1 << 30


class Host:
    """It starts as a calm 16 GiB desktop on mains, with nobody logged in."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._busy = self._idle = 0
        for folder in ("dev/pts", "run/systemd/sessions", "sys/class/power_supply"):
            (root / folder).mkdir(parents=True)
        self.spend(busy=0, idle=0)
        self.set_memory(12 * GIB)
        self.set_stalled("cpu", 0)
        self.set_stalled("memory", 0)

    def write(self, name: str, text: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / "draft").write_text(text)
        return (self.root / "draft").replace(path)

    def spend(self, *, busy: float, idle: float) -> None:
        """Adds CPU seconds."""
        self._busy += round(busy * 100)
        self._idle += round(idle * 100)
        self.write("proc/stat", f"cpu  {self._busy} 0 0 {self._idle} 0 0 0 0 0 0\n")

    def set_memory(self, available: int) -> None:
        self.write("proc/meminfo", f"MemTotal: {16 * GIB >> 10} kB\nMemAvailable: {available >> 10} kB\n")

    def set_stalled(self, resource: str, seconds: float) -> None:
        totals = {"some": round(seconds * 1e6), "full": 0}
        lines = (f"{kind} avg10=0.00 avg60=0.00 avg300=0.00 total={n}\n" for kind, n in totals.items())
        self.write(f"proc/pressure/{resource}", "".join(lines))

    def set_supply(self, name: str, **attributes: object) -> None:
        for attribute, value in attributes.items():
            self.write(f"sys/class/power_supply/{name}/{attribute}", f"{value}\n")

    def type(self, *, ago: float = 0, terminal: str = "pts/3") -> None:
        path = self.root / "dev" / terminal
        path.touch()
        os.utime(path, (time.time() - ago, time.time()))

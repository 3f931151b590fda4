"""Ways to see what a member says about its owner, and what happens to its items."""

import sys
from collections.abc import Iterator
from pathlib import Path

import msgpack
import psutil

from tests.fleet.harness import Connection, Fleet, Json, wait_until

CHURN = [sys.executable, "-S", str(Path(__file__).with_name("churn.py"))]


def messages(bus: Connection) -> Iterator[Json]:
    while True:
        yield msgpack.unpackb(bus.receive()[1])


def wait_for_note(fleet: Fleet, member: str, field: str, start: str) -> None:
    wait_until(lambda: (fleet.members()[member][field] or "").startswith(start), f"{field} to be {start}")


def is_frozen(pid: int) -> bool:
    if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
        return True
    cgroup = Path(f"/proc/{pid}/cgroup").read_text().partition("0::/")[2].strip()
    mounts = (each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
    events = (Path(mount, cgroup, "cgroup.events") for mount in mounts)
    return any(path.exists() and "frozen 1" in path.read_text() for path in events)

"""Version 2 cgroups for runners, below the daemon's own cgroup where that can be written to.

Freezing, killing and CPU accounting work in any such cgroup. Weights and memory limits need controllers,
which a hybrid layout lacks, so each setting says whether it took.
"""

import contextlib
import os
from pathlib import Path

from meshd.base.system_files import head
from meshd.guard import tree

_CONTROLLERS = ("cpu", "memory", "io")


class Cgroup:
    def __init__(self, path: Path) -> None:
        self.path = path

    def child(self, name: str) -> "Cgroup":
        (self.path / name).mkdir(exist_ok=True)
        return Cgroup(self.path / name)

    def set(self, name: str, value: object) -> bool:
        try:
            descriptor = os.open(self.path / name, os.O_WRONLY)
            try:
                os.write(descriptor, str(value).encode())
            finally:
                os.close(descriptor)
        except OSError:
            return False
        return True

    def words(self, name: str) -> list[str]:
        with contextlib.suppress(OSError):
            return (self.path / name).read_text().split()
        return []

    def counter(self, name: str, key: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            words = head(f"{self.path}/{name}").decode().split()
            return int(words[words.index(key) + 1])
        return 0

    def delegate(self) -> None:
        for controller in _CONTROLLERS:
            self.set("cgroup.subtree_control", f"+{controller}")

    def remove(self) -> None:
        self.set("cgroup.kill", 1)
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def open_items_cgroup(member_id: str, daemon: int, *, idle: bool) -> Cgroup | None:
    """The parent of this daemon's runners' cgroups, or None where it may not make one."""
    own = _own_cgroup()
    if own is None:
        return None
    try:
        # What a daemon and its guard left behind, if they were killed together.
        own.child(f"items-{member_id}").remove()
        items = own.child(f"items-{member_id}")
        present = set(map(int, own.words("cgroup.procs")))
        if own.words("cgroup.controllers") and present <= set(tree.with_descendants(daemon)):
            # A cgroup can hand controllers down only when it has no processes of its own.
            leaf = own.child("daemon")
            for pid in present:
                leaf.set("cgroup.procs", pid)
            own.delegate()
    except OSError:
        return None
    items.delegate()
    if idle:
        if not items.set("cpu.idle", 1):
            items.set("cpu.weight", 1)
        items.set("io.weight", "default 1")
    return items


def _own_cgroup() -> Cgroup | None:
    with contextlib.suppress(OSError, StopIteration, ValueError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = next(line[3:] for line in lines if line[:3] == "0::")
        mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
        for fields in (fields for fields in mounts if fields[fields.index("-") + 1] == "cgroup2"):
            path = Path(fields[4]) / Path(own).relative_to(fields[3])
            if os.access(path / "cgroup.procs", os.W_OK):
                return Cgroup(path)
    return None

"""A job whose items wait at a gate, so that a fault strikes while they are known to be running."""

import fcntl
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.fleet.harness import Daemon, Fleet, Json, wait_until

# Frequent heartbeats, but a silence of seconds before anyone acts: a loaded machine stalls processes.
TIMINGS = {
    "heartbeat": 0.25,
    "lost_after": 2.5,
    "beacon": 0.25,
    "takeover": 1.5,
    "journal_patience": 3,
    "lease": 5,
}

# An item's processes hold its lock for as long as any of them lives, so an overlap cannot go unseen.
_SCRIPT = """
exec 9>> "$MESHD_INDEX.lock"
flock -n 9 || echo "$MESHD_INDEX" >> overlaps
echo "$MESHD_INDEX $MESHD_MEMBER $$" >> starts
[ "$MESHD_INDEX" -lt "$UNGATED" ] || flock -s gate true
echo "$PWD $MESHD_INDEX"
echo "$MESHD_INDEX" >> ends
"""


class Start(NamedTuple):
    index: int
    member: str
    pid: int


class Workload:
    """The first `ungated` items pass straight through. `prelude` is shell that each item runs first."""

    def __init__(
        self, fleet: Fleet, folder: Path, count: int, ungated: int = 0, prelude: str = "", **fields: Any
    ) -> None:
        self._fleet, self._count, self.folder = fleet, count, folder.resolve()
        self._gate = (folder / "gate").open("w")
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        self.job = fleet.submit(
            command=["sh", "-c", prelude + _SCRIPT],
            count=count,
            cwd=str(self.folder),
            env={"UNGATED": str(ungated)},
            **fields,
        )

    def release(self) -> None:
        self._gate.close()

    def lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def starts(self) -> list[Start]:
        return [Start(int(i), member, int(pid)) for i, member, pid in map(str.split, self.lines("starts"))]

    def wait_starts(self, count: int) -> list[Start]:
        wait_until(lambda: len(self.starts()) >= count, f"{count} starts")
        return self.starts()

    def repeated(self) -> set[int]:
        return {index for index, runs in Counter(each.index for each in self.starts()).items() if runs > 1}

    def started_on(self, daemon: Daemon) -> set[int]:
        return {each.index for each in self.starts() if each.member == daemon.name}

    def finish(self) -> list[Json]:
        """Opens the gate. Every item must end with one record, its own, and no attempt charged."""
        self.release()
        records = self._fleet.records(self.job)
        found = [(each["index"], each["ok"], each["attempt"], each.get("stdout")) for each in records]
        expected = [(index, True, 1, f"{self.folder} {index}\n") for index in range(self._count)]
        assert found == expected, found
        status = self._fleet.status(self.job)
        assert (status["state"], status["succeeded"]) == ("done", self._count), status
        return records


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def followers(fleet: Fleet) -> list[Daemon]:
    leader = fleet.leader()
    return [each for each in fleet.daemons.values() if each is not leader and each.running]


def wait_down(fleet: Fleet, name: str) -> None:
    wait_until(lambda: not fleet.members()[name]["up"], f"{name} to be lost")

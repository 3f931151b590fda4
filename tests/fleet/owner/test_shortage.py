"""Which item gives way when a machine runs short of memory."""

import sys

import pytest

from tests.fleet.harness import PATIENCE, is_running, wait_until
from tests.fleet.owner.watching import wait_for_note

MIB = 1 << 20
HOG = """
import os, pathlib, time
held = b"x" * (200 << 20)
pathlib.Path("hog").write_text(str(os.getpid()))
time.sleep(600)
"""


def start_hog(fleet):
    job = fleet.submit(command=[sys.executable, "-c", HOG], cwd=str(fleet.folder), attempts=1)
    path = fleet.folder / "hog"
    return job, int(wait_until(lambda: path.exists() and path.read_text(), "the hog", timeout=2 * PATIENCE))


def workstation(fleet, host, available):
    host.set_memory(available)
    owner = {"policy": "server", "min_memory": "800MiB", "calm_after": 0}
    fleet.start("ws", cpus=2, host_root=host.root, owner=owner)


@pytest.mark.thorough
def test_an_item_that_exhausts_the_machine_fails_with_the_cause_and_its_neighbour_runs_on(fleet, host, gate):
    workstation(fleet, host, 1100 * MIB)
    neighbour, started = fleet.submit(command=gate.command), gate.wait_for()
    hog, pid = start_hog(fleet)

    host.set_memory(700 * MIB)
    wait_until(lambda: not is_running(pid), "the hog to be stopped")
    host.set_memory(1100 * MIB)

    assert "it ran the machine out of memory" in fleet.records(hog)[0]["error"]
    gate.open()
    assert (fleet.wait(neighbour)["state"], gate.wait_for()) == ("done", started)


@pytest.mark.thorough
def test_when_the_owner_takes_the_memory_the_largest_item_gives_way_uncharged(fleet, host, gate):
    workstation(fleet, host, 8000 * MIB)
    fleet.submit(command=gate.command)
    (neighbour,) = gate.wait_for()
    hog, pid = start_hog(fleet)

    host.set_memory(700 * MIB)
    wait_until(lambda: not is_running(pid), "the hog to be stopped")
    host.set_memory(1100 * MIB)

    wait_for_note(fleet, "ws", "unavailable", "short of memory (700 MiB available)")

    def endings():
        return [run["ending"] for run in fleet.api("status", job=hog, index=0)["runs"]]

    # The member's report and the journal's record follow the end of the process.
    wait_until(lambda: endings()[:1] == ["evicted"], "its run to count as evicted")
    assert is_running(neighbour)

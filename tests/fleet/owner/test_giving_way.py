"""What becomes of a running item when the owner wants the machine."""

from pathlib import Path

import pytest

from tests.fleet.harness import PATIENCE, Fleet, is_running, wait_until
from tests.fleet.owner.host import Host
from tests.fleet.owner.watching import is_frozen, wait_for_note
from tests.fleet.programs import shell

# Items at idle priority get little time beside other tests, so this one needs next to none.
_ITEM = """
[ "$MESHD_MEMBER" = spare ] && exit
trap 'exit 0' TERM
echo $$ >> "$0/pids"
read line < "$0/gate"
"""


class Desk:
    """A workstation with one item, which runs until it is released or is moved to the member `spare`."""

    def __init__(self, fleet: Fleet, host: Host, cgroups: bool = True, **owner: object) -> None:
        self._fleet = fleet
        owner = {"policy": "workstation", "calm_after": 0} | owner
        fleet.start("ws", host_root=host.root, owner=owner, run={"cgroups": cgroups})
        fleet.spawn("mkfifo", "gate").wait()
        self.job = fleet.submit(**shell(_ITEM, fleet.folder), attempts=1)
        [self.pid] = wait_until(self.starts, "the item to start", timeout=2 * PATIENCE)

    def starts(self) -> list[int]:
        path = Path(self._fleet.folder, "pids")
        return [*map(int, path.read_text().split())] if path.exists() else []

    def release(self) -> None:
        self._fleet.spawn("sh", "-c", "echo > gate")

    def expect_handed_back(self, why: str) -> None:
        """Although the item answers TERM with exit code 0, and the job allows one attempt."""
        wait_until(lambda: not is_running(self.pid), "the item to be evicted")
        wait_for_note(self._fleet, "ws", "unavailable", why)
        self._fleet.start("spare")
        [record] = self._fleet.records(self.job)
        assert (record["ok"], record["member"], record["attempt"]) == (True, "spare", 1)


def test_a_shared_machine_lets_its_item_finish(fleet, host):
    desk = Desk(fleet, host)
    host.type()
    wait_for_note(fleet, "ws", "busy", "active login")
    desk.release()
    assert fleet.wait(desk.job)["state"] == "done"
    assert desk.starts() == [desk.pid]


@pytest.mark.parametrize("cgroups", [True, False])
@pytest.mark.thorough
def test_a_frozen_item_goes_on_where_it_stopped_once_the_owner_leaves(fleet, host, cgroups):
    desk = Desk(fleet, host, cgroups, on_busy="freeze")
    host.type()
    wait_until(lambda: is_frozen(desk.pid), "the item to freeze")
    wait_for_note(fleet, "ws", "unavailable", "in use by its owner (active login)")
    host.type(ago=3600)
    desk.release()
    assert fleet.wait(desk.job)["state"] == "done"
    assert desk.starts() == [desk.pid]


def test_a_frozen_item_is_evicted_when_the_owner_needs_its_memory(fleet, host):
    desk = Desk(fleet, host, on_busy="freeze")
    host.type()
    wait_until(lambda: is_frozen(desk.pid), "the item to freeze")
    host.set_memory(100 << 20)
    desk.expect_handed_back("short of memory (100 MiB available)")


@pytest.mark.parametrize("owner", [{"on_busy": "evict"}, {"on_busy": "freeze", "freeze_limit": 1}])
@pytest.mark.thorough
def test_an_item_is_handed_back_on_evict_and_at_the_freeze_limit(fleet, host, owner):
    desk = Desk(fleet, host, **owner)
    host.type()
    desk.expect_handed_back("in use by its owner")


@pytest.mark.thorough
def test_an_item_is_handed_back_when_the_plug_is_pulled(fleet, host):
    desk = Desk(fleet, host)
    host.set_supply("BAT0", type="Battery", status="Discharging")
    desk.expect_handed_back("on battery")

import pytest

from tests.fleet.faults.workload import followers
from tests.fleet.harness import PATIENCE, is_running, wait_until


def test_drain_waits_for_the_running_item_and_the_member_takes_no_more(fleet, hold):
    fleet.start("a", "b")
    work = hold(fleet, 8)
    work.wait_starts(2)

    drain = fleet.start_cli("drain", "a")
    wait_until(lambda: fleet.members()["a"]["cordoned"], "the cordon")
    assert drain.poll() is None
    records = work.finish()

    assert drain.wait(PATIENCE) == 0
    assert [record["member"] for record in records].count("a") == 1
    assert work.repeated() == set()


@pytest.mark.thorough
def test_drain_evicts_at_its_timeout_at_no_charge_and_outlasts_a_restart(fleet, hold):
    fleet.start("a", "b")
    work = hold(fleet, 2, attempts=1)
    (member,) = followers(fleet)
    (evicted,) = (start for start in work.wait_starts(2) if start.member == member.name)

    fleet.cli("drain", member.name, "--timeout", "0.2")

    assert not is_running(evicted.pid)
    member.stop()
    member.start()
    fleet.wait_up(member.name)
    assert fleet.members()[member.name]["cordoned"]
    assert member.name not in {record["member"] for record in work.finish()}

"""What one event costs the leader, counted in Python calls, must not grow with the fleet or the backlog."""

import sys

from meshd.member import events as slot
from tests.unit.leader.rig import Rig


def calls_in(action):
    calls = []
    sys.setprofile(lambda _frame, event, _arg: event == "call" and calls.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)


def crowded(members, jobs):
    rig = Rig({f"m{number}": 1 for number in range(members)})
    for _ in range(jobs):
        rig.submit(count=1000)
    # The first result of a job also fills caches.
    rig.finish("m0")
    return rig


def test_a_result_and_a_heartbeat_cost_the_same_in_a_fleet_ten_times_the_size():
    def cost(rig):
        rig.members["m1"].holdings.changed = True
        return calls_in(lambda: rig.finish("m0")), calls_in(lambda: rig.send("m1", slot.Tick()))

    for small, large in zip(cost(crowded(20, 40)), cost(crowded(200, 400)), strict=True):
        assert 0 < large < 1.2 * small


def test_retries_that_wait_for_a_full_member_are_passed_over_in_one_step():
    def cost(jobs):
        rig = Rig({"free": 1, "full": 1})
        rig.submit(members=["full"])
        for _ in range(jobs):
            rig.submit()
            rig.finish("free", ok=False)
        calls = calls_in(rig.submit)
        assert rig.running("free") == [(jobs + 2, 0)]
        rig.finish("full")
        assert rig.running("full") == [(2, 0)]
        return calls

    assert cost(200) < 1.2 * cost(20)

"""What one event costs the leader, counted in Python calls, must not grow with the fleet or the backlog."""

import random
import sys

import pytest

from meshd.base.tuning import uncollected
from meshd.member.core import events as slot
from meshd_protocol.limits import GIB
from tests.unit.leader.rig import Rig


def calls_in(action):
    calls = []
    # Otherwise the finalizers of other tests' garbage could be counted.
    with uncollected():
        sys.setprofile(lambda _frame, event, _arg: event == "call" and calls.append(None))
        try:
            action()
        finally:
            sys.setprofile(None)
    return len(calls)


def growth(cost, small, large):
    """The first run of each size builds schemas and fills caches, unless another test happened to."""
    before, after = ([cost(size) for _ in range(2)][-1] for size in (small, large))
    return after / before


def crowded(members, jobs):
    rig = Rig({f"m{number}": 1 for number in range(members)})
    for _ in range(jobs):
        rig.submit(count=1000)
    # The first result of a job also fills caches.
    rig.finish("m0")
    return rig


def test_a_result_costs_the_same_in_a_fleet_ten_times_the_size():
    def cost(members):
        rig = crowded(members, 2 * members)
        return calls_in(lambda: rig.finish("m0"))

    assert 0 < growth(cost, 20, 200) < 1.2


def test_a_heartbeat_costs_the_same_in_a_fleet_ten_times_the_size():
    def cost(members):
        rig = crowded(members, 2 * members)
        rig.members["m1"].holdings.changed = True
        return calls_in(lambda: rig.send("m1", slot.Tick()))

    assert 0 < growth(cost, 20, 200) < 1.2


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

    assert growth(cost, 20, 200) < 1.2


def test_jobs_that_each_ask_for_another_size_cost_what_a_few_sizes_do():
    def cost(jobs):
        rig, chance = Rig({"a": 8, "b": 8}), random.Random(0)
        for _ in range(jobs):
            rig.submit(needs={"memory": chance.randrange(GIB, 4 * GIB)})
        return calls_in(lambda: [rig.finish("a") for _ in range(10)])

    assert growth(cost, 150, 1500) < 1.5


@pytest.mark.parametrize("kind", ["path", "start"])
def test_jobs_that_a_member_has_each_refused_cost_what_a_few_do(kind):
    def cost(jobs):
        rig = Rig({})
        for name in ("lacking", "slow"):
            rig.join(name, allow_adhoc=True)
        rig.submit(members=["slow"])
        for number in range(jobs):
            last = rig.submit(command=["tool", str(number)])
            rig.refuse("lacking", kind, f"no /data/{number}")
        calls = calls_in(lambda: rig.finish("slow"))
        rig.ask("cordon", member="slow")
        assert f"no /data/{jobs - 1};" in rig.status(last).reason
        return calls

    assert growth(cost, 40, 400) < 1.2


def test_a_lease_of_the_leaders_own_member_costs_the_journal_the_same_on_a_large_machine():
    def journalled(cpus):
        rig = Rig({"head": cpus})
        rig.submit(count=10**6)
        rig.finish("head")
        hosted = rig.leader.state.ledger.members["head"].hosting
        assert [each.id for each in hosted] == list(rig.runs)
        return len(rig.journal[-1].data)

    assert journalled(100) < 1.1 * journalled(2)


def test_a_page_plans_only_a_few_batches_when_they_are_large():
    def planned(size):
        rig = Rig({"a": 1})
        job = rig.submit(count=300)
        for _ in range(300):
            rig.finish("a", body=bytes(size))
        return len(rig.ask("results", job=job).sources)

    assert (planned(0), planned(400_000)) == (256, 12)

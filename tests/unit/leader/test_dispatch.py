"""Which job and which member come first, and how much a lease holds."""

from collections import Counter

import pytest

from meshd_protocol.limits import GIB
from tests.unit.leader.rig import Rig


@pytest.mark.parametrize(
    ("fields", "slots"),
    [
        ({}, 4),
        ({"needs": {"cpus": 2}}, 2),
        ({"needs": {"cpus": 0.1}}, 40),
        ({"needs": {"memory": 3 * GIB}}, 2),
        ({"max_parallel": 3}, 3),
        ({"count": 1}, 1),
    ],
)
def test_a_member_is_filled_as_far_as_needs_and_caps_allow(fields, slots):
    rig = Rig({"a": 4})
    job = rig.submit(**{"count": 10**9} | fields)
    assert rig.running("a") == [(job, item) for item in range(slots)]
    assert rig.status(job).running == slots


@pytest.mark.parametrize(
    ("waiting", "order"),
    [
        pytest.param([{}, {}, {}], [0, 1, 2], id="oldest first"),
        pytest.param([{"priority": -1}, {}, {"priority": 1}], [2, 1, 0], id="higher priority first"),
        pytest.param([{"needs": {"cpus": 64}, "priority": 9}, {}], [1], id="an impossible job blocks none"),
    ],
)
def test_waiting_jobs_start_in_order(waiting, order):
    rig = Rig({})
    jobs = [rig.submit(**fields) for fields in waiting]
    rig.join("a")
    assert [rig.finish("a").job for _ in order] == [jobs[at] for at in order]
    assert not rig.runs


def test_a_higher_priority_takes_a_slot_from_a_stream_of_short_items():
    rig = Rig({"a": 1})
    bulk = rig.submit(count=10**6)
    rig.finish("a", item_seconds=0.001)
    urgent = rig.submit(priority=1)
    assert [rig.finish("a", item_seconds=0.001).job for _ in range(4)] == [bulk, bulk, urgent, bulk]


def test_users_share_evenly_however_many_jobs_each_has():
    rig = Rig({})
    for user in ("ann", "ann", "ann", "bob"):
        rig.submit(count=1000, user=user)
    rig.join("a", 4)
    ran = Counter()
    for _ in range(100):
        rig.advance(0.25)
        ran[rig.finish("a").job] += 1
    assert ran.keys() == {1, 4}
    assert abs(ran[1] - ran[4]) <= 4


@pytest.mark.parametrize("large", [{"cpus": 4}, {"memory": 8 * GIB}], ids=["cpus", "memory"])
def test_a_stream_of_small_items_cannot_starve_a_large_request(large):
    rig = Rig({"a": 4})
    small = rig.submit(count=1000, needs={"memory": GIB})
    job = rig.submit(needs=large, priority=1)
    rig.finish("a")
    assert "reserved a" in rig.ask("explain", job=job)["reason"]
    assert [rig.finish("a").job for _ in range(4)] == [small, small, small, job]
    assert len(rig.running("a")) == 4


def test_a_large_request_gets_its_turn_against_another_users_small_items():
    rig = Rig({"a": 4})
    rig.submit(count=1000, user="ann")
    rig.advance(5)
    job = rig.submit(needs={"cpus": 4}, user="bob")
    ran = []
    for _ in range(5):
        rig.advance(1)
        ran.append(rig.finish("a").job)
    assert ran[-1] == job


def test_a_reservation_holds_one_member_and_ends_with_its_job():
    rig = Rig({"a": 2, "b": 2})
    rig.submit(count=1000)
    job = rig.submit(needs={"cpus": 2}, priority=1)
    rig.finish("a")
    rig.finish("b")
    assert (len(rig.running("a")), len(rig.running("b"))) == (1, 2)
    rig.ask("cancel", job=job)
    assert len(rig.running("a")) == 2


def test_a_job_that_no_member_can_meet_says_what_is_short_and_waits_for_one():
    rig = Rig({"a": 4})
    job = rig.submit(needs={"cpus": 64})
    status = rig.status(job)
    assert (status.state, status.reason) == ("waiting", "no member can run it (a: cpus 64: it has 4)")
    rig.join("b", 64)
    assert rig.running("b") == [(job, 0)]


def test_the_best_scored_member_is_served_first():
    rig = Rig({"a": 1})
    rig.join("b", labels={"ssd": "yes"})
    job = rig.submit(prefer={"ssd": "yes"})
    assert (rig.running("a"), rig.running("b")) == ([], [(job, 0)])


def test_leases_grow_from_the_floor_to_each_members_own_rate():
    rig = Rig({"fast": 1, "slow": 1})
    rig.submit(count=10**9)
    for name, seconds, size in (("fast", 2**-10, 256), ("slow", 2**-6, 16)):
        sizes = [len(rig.finish(name, item_seconds=seconds).items) for _ in range(8)]
        assert (sizes[0], sizes[-1]) == (1, size)
        assert sizes == sorted(sizes)


@pytest.mark.parametrize(("item_seconds", "held"), [(0.001, 2), (1, 1)])
def test_a_second_lease_waits_behind_short_items_only(item_seconds, held):
    rig = Rig({"a": 1})
    rig.submit(count=10**6)
    rig.finish("a", item_seconds=item_seconds)
    assert len(rig.members["a"].holdings.listed()) == held


@pytest.mark.parametrize(
    ("item_seconds", "sizes"), [(0.02, [1, 1, 1, 1]), (2**-10, [1, 8, 30, 30]), (2**-18, [1, 64, 2097, 7864])]
)
def test_a_busy_member_gets_work_only_when_none_is_idle_and_then_the_floor(item_seconds, sizes):
    rig = Rig({"a": 1, "b": 1})
    rig.sense("b", busy="cpu psi 0.40")
    rig.submit(count=10**6)
    assert not rig.running("b")
    rig.ask("cordon", member="a")
    assert [len(rig.finish("b", item_seconds=item_seconds).items) for _ in sizes] == sizes
    assert len(rig.members["b"].holdings.listed()) == 1


def test_picks_are_published_at_the_start_and_when_eligibility_changes():
    rig = Rig({"a": 1, "b": 1})
    rig.submit(count=100)
    rig.finish("a")
    rig.advance(5)
    rig.ask("cordon", member="b")
    assert [[each.reason for each in message.picks] for message in rig.picks] == [
        [None, None],
        [None, "cordoned"],
    ]

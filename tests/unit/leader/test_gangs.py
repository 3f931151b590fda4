"""A gang starts whole, ends whole, and is charged only for its own failures."""

import pytest

from tests.unit.leader.rig import Rig

THREE = {"a": 1, "b": 1, "c": 1}


def parts(rig):
    return {name: (each.lease.part.rank, each.attempt) for name, each in rig.runs.values() if each.lease.part}


def test_every_part_has_a_member_of_its_own_and_knows_its_peers():
    rig = Rig({"a": 4, "b": 4, "c": 4})
    job = rig.submit(gang=3)
    assert parts(rig) == {"a": (0, 1), "b": (1, 1), "c": (2, 1)}
    peers = [(name, grant.lease.claim.port) for name, grant in rig.runs.values()]
    assert all([(each.member, each.port) for each in grant.peers] == peers for _, grant in rig.runs.values())
    assert rig.status(job).running == 1


def test_no_part_starts_until_every_member_holds_its_claim():
    rig = Rig(THREE)
    rig.silent.add("c")
    rig.submit(gang=3)
    rig.advance(1)
    assert not rig.runs
    rig.silent.clear()
    rig.advance(3)
    assert len(rig.runs) == 3


def test_the_item_succeeds_only_when_its_last_part_has():
    rig = Rig(THREE)
    job = rig.submit(gang=3)
    rig.finish("a")
    rig.finish("c")
    rig.elect()
    rig.advance(2)
    assert (rig.status(job).succeeded, rig.stops, list(parts(rig))) == (0, set(), ["b"])
    rig.finish("b")
    assert (rig.status(job).state, rig.status(job).by_member) == ("done", {"a": 1})


def test_a_failed_part_stops_the_rest_and_costs_one_attempt_however_many_fail():
    rig = Rig(THREE)
    job = rig.submit(gang=3, attempts=2)
    rig.finish("b", ok=False)
    rig.finish("a", ok=False)
    assert list(parts(rig)) == ["c"]
    rig.obey_stops()
    assert {attempt for _, attempt in parts(rig).values()} == {2}
    assert parts(rig)["b"][0] == 2
    rig.finish("a", ok=False)
    rig.obey_stops()
    assert (rig.status(job).state, rig.runs) == ("done-with-failures", {})


@pytest.mark.parametrize("fate", ["lost", "evicted", "drained"])
def test_a_part_that_fails_because_its_peer_has_gone_costs_nothing(fate):
    rig = Rig(THREE | {"d": 1})
    job = rig.submit(gang=3, attempts=1)
    if fate == "lost":
        rig.silent.add("b")
        rig.runs = {lease: each for lease, each in rig.runs.items() if each[0] != "b"}
    elif fate == "drained":
        rig.ask("drain", member="b", timeout=0)
    else:
        rig.pause("b")
    rig.finish("a", ok=False)
    rig.obey_stops()
    rig.advance(6)
    assert rig.status(job).state == "running"
    assert {name: attempt for name, (_, attempt) in parts(rig).items()} == {"a": 1, "c": 1, "d": 1}
    assert {grant.start for _, grant in rig.runs.values()} == {2}


def test_a_new_leader_leaves_a_whole_gang_alone_and_mends_a_broken_one():
    rig = Rig(THREE | {"d": 1})
    rig.submit(gang=3, attempts=1)
    before = set(rig.runs)
    rig.elect()
    rig.advance(2)
    assert (set(rig.runs), rig.stops) == (before, set())
    rig.silent.add("c")
    rig.runs = {lease: each for lease, each in rig.runs.items() if each[0] != "c"}
    rig.elect()
    rig.advance(6)
    rig.obey_stops()
    assert sorted(parts(rig)) == ["a", "b", "d"]


def test_two_gangs_that_each_need_most_of_the_fleet_both_run():
    rig = Rig(THREE)
    blocker = rig.submit(members=["b"])
    first, second = rig.submit(gang=2, members=["a", "b"]), rig.submit(gang=3)
    rig.advance(10)
    assert [grant.lease.job for _, grant in rig.runs.values()] == [blocker]
    while rig.runs:
        rig.finish(next(iter(rig.runs.values()))[0])
    assert (rig.status(first).state, rig.status(second).state) == ("done", "done")


def test_max_parallel_counts_gangs_and_not_their_parts():
    rig = Rig({"a": 4, "b": 4})
    rig.submit(gang=2, count=9, max_parallel=3)
    assert len(rig.runs) == 6


def test_a_gang_larger_than_the_fleet_says_so_at_once():
    rig = Rig(THREE)
    rig.ask("cordon", member="c")
    assert (
        rig.status(rig.submit(gang=3)).reason == "the gang needs 3 members, and 2 are eligible (c: cordoned)"
    )


def test_a_gang_takes_a_busy_member_only_when_the_idle_ones_are_too_few():
    rig = Rig(THREE)
    rig.sense("a", busy="typing")
    rig.submit(gang=2)
    assert sorted(parts(rig)) == ["b", "c"]
    rig.submit(gang=3)
    rig.finish("b")
    rig.finish("c")
    assert sorted(parts(rig)) == ["a", "b", "c"]


def test_a_tpu_slice_is_all_the_hosts_of_one_slice_with_worker_0_first():
    rig = Rig({"a": 1, "b": 1, "c": 1})
    chips = [{"backend": "tpu", "index": at} for at in range(4)]

    def host(name, slice_name, worker):
        rig.probe(name, chips, {"tpu-type": "v4-16", "tpu-slice": slice_name, "tpu-worker": worker})

    host("a", "east", "0")
    host("b", "west", "1")
    job = rig.submit(gang="v4-16")
    assert rig.status(job).reason.startswith("a v4-16 slice needs all 2 hosts of one slice")
    rig.sense("b", busy="typing")
    host("c", "west", "0")
    assert parts(rig) == {"c": (0, 1), "b": (1, 1)}
    assert len(rig.claims("b")[0]) == 4

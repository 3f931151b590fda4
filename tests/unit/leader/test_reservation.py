"""A large request starts, whatever stream of small items it is behind."""

import pytest

from tests.unit.leader.rig import Rig


def churn(rig, until, rounds=200, spare=()):
    """Finishes each member's oldest item in turn, a second apart. Returns the seconds that it took."""
    start = rig.now
    for _ in range(rounds):
        for name in rig.members:
            if rig.status(until).running:
                return rig.now - start
            rig.advance(1)
            going = [at for at, each in enumerate(rig.grants(name)) if each.lease.job not in (until, *spare)]
            if going:
                rig.finish(name, which=going[0])
    pytest.fail("it never started")


@pytest.mark.parametrize("large", [{"needs": {"cpus": 4}}, {"gang": 2}, {"gang": 2, "needs": {"cpus": 4}}])
def test_a_large_job_starts_behind_the_same_users_older_endless_job(large):
    rig = Rig({"a": 4, "b": 4})
    small = rig.submit(count=10**9)
    job = rig.submit(**large)
    assert churn(rig, job) < 15
    rig.ask("cancel", job=job)
    rig.obey_stops()
    assert rig.status(small).running == 8


def test_it_starts_behind_a_stream_of_older_one_item_jobs():
    rig = Rig({"a": 4})
    for _ in range(100):
        rig.submit()
    assert churn(rig, rig.submit(needs={"cpus": 4})) < 10


def test_it_does_not_wait_for_a_long_item_of_its_own_size_while_small_ones_turn_over():
    rig = Rig({"a": 8})
    long = rig.submit(needs={"cpus": 4})
    rig.submit(count=10**9)
    assert churn(rig, rig.submit(needs={"cpus": 4}), spare=[long]) < 15


def test_a_job_that_is_no_larger_keeps_its_place_in_the_queue():
    rig = Rig({"a": 2})
    first = rig.submit(count=20)
    job = rig.submit(needs={"memory": "1G"})
    churn(rig, job)
    assert rig.status(first).queued == 0


def test_a_higher_priority_is_not_held_up():
    rig = Rig({"a": 2})
    urgent = rig.submit(count=30, priority=1)
    churn(rig, rig.submit(needs={"cpus": 2}))
    assert rig.status(urgent).state == "done"


def test_a_reservation_moves_on_from_a_member_that_does_not_drain():
    rig = Rig({"a": 2, "b": 2})
    endless = rig.submit(members=["a"])
    rig.submit(count=10**9)
    job = rig.submit(needs={"cpus": 2})
    assert "reserved a" in rig.ask("explain", job=job)["reason"]
    churn(rig, job, spare=[endless])
    assert rig.running("b") == [(job, 0)]


def test_nothing_is_held_for_a_job_that_a_replica_shuts_out():
    rig = Rig({"a": 4})
    rig.submit(replicas=1)
    rig.submit(needs={"cpus": 4}, priority=1)
    rig.advance(10)
    assert rig.status(rig.submit(count=100)).running == 3


def test_nothing_is_held_for_a_model_whose_ports_are_all_with_replicas():
    rig = Rig({})
    rig.join("a", 2, engines=["llama.cpp"], ports=(20000, 20000))
    rig.submit(model={"engine": "llama.cpp", "layers": 1, "layer_bytes": 1, "cpu_offload": True}, replicas=2)
    rig.advance(10)
    assert rig.status(rig.submit()).running == 1


def test_second_leases_do_not_keep_a_reserved_member_full():
    rig = Rig({"a": 2})
    rig.submit(count=10**9)
    job = rig.submit(needs={"cpus": 2})
    for _ in range(20):
        rig.advance(0.5)
        if rig.finish("a", item_seconds=0.001).job == job:
            return
    pytest.fail("it never started")

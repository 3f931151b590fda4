"""Who yields to whom, and that it comes to rest."""

import pytest

from meshd.member.core import events as slot
from tests.unit.leader.rig import Rig
from tests.unit.leader.test_people import CARDS, jobs_on, lab, logged
from tests.unit.leader.test_services import LLAMA, with_cards


def settle(rig, seconds):
    for _ in range(seconds):
        rig.advance(1)
        rig.obey_stops(started=1)


@pytest.mark.parametrize(
    ("fields", "yields"),
    [
        ({"preemptible": True}, True),
        ({"checkpoint": True}, True),
        ({"checkpoint": True, "preemptible": False}, False),
        ({}, False),
    ],
    ids=str,
)
def test_only_a_preemptible_item_yields_to_a_higher_priority_and_it_loses_no_attempt(fields, yields):
    rig = Rig({"a": 2})
    low = rig.submit(count=2, **fields)
    high = rig.submit(priority=1)
    settle(rig, 10)
    assert jobs_on(rig) == [low, high if yields else low]
    if yields:
        rig.finish("a", which=1)
        assert [(each.attempt, each.start) for each in rig.grants("a")] == [(1, 1), (1, 2)]


def test_a_slow_stop_costs_no_second_item():
    rig = Rig({"a": 4})
    rig.submit(count=4, preemptible=True)
    rig.submit(priority=1)
    rig.advance(30)
    assert len(rig.stops) == 1


def test_nothing_is_evicted_unless_it_makes_room():
    rig = Rig({"a": 2})
    rig.submit()
    rig.submit(preemptible=True)
    rig.submit(priority=1, needs={"cpus": 2})
    settle(rig, 30)
    assert not rig.stops


def test_a_job_that_waits_for_a_device_evicts_only_its_holder():
    rig = Rig({"a": 4})
    rig.probe("a", CARDS[:1])
    rig.submit(needs={"gpus": 1}, preemptible=True)
    rig.advance(1)
    plain, high = rig.submit(count=2, preemptible=True), rig.submit(needs={"gpus": 1}, priority=1)
    settle(rig, 10)
    assert (jobs_on(rig), len(rig.stops)) == ([plain, plain, high], 1)


@pytest.mark.parametrize("fields", [{"needs": {"cpus": 2}}, {"gang": 2}], ids=str)
def test_several_items_yield_to_a_large_one(fields):
    rig = Rig({"a": 2, "b": 2})
    rig.submit(count=4, preemptible=True)
    high = rig.submit(priority=1, **fields)
    settle(rig, 10)
    assert (rig.status(high).running, len(rig.stops)) == (1, 2)


def test_a_person_far_below_their_share_gets_part_of_it_and_then_nothing_more_moves():
    rig = lab({"a": 8})
    first = rig.submit(count=20, preemptible=True, by="ann")
    second = rig.submit(count=20, preemptible=True, by="bob")
    settle(rig, 600)
    assert jobs_on(rig) == [first] * 5 + [second] * 3
    assert [each["user"] for each in logged(rig, "item preempted")] == ["ann"] * 3


def test_one_slot_changes_hands_only_after_long_use():
    rig = lab({"a": 1})
    first = rig.submit(preemptible=True, by="ann")
    second = rig.submit(preemptible=True, by="bob")
    settle(rig, 60)
    assert jobs_on(rig) == [first]
    rig.leader.state.queue._backlog._use["ann"].average = 300
    settle(rig, 300)
    assert (jobs_on(rig), len(rig.stops)) == ([second], 1)


def test_nothing_is_evicted_for_a_person_at_their_limit():
    rig = lab({"a": 4}, max_cpus=1, max_priority=5)
    rig.submit(count=4, preemptible=True, by="bob")
    rig.submit(count=4, priority=5, by="ann")
    settle(rig, 30)
    assert len(rig.stops) == 1


def test_an_item_runs_twice_as_long_after_each_eviction():
    rig, waits = Rig({"a": 1}), []
    rig.submit(preemptible=True)
    for _ in range(5):
        high, began = rig.submit(priority=1), rig.now
        while jobs_on(rig) != [high]:
            settle(rig, 1)
        waits.append(rig.now - began)
        rig.finish("a")
    assert all(least <= wait <= least + 1 for least, wait in zip((1, 2, 4, 8, 16), waits, strict=True))


def idle_model(rig, **fields):
    job = rig.submit(model=LLAMA, idle_after=60, **fields)
    for grant in rig.grants("a"):
        rig.send("a", slot.Progress(grant.lease.id, ready=True))
        settle(rig, 70)
        assert jobs_on(rig) == [job]
        rig.send("a", slot.Progress(grant.lease.id, idle=True))
    settle(rig, 2)
    assert (jobs_on(rig), rig.ask("endpoints", job=job)["idle"]) == ([], True)
    return job


@pytest.mark.parametrize(
    ("fields", "yields"),
    [({"preemptible": True}, True), ({"preemptible": True, "priority": 1}, False), ({}, False)],
    ids=str,
)
def test_a_called_model_takes_its_card_back_from_preemptible_work_of_its_own_priority(fields, yields):
    rig = with_cards(16)
    model = idle_model(rig)
    training = rig.submit(count=5, needs={"gpus": 1}, **fields)
    rig.elect()
    settle(rig, 30)
    assert jobs_on(rig) == [training]
    rig.ask("services", wake=[model])
    settle(rig, 2)
    assert jobs_on(rig) == [model if yields else training]


def test_a_model_that_is_never_placed_for_its_caller_falls_idle_again():
    rig = with_cards(16)
    model = idle_model(rig)
    rig.submit(needs={"gpus": 1})
    rig.ask("services", wake=[model])
    settle(rig, 50)
    assert not rig.ask("endpoints", job=model)["idle"]
    settle(rig, 20)
    assert rig.ask("endpoints", job=model)["idle"]


def test_a_model_of_a_higher_priority_evicts_on_every_member_that_it_needs():
    rig = with_cards(6, 6, rpc=True)
    rig.submit(count=2, needs={"gpus": 1}, preemptible=True)
    model = rig.submit(model=LLAMA | {"distributed": True}, priority=1)
    settle(rig, 10)
    assert (rig.status(model).running, len(rig.stops)) == (1, 2)

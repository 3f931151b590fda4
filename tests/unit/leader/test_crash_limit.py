"""Telling an item that kills machines from a machine that comes and goes."""

from itertools import count

from meshd.member.core import events as slot
from meshd_protocol.ranges import NOTHING
from meshd_protocol.results import ResultBatch
from tests.unit.leader.rig import Rig

_STARTS = count(2)


def lose(rig, name):
    rig.silent.add(name)
    rig.advance(6)
    assert not rig.leader.state.ledger.members[name].up


def kill_and_restart(rig, name):
    lose(rig, name)
    rig.join(name, start=next(_STARTS))
    rig.advance(1)


def holder(rig):
    (name,) = (name for name in rig.members if name not in rig.silent and rig.running(name))
    return name


def test_a_link_that_keeps_dropping_never_fails_the_item_that_runs_on_behind_it():
    rig = Rig({"a": 1})
    job = rig.submit()
    lease = rig.grants("a")[0].lease.id
    for _ in range(20):
        lose(rig, "a")
        rig.silent.clear()
        rig.advance(2)
        rig.elect()
        rig.advance(2)

    assert rig.finish("a").id == lease
    assert rig.status(job).state == "done"


def test_an_item_that_three_machines_die_under_fails_and_names_them():
    rig = Rig(dict.fromkeys("abcd", 1))
    job = rig.submit()
    for _ in range(3):
        assert rig.status(job).state == "running"
        lose(rig, holder(rig))

    assert rig.status(job).state == "done-with-failures"


def test_laptops_that_fall_asleep_under_a_long_item_do_not_fail_it():
    rig = Rig(dict.fromkeys("abcde", 1))
    job = rig.submit()
    for _ in range(4):
        rig.advance(130)
        lose(rig, holder(rig))

    rig.finish(holder(rig))
    assert rig.status(job).state == "done"


def test_an_item_that_keeps_killing_its_only_machine_fails_in_the_end():
    rig = Rig({"a": 1})
    job = rig.submit()
    for _ in range(9):
        assert rig.status(job).state == "running"
        kill_and_restart(rig, "a")

    assert rig.status(job).state == "done-with-failures"


def test_an_item_that_saves_progress_between_deaths_is_never_given_up():
    rig = Rig({"a": 1})
    job = rig.submit(checkpoint=True)
    for _ in range(20):
        lease = rig.grants("a")[0].lease
        fields = {"job": job, "token": lease.token, "lease": lease.id, "member": "a", "attempt": 1}
        saved = ResultBatch(**fields, items=NOTHING, saving=lease.items, seconds=0)
        rig.send("a", slot.Progress(lease.id, (saved,)))
        kill_and_restart(rig, "a")

    rig.finish("a")
    assert rig.status(job).state == "done"

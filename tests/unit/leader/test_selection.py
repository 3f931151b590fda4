"""Shapes: what is kept incrementally has to equal a selection made from nothing."""

import random

import pytest

from meshd.leader.scheduler.picks import picks_for
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.limits import GIB
from meshd_protocol.units import format_size
from tests.unit.leader.rig import Rig

JOBS = [
    {},
    {"program": "q"},
    {"command": ["one"]},
    {"command": ["two"]},
    {"needs": {"cpus": 2}},
    {"needs": {"gpus": 1}},
    {"members": ["a", "b"]},
    {"gang": 2},
]


@pytest.mark.parametrize("seed", range(4))
def test_every_jobs_eligible_members_are_those_of_its_picks(seed):
    chance, rig = random.Random(seed), Rig({})
    for cpus, name in enumerate("abcd", 1):
        rig.join(name, cpus, allow_adhoc=True)
    for _ in range(80):
        name = chance.choice("abcd")
        match chance.randrange(7):
            case 0 | 1:
                rig.submit(count=3, **chance.choice(JOBS))
            case 2:
                rig.ask(chance.choice(["cordon", "uncordon", "uncordon"]), member=name)
            case 3:
                rig.sense(name, busy=chance.choice([None, "typing"]))
            case 4:
                rig.probe(name, [{"backend": "cuda", "healthy": chance.random() < 0.7}])
            case 5 if rig.grants(name):
                rig.refuse(name, chance.choice(["path", "start"]), "no")
            case 6 if rig.grants(name):
                rig.finish(name)
        rig.obey_stops()
        rig.advance(chance.choice([0, 0, 1]))
        state = rig.leader.state
        for job in state.jobs.values():
            assert job.eligible == {
                each.member for each in picks_for(state, job.document, job.refusals) if each.eligible
            }


def test_rounded_requests_for_memory_keep_their_members_and_their_words():
    rig, chance = Rig({}), random.Random(0)
    sizes = {rig.submit(needs={"memory": size}): size for size in chance.sample(range(GIB, 2 * GIB), 150)}
    members = sorted(chance.sample(sorted(sizes.values()), 5))
    for name, size in zip("edcba", reversed(members), strict=True):
        rig.join(name, memory=size)
        for job in rig.leader.state.jobs.values():
            assert job.eligible == {
                each.member
                for each in picks_for(rig.leader.state, job.document, job.refusals)
                if each.eligible
            }
    assert len(rig.leader.state.eligibility.classes) < 80
    while rig.runs:
        rig.finish(next(iter(rig.runs.values()))[0])
    for job, size in sizes.items():
        status = rig.status(job)
        assert (status.state == "done") == (size <= members[-1])
        assert status.state == "done" or f"memory {format_size(size)}: it has" in status.reason


def test_one_users_broken_command_bars_no_other_command_of_the_same_shape():
    rig = Rig({})
    rig.join("a", allow_adhoc=True)
    rig.join("b", allow_adhoc=True)
    broken = rig.submit(command=["broken"], count=9)
    other = rig.submit(command=["sound"], count=9)
    rig.refuse("a", "start", "not found")
    assert rig.running("a") == [(other, 0)]
    assert "failed there" in rig.reasons(broken)["a"]
    assert rig.reasons(rig.submit(command=["broken"]))["a"] is None


def test_an_older_member_gets_no_job_that_uses_a_field_it_lacks():
    rig = Rig({})
    rig.join("old", 4, job_fields=[name for name in KNOWN_FIELDS if name != "replicas"])
    plain, _ = rig.submit(), rig.submit(replicas=1)
    assert rig.running("old") == [(plain, 0)]


def test_a_large_fleet_serves_the_preferred_member_first_and_fills_every_slot():
    rig = Rig({f"m{at}": 8 for at in range(40)})
    rig.join("z", 8, labels={"ssd": "yes"})
    job = rig.submit(prefer={"ssd": "yes"})
    assert rig.running("z") == [(job, 0)]
    rig.submit(count=10**6)
    rig.advance(0.01)
    assert len(rig.runs) == 41 * 8


def test_leases_lengthen_as_the_fleet_fills_so_the_leader_hears_no_more_often():
    def lease_seconds(cpus):
        rig = Rig({"a": cpus})
        rig.submit(count=10**9)
        rig.advance(0.01)
        for _ in range(6):
            grant = rig.finish("a", item_seconds=0.01, which=-1)
        return len(grant.items) * 0.01

    assert lease_seconds(1) == 0.25
    assert lease_seconds(500) >= 1

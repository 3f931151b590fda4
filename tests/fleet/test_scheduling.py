"""Where and when items run."""

import pytest

from tests.fleet.harness import is_running, wait_until
from tests.fleet.programs import shell


def members_of(records):
    return {record["member"] for record in records}


@pytest.mark.parametrize(
    ("choice", "member"),
    [
        ({"members": ["strict"]}, "strict"),
        ({"needs": {"labels": {"room": "lab2"}}}, "slow"),
        ({"needs": {"cpus": 2}}, "strict"),
        ({"members": ["fast", "slow"], "avoid": {"room": "lab1"}}, "slow"),
    ],
)
def test_items_run_only_where_the_job_allows(team, choice, member):
    assert members_of(team.run(program="greet", count=12, **choice)) == {member}


def test_higher_priority_goes_first(team, gate, tmp_path):
    team.submit(**gate.job, members=["fast"])
    gate.wait_for()
    order = tmp_path / "order"
    jobs = [
        team.submit(**shell(f'echo {n} >> "$0"', order), priority=n, members=["fast"]) for n in (0, 9, -1, 5)
    ]
    gate.open()
    for job in jobs:
        team.wait(job)
    assert order.read_text().split() == ["9", "5", "0", "-1"]


@pytest.mark.parametrize(
    ("cpus", "memory_share", "at_once"), [(1, 0, 2), (2, 0, 1), (0.5, 0, 4), (0.5, 0.4, 2)]
)
def test_a_member_runs_as_many_items_as_its_cpus_and_memory_hold(team, gate, cpus, memory_share, at_once):
    needs = {"cpus": cpus, "memory": int(team.members()["strict"]["memory"] * memory_share)}
    job = team.submit(**gate.job, count=6, needs=needs, members=["strict"])
    gate.wait_for(at_once)
    assert team.api("explain", job=job)["reason"] == "every eligible member is full"
    assert team.status(job).items() >= {"state": "running", "running": at_once, "queued": 6 - at_once}.items()
    assert len(gate.started()) == at_once
    gate.open()
    assert team.wait(job)["succeeded"] == 6


def test_max_parallel_holds_over_the_whole_fleet(team, tmp_path):
    records = team.run(
        **shell('mkdir "$0" && sleep 0.02 && rmdir "$0"', tmp_path / "lock"),
        count=10,
        max_parallel=1,
        attempts=1,
    )
    assert [each["ok"] for each in records] == [True] * 10


@pytest.mark.parametrize(
    ("document", "short"),
    [
        ({"program": "greet", "needs": {"cpus": 64}}, "cpus 64"),
        ({"program": "greet", "needs": {"memory": "900TiB"}}, "memory"),
        ({"program": "unheard-of"}, "unheard-of does not run there"),
    ],
)
def test_a_job_that_fits_nowhere_says_so_at_once_and_blocks_nobody(team, document, short):
    reply = team.api("submit", **document, priority=100)
    assert short in reply["reason"]
    assert team.run(program="square", inputs=[3])[0]["value"] == 9
    assert team.status(reply["job"])["state"] == "waiting"


@pytest.mark.parametrize(
    "document",
    [{"command": ["true"]}, {"function": "math:sqrt"}, {"program": "square", "env": {"PYTHONPATH": "/tmp"}}],
)
def test_ad_hoc_work_is_refused_unless_the_member_allows_it(team, document):
    refused = team.api("submit", **document, members=["strict"])
    assert "allow_adhoc" in refused["reason"]
    assert members_of(team.run(**document, count=10)) <= {"fast", "slow"}
    assert team.status(refused["job"]).items() >= {"state": "waiting", "succeeded": 0}.items()


def test_a_member_on_a_shared_bus_refuses_ad_hoc_work_by_default(fleet):
    del fleet.config["allow_adhoc"]
    fleet.start("plain")
    assert "allow_adhoc" in fleet.api("submit", command=["true"])["reason"]


def test_cancelling_ends_the_running_items_and_starts_no_more(team, gate):
    job = team.submit(**gate.job, count=100)
    pids = gate.wait_for(4)
    team.api("cancel", job=job)
    assert team.wait(job).items() >= {"state": "cancelled", "succeeded": 0, "running": 0}.items()
    wait_until(lambda: not any(map(is_running, pids)), "the items to end")
    assert len(gate.started()) == 4


def test_finished_items_are_recorded_while_a_slow_one_holds_up_their_batch(team, gate, tmp_path):
    script = '[ {} = 150 ] && exec "$@"; echo {} >> "$0"'
    job = team.submit(**shell(script, tmp_path / "ran", *gate.command), count=400, members=["fast"])
    gate.wait_for()
    finished = len((tmp_path / "ran").read_text().split())
    wait_until(lambda: team.status(job)["succeeded"] == finished, "the items before the slow one")

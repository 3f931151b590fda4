"""A broken member or a poisonous item harms only itself."""

import pytest


def test_a_member_that_fails_everything_is_marked_and_the_job_is_done(fleet):
    for name, command in {"a": ["sleep", "0.02"], "b": ["sleep", "0.02"], "broken": ["false"]}.items():
        fleet.add(name, programs={"p": {"command": command}})
    fleet.wait_up("a", "b", "broken")

    job = fleet.submit(program="p", count=60, attempts=2)

    status = fleet.wait(job)
    assert (status["state"], status["succeeded"]) == ("done", 60)
    assert {name for name, member in fleet.members().items() if member["failed"]} == {"broken"}
    reasons = {pick["member"]: pick["reason"] for pick in fleet.api("explain", job=job)["picks"]}
    assert reasons["broken"].startswith("p failed there")


@pytest.mark.thorough
def test_items_that_fail_everywhere_are_retried_elsewhere_and_mark_nobody(fleet):
    fleet.start("a", "b")
    tries = fleet.folder / "tries"

    script = f"echo $MESHD_INDEX $MESHD_MEMBER >> {tries}; false"
    records = fleet.run(command=["sh", "-c", script], count=6, attempts=2)

    assert [(record["ok"], record["attempt"]) for record in records] == [(False, 2)] * 6
    assert sorted(tries.read_text().splitlines()) == [f"{i} {name}" for i in range(6) for name in "ab"]
    assert not any(member["failed"] for member in fleet.members().values())


def test_an_item_that_kills_its_runner_fails_alone(fleet):
    fleet.start("a")

    records = fleet.run(command=["sh", "-c", "[ {} != 25 ] || kill -9 $PPID"], count=50, attempts=2)

    outcomes = [(record["ok"], record["attempt"]) for record in records]
    assert outcomes == [(False, 2) if index == 25 else (True, 1) for index in range(50)]


@pytest.mark.thorough
def test_an_item_that_kills_its_member_fails_at_the_third_and_the_rest_finish(fleet):
    daemons = fleet.start("a", "b", "c", "d")
    for daemon in daemons:
        (fleet.folder / f"{daemon.name}.pid").write_text(str(daemon.pid))

    script = '[ {} != 7 ] || { kill -9 "$(cat "$MESHD_MEMBER.pid")"; sleep 600; }'
    records = fleet.run(command=["sh", "-c", script], count=20, cwd=str(fleet.folder))

    assert [record["ok"] for record in records] == [index != 7 for index in range(20)]
    assert "3 members as each was lost" in records[7]["error"]
    assert sum(daemon.running for daemon in daemons) == 1

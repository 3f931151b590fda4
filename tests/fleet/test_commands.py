"""The commands, against a running fleet."""

import json
import os
import signal

import pytest

from tests.fleet.harness import PATIENCE, is_running, wait_until
from tests.fleet.programs import WORKLOADS


def test_submit_wait_results_status_and_jobs_follow_one_job(team):
    job = int(team.cli("submit", "--program", "greet", "--array", "1-3", "--name", "hi").text)
    team.cli("wait", job)
    assert team.cli("results", job).text == "hello 1\nhello 2\nhello 3\n"
    status = team.cli("status", job, "--json").json()
    counts = {"total": 3, "succeeded": 3, "failed": 0, "running": 0, "queued": 0}
    assert status.items() >= {"id": job, "state": "done", "name": "hi", **counts}.items()
    assert sum(status["by_member"].values()) == 3
    assert status in team.cli("jobs", "--json").json()


def test_run_prints_in_item_order_whatever_the_order_of_finishing(team):
    script = "[ {} = 0 ] && until [ -e 3 ]; do sleep 0.02; done; touch {}; echo {}"
    assert team.cli("run", "--count", 4, "--", "sh", "-c", script).text == "0\n1\n2\n3\n"


def test_run_prints_the_successes_and_exits_1_when_an_item_fails(team):
    script = "[ {} = 1 ] && { echo broken >&2; exit 5; }; echo {}"
    ran = team.cli("run", "--count", 3, "--attempts", 1, "--", "sh", "-c", script, code=1)
    assert ran.text == "0\n2\n"
    assert "broken" in ran.stderr


def test_results_can_show_only_the_failures_as_records(team):
    job = team.submit(command=["test", "{}", "!=", "2"], count=4, attempts=1)
    team.cli("wait", job, code=1)
    (record,) = team.cli("results", job, "--failed", "--json", code=None).json_lines()
    assert record.items() >= {"index": 2, "ok": False, "exit_code": 1}.items()


@pytest.mark.parametrize(
    ("option", "data", "placeholders"),
    [
        ("--each-line", b"a b\nc", []),
        ("--from-json", b'[{"x": "a b"}, {"x": "c"}]', ["{x}"]),
        ("--from-csv", b'x,y\n"a b",1\nc,2\n', ["{x}"]),
    ],
    ids=["lines", "json", "csv"],
)
def test_inputs_come_from_standard_input(team, option, data, placeholders):
    assert team.cli("run", option, "-", "--", "printf", "[%s]", *placeholders, stdin=data).text == "[a b][c]"


@pytest.mark.parametrize(("program", "printed"), [("say", "to a b\n"), ("greet", "hello a b to\n")])
def test_a_line_is_appended_to_a_members_command_that_has_no_place_for_it(team, program, printed):
    assert team.cli("run", "--each-line", "-", "--program", program, "--", "to", stdin=b"a b").text == printed


def test_a_function_is_imported_from_the_callers_directory_and_prints_json_lines(team):
    ran = team.cli(
        "run", "--function", "scaled:scale", "--setup", '{"factor": 3}', "--count", 3, cwd=WORKLOADS
    )
    assert ran.json_lines() == [[0], [3], [6]]


def test_a_job_file_can_be_planned_and_then_submitted(team, tmp_path):
    path = tmp_path / "job.toml"
    path.write_text('program = "square"\ninputs = [4]\n[needs]\ncpus = 2\n')
    picks = team.cli("plan", path, "--json").json()["picks"]
    assert [pick["member"] for pick in picks if pick["eligible"]] == ["strict"]
    (record,) = team.records(int(team.cli("submit", "--file", path).text))
    assert (record["member"], record["value"]) == ("strict", 16)


def test_the_member_list_is_a_fleet_file(team, tmp_path):
    listed = team.cli("members", "--json")
    assert [each["name"] for each in listed.json()] == ["fast", "slow", "strict"]
    assert sum(each["leader"] for each in listed.json()) == 1
    (tmp_path / "fleet.json").write_bytes(listed.stdout)
    (tmp_path / "job.json").write_text(json.dumps({"command": ["true"]}))
    plan = team.cli("plan", "job.json", "--fleet", "fleet.json", cwd=tmp_path, env={"NATS_URL": None})
    assert "pick system strict rejected: true does not run there" in plan.text


def test_a_cordoned_member_takes_no_work_until_it_is_uncordoned(team):
    team.cli("cordon", "slow")
    try:
        job = team.submit(program="greet", members=["slow"])
        assert "pick system slow rejected: cordoned" in team.cli("explain", job).text
        assert team.status(job)["state"] == "waiting"
    finally:
        team.cli("uncordon", "slow")
    assert team.wait(job)["state"] == "done"


def test_wait_times_out_with_124_and_cancel_ends_the_job(team):
    submitted = team.cli("submit", "--program", "greet", "--cpus", 64)
    assert "cpus 64" in submitted.stderr
    job = int(submitted.text)
    team.cli("wait", job, "--timeout", "0.2", code=124)
    team.cli("cancel", job)
    assert team.wait(job)["state"] == "cancelled"


def test_ctrl_c_cancels_the_job_on_the_fleet(team, gate):
    run = team.start_cli("run", "--", *gate.command)
    (pid,) = gate.wait_for()
    job = team.only_job()
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE) == 130
    assert team.wait(job)["state"] == "cancelled"
    wait_until(lambda: not is_running(pid), "the item to end")


def test_a_reader_that_leaves_early_ends_run_quietly(team):
    run = team.start_cli("run", "--count", 10**6, "--", "seq", 5000)
    assert run.stdout.readline() == b"1\n"
    run.stdout.close()
    run.wait(PATIENCE)
    assert b"Traceback" not in run.stderr.read()
    job = team.only_job()
    assert team.wait(job)["state"] == "cancelled"


def test_binary_output_larger_than_a_message_arrives_intact(team, tmp_path):
    blobs = [os.urandom(size) for size in (3_000_000, 0, 900_000, 10, 1_100_000)]
    for index, blob in enumerate(blobs):
        (tmp_path / str(index)).write_bytes(blob)
    intact = team.cli("run", "--count", len(blobs), "--", "cat", "{}", cwd=tmp_path).stdout == b"".join(blobs)
    assert intact

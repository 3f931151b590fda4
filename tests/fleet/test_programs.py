"""Commands, functions and resident programs, named and ad hoc."""

import base64
import sys

import pytest

from tests.fleet.harness import is_running, wait_until
from tests.fleet.programs import function, shell


def column(records, field):
    return [record.get(field) for record in records]


def test_a_named_command_gets_its_input_and_the_jobs_arguments(team):
    records = team.run(program="greet", args=["and", "#{index}"], inputs=["Ada", "two words"])
    assert column(records, "stdout") == ["hello Ada and #0\n", "hello two words and #1\n"]
    assert column(records, "input") == ["Ada", "two words"]


def test_placeholders_are_filled_inside_one_argument_and_never_by_a_shell(team):
    command = ["printf", "[%s]", "<{name}>", "{index}", "{{}}", "${HOME}"]
    (record,) = team.run(command=command, inputs=[{"name": "$(echo no) 'a b'"}])
    assert record["stdout"] == "[<$(echo no) 'a b'>][0][{}][${HOME}]"


def test_an_array_keeps_its_own_indexes(team):
    records = team.run(program="square", array="1-3,10-14:2")
    assert {each["index"]: each["value"] for each in records} == {n: n * n for n in (1, 2, 3, 10, 12, 14)}


@pytest.mark.parametrize("items", [{"count": 0}, {"inputs": []}])
def test_a_job_of_no_items_is_done(team, items):
    assert team.wait(team.submit(program="square", **items))["state"] == "done"


def test_a_command_sees_a_clean_environment_and_the_jobs_directory(team, tmp_path):
    job = team.submit(**shell("env"), inputs=["in"], env={"EXTRA": "1"}, cwd=str(tmp_path), members=["slow"])
    seen = dict(line.split("=", 1) for line in team.records(job)[0]["stdout"].splitlines())
    item = {"MESHD_INDEX": "0", "MESHD_INPUT": "in", "MESHD_ATTEMPT": "1", "MESHD_START": "1"}
    wanted = {"MESHD_JOB": str(job), "MESHD_MEMBER": "slow", "EXTRA": "1", "PWD": str(tmp_path), **item}
    assert {name: seen.get(name) for name in wanted} == wanted
    assert "DAEMON_SECRET" not in seen


def test_an_ad_hoc_function_returns_values_of_every_plain_kind(team):
    values = [None, True, -1, 2**70, 0.5, "é", [1, [2]], {"a": {"b": None}}]
    assert column(team.run(**function("calls:same"), inputs=values), "value") == values


def test_what_a_function_prints_does_not_disturb_its_results(team):
    assert column(team.run(**function("calls:chatty"), count=5), "value") == [0, 1, 2, 3, 4]


def test_a_function_runs_under_an_interpreter_that_has_no_meshd(team, tmp_path):
    assert team.spawn(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare").wait() == 0
    (tmp_path / "where.py").write_text("import sys\ndef prefix(_): return sys.prefix\n")
    records = team.run(function="where:prefix", cwd=str(tmp_path), python=str(tmp_path / "bare/bin/python"))
    assert column(records, "value") == [str(tmp_path / "bare")]


def test_an_edited_function_is_not_served_from_a_warm_runner(team, tmp_path):
    for version in ("first", "the second"):
        (tmp_path / "edited.py").write_text(f"def version(_): return {version!r}\n")
        (record,) = team.run(function="edited:version", cwd=str(tmp_path), members=["fast"])
        assert record["value"] == version


@pytest.mark.parametrize("program", [{"program": "scale"}, function("scaled:scale")], ids=["named", "ad hoc"])
def test_setup_runs_once_in_a_runner_and_never_leaks_into_the_next_job(team, program):
    for factor in (2, 10):
        records = team.run(**program, setup={"factor": factor}, count=30, members=["fast"])
        assert column(records, "value") == [[n * factor] for n in range(30)]


def test_a_resident_program_is_started_once_and_given_its_setup(team):
    values = column(team.run(program="add", setup=100, count=50, members=["fast"]), "value")
    assert column(values, "sum") == list(range(100, 150))
    assert len(set(column(values, "pid"))) == 1


def test_a_resident_programs_error_or_exit_fails_only_that_item(team):
    records = team.run(program="add", inputs=[1, "text", 2, "exit", 3], attempts=1, members=["fast"])
    assert column(records, "ok") == [True, False, True, False, True]
    assert records[1]["error"] == "not a number"
    assert "exit code 9" in records[3]["error"]


def test_an_exception_fails_only_its_item_and_keeps_the_traceback(team):
    job = team.submit(**function("calls:refuse_three"), count=6)
    (failure,) = (each for each in team.records(job) if not each["ok"])
    assert (failure["index"], failure["error"]) == (3, "ValueError: three is not welcome")
    assert "in refuse_three" in failure["stderr"]
    assert team.status(job).items() >= {"state": "done-with-failures", "succeeded": 5, "failed": 1}.items()


def test_an_item_that_kills_its_runner_costs_its_neighbours_no_attempt(team):
    records = team.run(**function("calls:die_on_seven"), count=200, attempts=1)
    assert column(records, "ok") == [n != 7 for n in range(200)]


@pytest.mark.parametrize(("attempts", "ok"), [(2, False), (3, True)])
def test_an_item_is_tried_as_often_as_its_job_allows(team, tmp_path, attempts, ok):
    script = 'echo $MESHD_ATTEMPT >> "$0"; echo oops >&2; [ $MESHD_ATTEMPT = 3 ] || exit 7'
    (record,) = team.run(**shell(script, tmp_path / "tries"), attempts=attempts, members=["fast"])
    assert (tmp_path / "tries").read_text().split() == ["1", "2", "3"][:attempts]
    wanted = {"ok": ok, "attempt": attempts, "exit_code": 0 if ok else 7, "stderr": "oops\n"}
    assert record.items() >= wanted.items()


def test_a_timeout_ends_a_command_and_its_children_even_if_they_ignore_term(team):
    script = "trap '' TERM; sleep 600 & echo $!; wait"
    (record,) = team.run(**shell(script), timeout=3, grace=0.2, attempts=1)
    assert not record["ok"]
    assert "timed out" in record["error"]
    wait_until(lambda: not is_running(int(record["stdout"])), "the item's child to end")


def test_a_timeout_ends_only_the_call_that_overran(team):
    records = team.run(**function("calls:nap"), inputs=[0, 0, 600, 0], timeout="3s", attempts=1)
    assert column(records, "ok") == [True, True, False, True]
    assert "timed out" in records[2]["error"]


@pytest.mark.parametrize(
    ("program", "cause"),
    [({"command": ["no-such-command"]}, "command not found"), (function("absent:f"), "ModuleNotFoundError")],
)
def test_a_program_that_starts_nowhere_fails_the_job_with_the_cause(team, program, cause):
    status = team.wait(team.submit(**program, count=1000))
    assert status["state"] == "failed"
    assert cause in status["reason"]


@pytest.mark.parametrize(("kept", "outputs"), [("failures", [None, "1\n"]), ("none", [None, None])])
def test_a_job_can_keep_less_output_and_still_count_every_item(team, kept, outputs):
    job = team.submit(**shell("echo {}; exit {}"), count=2, attempts=1, results=kept)
    by_index = {each["index"]: each.get("stdout") or None for each in team.records(job)}
    assert [by_index.get(0), by_index.get(1)] == outputs
    assert team.status(job).items() >= {"succeeded": 1, "failed": 1}.items()


def test_output_that_is_not_text_comes_as_base64(team):
    (record,) = team.run(command=["printf", r"\377\000\376"])
    assert base64.b64decode(record["stdout_base64"]) == b"\xff\0\xfe"
    assert "stdout" not in record

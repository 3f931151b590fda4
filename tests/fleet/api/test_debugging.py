"""Logs, an item's runs, whole records and retries, over JSON on real daemons."""

import json

import pytest

from tests.fleet.harness import wait_until
from tests.fleet.programs import shell

FLAKY = 'echo "out $MESHD_ATTEMPT"; echo "err $MESHD_ATTEMPT" >&2; [ $MESHD_ATTEMPT = 2 ] || exit 3'


def logs(fleet, job, **request):
    entries, page = [], {"cursor": None, "more": True}
    while page["more"]:
        page = fleet.api("logs", job=job, **request | {"cursor": page["cursor"]})
        entries += page["entries"]
    return entries


def printed(entries, stream="stdout"):
    return "".join(each[stream] for each in entries)


def refusal(fleet, verb, **request):
    error = wait_until(lambda: fleet.ask(verb, request), "an answer")["error"]
    return f"{error['code']}: {error['message']}"


def test_each_attempt_of_an_item_can_be_read_after_it_has_succeeded(team):
    job = team.submit(**shell(FLAKY, "{name}"), inputs=[{"name": "a b"}], cwd="/tmp")
    assert team.wait(job)["state"] == "done"

    (first,) = logs(team, job, index=0, attempt=1)
    assert (first["stdout"], first["stderr"], first["error"]) == ("out 1\n", "err 1\n", "exit code 3")
    assert printed(logs(team, job, index=0), "stderr") == "err 2\n"
    assert printed(logs(team, job)) == "out 1\nout 2\n"
    item = team.api("status", job=job, index=0)
    assert (item["state"], item["input"]) == ("succeeded", {"name": "a b"})
    assert [(run["attempt"], run["ending"], run["exit_code"]) for run in item["runs"]] == [
        (1, "failed", 3),
        (2, "succeeded", 0),
    ]
    for run in item["runs"]:
        assert (run["arguments"], run["directory"]) == (["sh", "-c", FLAKY, "a b"], "/tmp")
        assert (run["member"] in team.daemons, run["peak_memory"] > 0) == (True, True)
    assert "has had no attempt 3; its latest is 2" in refusal(team, "logs", job=job, index=0, attempt=3)
    assert "has no item 1" in refusal(team, "status", job=job, index=1)
    assert refusal(team, "logs", job=job, cursor="é").startswith("invalid: cursor")


@pytest.mark.parametrize("which", [{"index": 4}, {}], ids=["item", "job"])
def test_a_follower_sees_output_while_the_item_runs_and_every_byte_once(team, gate, which):
    job = team.submit(**shell('echo early; "$@"; echo late', "sh", *gate.command), array="4")
    page = team.api("logs", job=job, wait=2, **which)
    while not page["entries"]:
        page = team.api("logs", job=job, cursor=page["cursor"], wait=2, **which)
    assert (printed(page["entries"]), page["final"]) == ("early\n", False)
    (run,) = team.api("status", job=job, index=4)["runs"]
    assert (run["ending"], run["arguments"][:2]) == ("running", ["sh", "-c"])

    gate.open()
    rest = []
    while not page["final"]:
        page = team.api("logs", job=job, cursor=page["cursor"], wait=2, **which)
        rest += page["entries"]
    assert printed(rest) == "4\nlate\n"


def test_what_a_cancelled_item_had_printed_is_kept(team, gate):
    job = team.submit(**shell('echo so far; "$@"', "sh", *gate.command))
    gate.wait_for()
    team.api("cancel", job=job)
    team.wait(job)

    assert printed(logs(team, job, index=0)) == "so far\n"
    item = team.api("status", job=job, index=0)
    assert (item["state"], [run["ending"] for run in item["runs"]]) == ("unfinished", ["stopped"])


def test_the_logs_of_a_gang_name_each_rank(team):
    job = team.submit(**shell("echo rank $MESHD_RANK"), gang=2)
    team.wait(job)

    assert {(each["rank"], each["stdout"]) for each in logs(team, job)} == {(0, "rank 0\n"), (1, "rank 1\n")}
    assert printed(logs(team, job, index=0, rank=1)) == "rank 1\n"
    assert sorted(run["rank"] for run in team.api("status", job=job, index=0)["runs"]) == [0, 1]


def test_a_retry_gives_every_result_whole_after_the_old_job_is_forgotten(team):
    script = 'case $0 in big) seq 200000;; bad) echo "$FIXED"; [ "$FIXED" ];; *) echo "$0";; esac'
    # The last input is long enough to put them all in the object store.
    first = team.submit(**shell(script, "{}"), inputs=["big", "bad", "x" * 5000], attempts=1)
    old = team.records(first)

    answer = team.api("retry", job=first, options={"env": {"FIXED": "yes"}, "idempotency_key": "again"})
    assert team.api("retry", job=first, options={"idempotency_key": "again"})["job"] == answer["job"]
    team.api("forget", job=first)

    new = team.records(job := answer["job"])
    assert (answer["items"], new[0], new[1]["stdout"], new[2]) == (1, old[0], "yes\n", old[2])
    assert (new[0]["partial"], new[0]["truncated"]) == (True, True)
    text, offset, whole = "", 0, "".join(f"{n}\n" for n in range(1, 200_001))
    while offset is not None:
        piece = team.api("record", job=job, index=0, offset=offset)
        text, offset = text + piece["text"], piece["next"]
    assert (json.loads(text)["stdout"], "truncated" in json.loads(text)) == (whole, False)
    assert printed(logs(team, job, index=0)) == whole
    assert team.cli("results", job).text == f"{whole}yes\n{'x' * 5000}\n"
    assert team.api("retry", job=job) == {
        "job": job,
        "state": "done",
        "reason": None,
        "items": 0,
        "stages": {},
    }


def test_a_repeated_retry_is_one_job_while_that_is_open(team):
    job = team.submit(command=["true"], members=["absent"])
    assert refusal(team, "retry", job=job).startswith("not_final")
    team.api("cancel", job=job)

    first, repeat, other = (team.api("retry", job=job, options=each) for each in ({}, {}, {"attempts": 9}))

    assert first["job"] == repeat["job"] != other["job"]
    assert "there is no job 999999" in refusal(team, "submit", command=["true"], after=[999_999])

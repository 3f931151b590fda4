"""What items print, and what is known of each run."""

import sys

import pytest

from meshd import Client
from meshd.runner.channel import KEPT_BYTES
from meshd_protocol.limits import MIB
from tests.fleet.harness import wait_until
from tests.fleet.programs import function, shell
from tests.fleet.slots.reading import entries, owner, printed, runs

EVERY_BYTE = "import os; os.write(1, bytes(range(256))); os.write(2, bytes(range(255, -1, -1)))"


def test_every_byte_value_comes_back_from_both_streams(solo):
    job = solo.submit(command=[sys.executable, "-c", EVERY_BYTE])
    solo.wait(job)
    assert solo.cli("results", job).stdout == bytes(range(256))
    assert bytes(range(255, -1, -1)) in solo.cli("logs", job, 0).stdout


def test_a_failed_attempts_stderr_can_be_read_after_the_item_has_succeeded(solo):
    job = solo.submit(**shell('echo "try $MESHD_ATTEMPT" >&2; [ $MESHD_ATTEMPT = 2 ]'), results="failures")
    assert solo.wait(job)["state"] == "done"
    assert [printed(solo, job, "stderr", index=0, attempt=n) for n in (1, 2)] == ["try 1\n", ""]


@pytest.mark.parametrize(
    "program", [function("noisy:tells"), {"program": "noisy"}], ids=["function", "resident"]
)
def test_what_a_program_prints_is_the_log_of_the_item_that_printed_it(solo, program):
    job = solo.submit(**program, count=300, max_parallel=1)
    assert [(each["value"], "stdout" in each) for each in solo.records(job)] == [
        (n, False) for n in range(300)
    ]
    logs = {each["index"]: (each["stdout"].strip(), each["stderr"]) for each in entries(solo, job)}
    assert logs.pop(0)[0] == ("setting up\nout 0" if "function" in program else "out 0")
    assert logs == {n: (f"out {n}", f"err {n}\n") for n in range(1, 300)}


def test_a_resident_may_print_any_amount_before_it_reads_a_long_input(solo):
    (record,) = solo.run(program="noisy", args=["at length"], setup="x" * 200_000)
    assert record["ok"]


def test_a_function_that_wraps_and_redirects_its_output_gets_it_plain(solo, tmp_path):
    solo.run(**function("noisy:redirects"), inputs=[str(tmp_path / "log")])
    assert (tmp_path / "log").read_text() == "for the file\n"


def test_an_evicted_run_is_not_believed_costs_no_attempt_and_leaves_its_output(solo, tmp_path):
    kinds = [function("noisy:lingers"), {"program": "noisy"}]
    jobs = [solo.submit(**kind, inputs=[str(tmp_path)], attempts=1) for kind in kinds]
    for job in jobs:
        wait_until(lambda job=job: "from C" in printed(solo, job, "stderr"), "live output")
    owner(solo, "pause")
    try:
        wait_until(lambda: all(solo.status(job)["running"] == 0 for job in jobs), "the evictions")
        (tmp_path / "open").touch()
    finally:
        owner(solo, "resume")
    for job in jobs:
        assert [each["value"] for each in solo.records(job)] == ["done"]
        assert [each["ending"] for each in runs(solo, job)] == ["evicted", "succeeded"]
        assert "working\nwrapping up\n" in printed(solo, job, "stdout", index=0)


def test_a_stopped_command_leaves_the_end_of_its_output_and_says_how_much_is_missing(solo):
    job = solo.submit(**shell(f"yes | head -c {2 * KEPT_BYTES}; echo last; echo ready >&2; exec sleep 600"))
    wait_until(lambda: printed(solo, job, "stderr"), "live output")
    solo.api("cancel", job=job)
    solo.wait(job)
    logs = entries(solo, job)
    assert sum(each.get("skipped", 0) for each in logs) == KEPT_BYTES + 5
    assert "".join(each.get("stdout", "") for each in logs) == ("y\n" * KEPT_BYTES + "last\n")[-KEPT_BYTES:]


def test_each_run_has_its_own_arguments_directory_and_peak_memory(solo, tmp_path):
    script = "b'x' * ({} << 20)"
    job = solo.submit(
        command=[sys.executable, "-c", script], inputs=[200, 0], cwd=str(tmp_path), max_parallel=1
    )
    solo.wait(job)
    (large,), (small,) = runs(solo, job, 0), runs(solo, job, 1)
    assert (large["arguments"][2], large["directory"]) == ("b'x' * (200 << 20)", str(tmp_path))
    assert small["peak_memory"] < 200 * MIB <= large["peak_memory"]


def test_an_item_that_is_killed_for_its_memory_leaves_what_it_had_printed(solo):
    hog = "import time; print('allocating', flush=True); held = b'x' * (200 << 20); time.sleep(600)"
    (record,) = solo.run(command=[sys.executable, "-c", hog], needs={"memory": "64MiB"}, attempts=1)
    assert record["stdout"] == "allocating\n"
    assert "needs.memory" in record["error"]


def test_a_value_far_over_the_limit_fails_only_its_own_item(solo):
    small, large = solo.run(**function("calls:zeros"), inputs=[0, 600 * MIB], attempts=1)
    assert (small["ok"], large["ok"]) == (True, False)
    assert "cannot be stored" in large["error"]


def test_a_runner_that_dies_while_it_packs_a_value_is_charged_for_it(solo):
    (record,) = solo.run(**function("calls:fatal_to_pack"), attempts=2)
    assert (record["attempt"], record["error"]) == (2, "its runner died: exit code 3")


def test_values_that_turn_large_within_a_lease_all_arrive_once(solo):
    with Client(solo.url) as client:
        sizes = [0] * 20_000 + [400_000] * 50 + [0] * 20_000
        job = client.submit(**function("calls:zeros"), inputs=sizes, max_parallel=1)
        assert [(len(each["value"]), each["attempt"]) for each in job.results()] == [(n, 1) for n in sizes]


def test_a_crash_in_a_batched_call_is_laid_on_one_input(solo):
    records = solo.run(**function("noisy:crashes_on_five"), count=12, batch=4, attempts=1)
    assert [each["ok"] for each in records] == [n != 5 for n in range(12)]
    assert records[5]["stderr"] == "last words\n"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"batch": 2}, "batch goes with a function"), ({"needs": {"paths": ["/no/such"]}}, "/no/such")],
)
def test_what_a_member_cannot_start_is_named(solo, fields, cause):
    job = solo.submit(program="echo", **fields)
    wait_until(lambda: cause in (solo.status(job)["reason"] or ""), f"the job to name {cause}")
    assert solo.status(job)["succeeded"] == 0

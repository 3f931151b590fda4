"""Pipelines: `after_each`, `gather`, and a retry that goes through every stage."""

import random
import subprocess
from contextlib import ExitStack

import pytest

from meshd import MeshdError
from tests.fleet.conftest import PATIENT
from tests.fleet.faults.proxy import BlackHoleProxy
from tests.fleet.files.trees import contents, plant
from tests.fleet.harness import wait_until

SAMPLES, SAMPLE_BYTES = 200, 200_000
SCRIPTS = {
    "trim.sh": b'#!/bin/sh\n! grep -q ^BAD "data/$1.fq" && tail -c +11 "data/$1.fq" > trimmed\n',
    "align.sh": b'#!/bin/sh\n{ echo "$1"; tr a-m n-z < trimmed; } > aligned\n',
    "count.sh": b'#!/bin/sh\nsha256sum < aligned > "$1.sum"\n',
}


@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_three_stages_with_a_bad_sample_give_a_serial_runs_files_after_one_retry(make_fleet, tmp_path):
    chance, names = random.Random(1), [f"s{n}" for n in range(SAMPLES)]
    data = {f"data/{name}.fq": chance.randbytes(SAMPLE_BYTES) for name in names}
    rows = "\n".join(["sample", *names]).encode()
    project = plant(tmp_path / "project", SCRIPTS | data | {"data/s7.fq": b"BAD", "samples.csv": rows})
    fleet = make_fleet(timings=PATIENT)

    def meshd(*args, **options):
        return fleet.cli(*args, cwd=project, **options)

    with ExitStack() as stack:
        fleet.start("head")
        fleet.api("cordon", member="head")
        link = stack.enter_context(BlackHoleProxy(fleet.bus.port))
        fleet.start("a", "b", "c", bus={"servers": [link.url]})
        first = "--from-csv", "samples.csv", "--send", "data/{sample}.fq", "--attempts", "1"
        trim = int(
            meshd(
                "submit", "--name", "trim", *first, "--members", "a,b,c", "--", "./trim.sh", "{sample}"
            ).text
        )
        fleet.api("hold", job=trim)
        align = int(
            meshd("submit", "--name", "align", "--after-each", "trim", "--", "./align.sh", "{sample}").text
        )
        meshd("submit", "--name", "count", "--after-each", "align", "--", "./count.sh", "{sample}")
        meshd("submit", "--name", "merge", "--gather", "count", "--shell", "cat */*.sum | sort > all")
        fleet.api("release", job=trim)
        wait_until(lambda: fleet.status(align)["succeeded"], "the second stage")
        assert fleet.status(trim)["queued"]
        fleet.wait(align, timeout=300)
        assert "cancelled" in meshd("wait", "merge", code=1).stderr
        assert (meshd("status", "count", "--json").json()["succeeded"]) == SAMPLES - 1
        plant(project, {"data/s7.fq": data["data/s7.fq"]})
        assert "sent again: data/s7.fq" in meshd("retry", "trim").stderr
        meshd("wait", "merge")
        assert SAMPLES * SAMPLE_BYTES < sum(link.downstream) < 1.2 * SAMPLES * SAMPLE_BYTES
        print(f"members were sent {sum(link.downstream) / SAMPLES / SAMPLE_BYTES:.3f} times the data")
    meshd("fetch", "count", "out/{sample}")
    meshd("fetch", "merge", "out", "--flat")

    serial = plant(tmp_path / "serial", SCRIPTS | data)
    steps = "for s; do ./trim.sh $s; ./align.sh $s; ./count.sh $s; mkdir -p out/$s; mv $s.sum out/$s; done"
    subprocess.run(
        ["sh", "-c", f"{steps}; cat out/*/*.sum | sort > out/all", "sh", *names], cwd=serial, check=True
    )
    assert contents(project / "out") == contents(serial / "out")


def stage(client, script, **fields):
    return client.submit(command=[script], shell=True, attempts=1, **fields)


def outputs(job):
    return [each["stdout"].strip() if each["ok"] else each["error"] for each in job.results()]


def test_a_stage_has_the_items_the_inputs_and_the_files_of_the_one_before(client, tmp_path):
    plant(tmp_path, {"note": b"sent", "own/5": b"five", "own/9": b"nine"})
    first = stage(client, "echo made {} > note; touch -d @1700000000.5 old", array="5,9", scratch=True)
    second = stage(
        client, "cat note own/*; date -r old +' %s.%1N'", after_each=first, send=["note", "own/{}"]
    )
    assert outputs(second) == ["made 5\nfive 1700000000.5", "made 9\nnine 1700000000.5"]
    long_inputs = [f"{n}" * 3000 for n in range(3)]
    assert (
        outputs(stage(client, "echo {}", after_each=stage(client, "true", inputs=long_inputs))) == long_inputs
    )


def test_stages_on_a_shared_disk_run_in_the_callers_folder(client, tmp_path):
    first = stage(client, "echo {} > {}.txt", inputs=["x", "y"], name="first")
    assert outputs(stage(client, "cat {}.txt", after_each="first")) == ["x", "y"]
    with pytest.raises(MeshdError, match="keeps no files"):
        stage(client, "true", gather=first)


def test_a_retry_of_the_last_stage_starts_at_the_one_that_failed(client, tmp_path):
    plant(tmp_path, {"check": b"test $1 != 1"})
    first = stage(client, "echo {} > n", count=3, scratch=True)
    second = stage(client, "sh check {} && cp n m", after_each=first, send=["check"])
    third = stage(client, "cat m", after_each=second, max_failures=0)
    assert outputs(third) == ["0", f"it did not succeed in job {second.id}", "2"]
    assert third.status().state == "done-with-failures"
    plant(tmp_path, {"check": b"true"})
    again = third.retry()
    assert outputs(again) == ["0", "1", "2"]
    assert [each.retry_of for each in client.jobs()[3:]] == [second.id, third.id]
    assert second.retry().id == client.jobs()[3].id
    assert len(client.jobs()) == 5


def test_a_stage_that_still_runs_goes_over_to_the_retry(client, gate):
    first = stage(client, 'test {} = 0 -o "$FIXED" && echo {} > n', count=2, scratch=True)
    second = client.submit(
        command=["sh", "-c", '"$@" >/dev/null; cat n', "sh", *gate.command], after_each=first
    )
    gate.wait_for()
    first.wait()
    with pytest.raises(MeshdError, match=f"job {second.id} takes the files"):
        first.forget()
    first.retry(env={"FIXED": "1"}).wait()
    first.forget()
    gate.open()
    assert outputs(second) == ["0", "1"]


def test_a_cancelled_stage_stops_the_later_ones_and_a_retry_revives_only_those(client, gate):
    first = client.submit(command=gate.command, count=2, scratch=True)
    held_up, unwanted = (
        stage(client, "echo {}", after_each=first, name=name) for name in ("later", "unwanted")
    )
    unwanted.cancel()
    first.cancel()
    assert held_up.wait().reason == f"it comes after job {first.id}, which ended cancelled"
    gate.open()
    first.retry()
    assert outputs(client.job("later")) == ["0", "1"]
    assert client.job("unwanted").id == unwanted.id


def test_any_client_links_stages_and_a_repeated_retry_makes_each_job_once(pair):
    first = pair.submit(
        command=["sh", "-c", 'test "$FIXED" && echo {} > n'], count=2, scratch=True, attempts=1
    )
    second = pair.submit(command=["cat", "n"], after_each=first)
    assert [each["attempt"] for each in pair.records(second)] == [0, 0]
    options = {"env": {"FIXED": "1"}, "idempotency_key": "once"}
    later = pair.api("retry", job=first, options=options)["stages"][str(second)]
    pair.api("retry", job=first, options=options)
    assert [each["stdout"] for each in pair.records(later)] == ["0\n", "1\n"]
    assert len(pair.api("jobs")["jobs"]) == 4
    refused = pair.ask("submit", {"command": ["true"], "after_each": first, "count": 1})
    assert "cannot be combined with count" in refused["error"]["message"]


@pytest.mark.thorough
def test_a_pipeline_outlasts_its_leader(make_fleet):
    fleet = make_fleet()
    fleet.start("a", "b", "c")
    first = fleet.submit(command=["sh", "-c", "sleep 0.05; echo {} > n"], count=60, scratch=True)
    second = fleet.submit(command=["sh", "-c", "expr 1 + $(cat n) > m"], after_each=first)
    merge = fleet.submit(command=["sh", "-c", "cat */m | sort -n"], gather=second)
    wait_until(lambda: fleet.status(second)["succeeded"] > 5, "the second stage")
    fleet.leader().kill()
    assert fleet.records(merge)[0]["stdout"].split() == [str(n + 1) for n in range(60)]


def test_a_function_that_writes_its_own_report_names_no_files_and_ends_no_daemon(client):
    def forge(details):
        import gc

        (batch,) = (each for each in gc.get_objects() if type(each).__name__ == "Batch" and not each.over)
        batch.details[0] = details

    files = {"object": "x", "chunks": 1, "size": 1, "count": 1, "sha256": "0" * 64}
    (record,) = client.submit(function=forge, inputs=[{"files": files}], scratch=True).results()
    assert (record["ok"], "files" in record) == (True, False)
    assert "its runner's report" in client.submit(function=forge, inputs=[{"error": 1}]).wait().reason

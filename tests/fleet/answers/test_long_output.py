"""A command's output comes back whole, by every route, or its item fails."""

import base64
import hashlib
import json
import os
import random
import resource

import psutil
import pytest

from meshd_protocol.limits import MIB
from tests.fleet.faults.streams import stored_messages
from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.slots.reading import entries

pytestmark = pytest.mark.thorough

OBJECTS = "meshd.store.object.any"
# Characters of every length, and some that JSON escapes, so that pieces end inside them.
TEXT = ('aé€😀"\\\0\n' * 200_001).encode()
BINARY = random.Random(0).randbytes(2 * MIB + 1)


def stream_of(record, name):
    return record[name].encode() if name in record else base64.b64decode(record[f"{name}_base64"])


@pytest.mark.parametrize(("stdout", "stderr"), [(TEXT, BINARY), (BINARY, b"short")], ids=["both", "binary"])
def test_long_output_is_whole_for_every_reader(desk, client, tmp_path, stdout, stderr):
    (tmp_path / "1").write_bytes(stdout)
    (tmp_path / "2").write_bytes(stderr)
    job = client.submit(command=["sh", "-c", "[ {} = 0 ] || { cat 1; cat 2 >&2; }"], count=2)
    assert job.wait().state == "done"

    text, offset = "", 0
    while offset is not None:
        piece = desk.api("record", job=job.id, index=1, offset=offset)
        text, offset = text + piece["text"], piece["next"]
    printed = desk.cli("results", job.id, "--json").json_lines()[1]
    for record in (list(job.results())[1], json.loads(text), printed):
        whole = (stream_of(record, "stdout"), stream_of(record, "stderr")) == (stdout, stderr)
        assert (whole, record["ok"], "truncated" in record, "stored" in record) == (True, True, False, False)

    plain = desk.start_cli("results", job.id)
    whole = plain.communicate(timeout=PATIENCE) == (stdout, stderr)
    assert (whole, plain.returncode) == (True, 0)
    for logs in (entries(desk, job.id), entries(desk, job.id, index=1)):
        whole = [b"".join(stream_of(each, name) for each in logs) for name in ("stdout", "stderr")] == [
            stdout,
            stderr,
        ]
        assert (whole, any(each["skipped"] or each["truncated"] for each in logs)) == (True, False)

    page = desk.records(job.id)[1]
    assert (page["partial"], stream_of(page, "stdout")) == (True, stdout[: 32 << 10])


def test_a_failures_cause_is_the_end_of_its_long_stderr(run):
    ran = run("--attempts", 1, "--", "sh", "-c", "seq 500000 >&2; echo the cause >&2; exit 3", code=1)
    assert ran.stderr.startswith("1\n2\n")
    assert "exit code 3: the cause" in ran.stderr


def test_output_past_the_quota_fails_the_item_at_once_and_is_not_stored(desk):
    job = desk.submit(command=["yes"])
    (record,) = desk.records(job)
    assert (record["ok"], record["attempt"], record["truncated"]) == (False, 1, True)
    assert "over the quota of 64 MiB" in record["error"]
    assert "cut short" in desk.cli("results", job, code=1).stderr


@pytest.mark.parametrize("results", ["none", "failures"])
def test_output_that_the_job_does_not_keep_has_no_limit(desk, results):
    assert (
        desk.wait(desk.submit(command=["head", "-c", "70M", "/dev/zero"], results=results))["state"] == "done"
    )


def test_long_outputs_count_toward_the_jobs_quota(desk):
    status = desk.wait(desk.submit(command=["head", "-c", "20M", "/dev/zero"], count=1000, max_parallel=1))
    assert (status["state"], "over the quota" in status["reason"]) == ("failed", True)


def test_no_process_holds_a_long_output_and_forget_frees_it(fleet):
    (daemon,) = fleet.start("a")
    size = 200 * MIB
    child = fleet.start_cli("run", "--", "head", "-c", size, "/dev/zero")
    digest = hashlib.file_digest(child.stdout, "md5").digest()
    _, status, usage = os.wait4(child.pid, 0)
    assert (status, digest) == (0, hashlib.md5(bytes(size)).digest())

    # A child's peak starts from that of the process that forked it.
    assert usage.ru_maxrss * 1024 < max(size, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + MIB)
    for process in (psutil.Process(daemon.pid), *daemon.descendants()):
        with open(f"/proc/{process.pid}/status") as lines:
            assert next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 < size
    fleet.api("forget", job=fleet.only_job())
    wait_until(lambda: stored_messages(fleet, OBJECTS) == 0, "the output to be purged")


def test_a_long_output_waits_for_room_and_is_stored_once(fleet):
    fleet.start("a", bus={"objects_bytes": "8MiB"})
    command = ["head", "-c", "6M", "/dev/zero"]
    first = fleet.wait(fleet.submit(command=command))["id"]
    chunks = stored_messages(fleet, OBJECTS)
    second = fleet.submit(command=command, attempts=1)
    wait_until(
        lambda: "objects stream is full" in str(fleet.members()["a"]["unavailable"]), "the store to fill"
    )

    fleet.api("forget", job=first)

    assert fleet.wait(second)["state"] == "done"
    assert fleet.cli("results", second).stdout == bytes(6 * MIB)
    assert stored_messages(fleet, OBJECTS) <= chunks + 1


def test_an_output_that_the_members_disk_cannot_hold_fails_its_item(fleet):
    (daemon,) = fleet.start("a")
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (3 * MIB, 3 * MIB))
    (record,) = fleet.run(command=["head", "-c", "6M", "/dev/zero"], attempts=1)
    assert (record["ok"], record["truncated"]) == (False, True)
    assert "its stdout cannot be held on the member: File too large" in record["error"]

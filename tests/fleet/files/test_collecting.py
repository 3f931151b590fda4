import base64
import hashlib
import io
import tarfile

import pytest

from meshd import MeshdError
from tests.fleet.files.trees import contents, plant


def shell(client, script, **fields):
    return client.submit(command=["sh", "-c", script], **fields)


def test_items_side_by_side_and_in_turn_collect_only_their_own(client, tmp_path):
    script = "echo {} >> same.out; touch own-{}.out other.log"
    job = shell(client, script, array="10-40:2", collect=["*.out"], results="none")
    assert job.fetch("back") == 32
    assert contents(tmp_path) == {
        f"back/{index}/{name}": data
        for index in range(10, 41, 2)
        for name, data in (("same.out", b"%d\n" % index), (f"own-{index}.out", b""))
    }


def test_a_function_collects_for_each_call(client, tmp_path):
    plant(tmp_path, {"writer.py": b"def write(name):\n    open(name + '.txt', 'w').write(name)\n"})
    client.submit(function="writer:write", inputs=["a", "b", "c"], collect=["*.txt"]).fetch("back")
    assert contents(tmp_path / "back") == {"0/a.txt": b"a", "1/b.txt": b"b", "2/c.txt": b"c"}


@pytest.mark.parametrize("command", [["./go.sh"], ["sh", "go.sh"]])
def test_the_script_of_a_job_that_only_collects_goes_with_it(client, tmp_path, command):
    plant(tmp_path, {"go.sh": b"#!/bin/sh\nls > seen", "private": b""})
    client.submit(command=command, collect=["seen"]).fetch("back")
    assert contents(tmp_path / "back") == {"0/seen": b"go.sh\nseen\n"}


def test_only_the_attempt_that_counts_gives_files(client, tmp_path):
    script = "touch try-$MESHD_ATTEMPT; [ {} = 0 -a $MESHD_ATTEMPT = 2 ]"
    job = shell(client, script, count=2, attempts=2, collect=["try-*"], members=["one"])
    job.fetch("good")
    job.fetch("bad", failed=True)
    assert contents(tmp_path) == {"good/0/try-2": b"", "bad/1/try-2": b""}


def test_a_retry_has_the_earlier_files_after_the_first_job_is_forgotten(client, tmp_path):
    plant(tmp_path, {"go.sh": b"#!/bin/sh\ncat note > out; [ $1 = 0 ]", "note": b"first"})
    first = client.submit(command=["./go.sh", "{}"], count=2, attempts=1, send=["."], collect=["out"])
    assert first.wait().failed == 1
    plant(tmp_path, {"go.sh": b"#!/bin/sh\necho fixed | cat note - > out"})
    second = first.retry(send=["go.sh"])
    first.forget()
    second.fetch("back")
    assert contents(tmp_path / "back") == {"0/out": b"first", "1/out": b"firstfixed\n"}


def test_a_large_file_comes_back_whole_to_any_client(lab, client, tmp_path):
    job = shell(client, "head -c 3000000 /dev/urandom > big; sha256sum < big", collect=["big"])
    job.fetch("back")
    (record,) = lab.records(job.id)
    files = record["files"]
    chunks = (
        lab.api("download", job=job.id, object=files["object"], chunk=n) for n in range(files["chunks"])
    )
    with tarfile.open(fileobj=io.BytesIO(b"".join(base64.b64decode(each["data"]) for each in chunks))) as tar:
        copies = [tar.extractfile("big").read(), (tmp_path / "back/0/big").read_bytes()]
    assert [hashlib.sha256(copy).hexdigest() for copy in copies] == [record["stdout"][:64]] * 2


def test_files_count_toward_the_quota(client):
    (record,) = shell(client, "truncate -s 9M big", collect=["big"], attempts=1).results()
    assert "over the quota of 8 MiB" in record["error"]
    status = shell(client, "truncate -s 3M big", collect=["big"], count=1000, max_parallel=1).wait()
    assert status.state == "failed"
    assert "over the quota" in status.reason


def test_no_link_leads_out_on_either_side(lab, tmp_path):
    outside = plant(tmp_path / "outside", {"secret": b"private"})
    script = (
        f"ln -s {outside}/secret file; ln -s {outside} folder; mkfifo pipe; echo x > real; ln -s real alias"
    )
    job = lab.submit(command=["sh", "-c", script], collect=["*", "folder/*"])
    ran = lab.cli("fetch", job, tmp_path / "back", "--follow")
    assert contents(tmp_path / "back") == {"0/real": b"x\n", "0/alias": b"x\n"}
    assert "'file' is a link that leads outside" in ran.stderr


def test_a_link_in_the_target_folder_is_not_followed(client, tmp_path):
    plant(tmp_path, {"outside/": None, "back/0": "../outside"})
    with pytest.raises(MeshdError, match="item 0 cannot be written"):
        shell(client, "touch file", collect=["file"]).fetch("back")
    assert not contents(tmp_path / "outside")


def test_run_says_when_its_glob_matched_nothing_in_any_item(lab, tmp_path):
    ran = lab.cli("run", "--collect", "reprot", "--output", "back", "touch", "report", cwd=tmp_path)
    assert "no item left a file that --collect matches" in ran.stderr

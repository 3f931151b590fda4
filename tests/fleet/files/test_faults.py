import os
import pwd
import shutil
import tempfile
from pathlib import Path

import pytest

from meshd import Client
from tests.fleet.files.objects import stored
from tests.fleet.files.trees import contents, plant
from tests.fleet.harness import wait_until

# The tests' own interpreter may be in a home folder that no other account can enter.
SYSTEM_PYTHON = "/usr/bin/python3"


@pytest.mark.thorough
def test_files_outlast_their_leader_and_its_scratch_folder_does_not(fleet, tmp_path):
    first, second = fleet.start("first")[0], fleet.start("second")[0]
    assert fleet.leader() is first
    plant(tmp_path, {"data": b"shared", "go": b'#!/bin/sh\npwd > "$1.new"; mv "$1.new" "$1"; sleep 600'})
    send = [tmp_path / "data", tmp_path / "go"]
    with Client(fleet.url) as client:
        done = client.submit(command=["true"], send=send, members=["first"])
        done.wait()
        cut_short = client.submit(command=["./go", tmp_path / "where"], send=send, members=["first"])
        wait_until((tmp_path / "where").exists, "the item to start")
        scratch = Path((tmp_path / "where").read_text().strip())
        first.kill()
        assert scratch.exists()
        assert fleet.leader() is second
        done.forget()
        cut_short.cancel()
        first.start()
        wait_until(lambda: not scratch.exists(), "the next start to remove the scratch folder")
        cut_short.wait()
        again = cut_short.retry(command=["cat", "data"], members=["second"])
        cut_short.forget()
        assert [record["stdout"] for record in again.results()] == ["shared"]
        again.forget()
    wait_until(lambda: not stored(fleet), "the last job's objects to go")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run items as another account")
@pytest.mark.skipif(
    not os.path.exists(SYSTEM_PYTHON) or not all(path.stat().st_mode & 1 for path in Path(__file__).parents),
    reason="another account cannot start a runner",
)
def test_a_privileged_daemon_handles_files_with_the_items_rights(fleet, tmp_path, request):
    scratch = Path(tempfile.mkdtemp())
    request.addfinalizer(lambda: shutil.rmtree(scratch))
    scratch.chmod(0o1777)
    (daemon,) = fleet.start("only", run={"user": "nobody"}, files={"scratch": scratch})
    secret = daemon.state_dir / "member.json"
    scripts = [
        f"stat -c %u . data; echo more >> data; ln -s {secret} link",
        f"stat -c %u data; cd ..; mv work moved; ln -s {secret.parent} work",
    ]
    plant(tmp_path, {"data": b"sent\n"})
    with Client(fleet.url) as client:
        fields = {"function": "subprocess:getoutput", "python": SYSTEM_PYTHON, "send": [tmp_path / "data"]}
        job = client.submit(fields, inputs=scripts, collect=["."])
        job.fetch(tmp_path / "back")
        owners = {uid for record in job.results() for uid in record["value"].split()}
    assert owners == {str(pwd.getpwnam("nobody").pw_uid)}
    assert contents(tmp_path / "back") == {"0/data": b"sent\nmore\n"}
    assert secret.exists()
    daemon.stop()
    assert not contents(scratch)

"""What a restart waits for, and how a service is known to be out of date."""

import os
import shutil
import sys
import threading
from subprocess import PIPE, STDOUT

import pytest

from meshd.base.started import CODE, changed_since_start
from meshd.config.daemon import Config
from meshd.setup.restarts import items_finished
from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.people.lab import Lab


def test_a_restart_waits_only_for_items_that_cannot_checkpoint_and_starts_no_more(sandbox, monkeypatch):
    fleet, said, go = Lab.embedded(sandbox, cpus=4).daemons, [], sandbox.folder / "go"
    monkeypatch.setenv("MESHD_CONTROL_SOCKET", str(sandbox.folder / "control.sock"))
    forever = {"command": ["sleep", "600"]}
    plain = {"command": ["sh", "-c", f"until [ -e {go} ]; do sleep 0.05; done"]}
    jobs = [
        fleet.api("submit", **each)["job"]
        for each in (forever | {"checkpoint": True}, forever | {"replicas": 1}, plain)
    ]
    wait_until(lambda: all(fleet.api("status", job=job)["running"] for job in jobs), "the items")

    def wait():
        with items_finished(Config(), said.append):
            said.append(fleet.api("status", job=jobs[2])["state"])

    (thread := threading.Thread(target=wait, daemon=True)).start()
    wait_until(lambda: fleet.api("members")["members"][0]["unavailable"], "the member to take no work")
    late = fleet.api("submit", command=["true"])["job"]
    assert "before a restart" in wait_until(lambda: fleet.api("status", job=late)["reason"], "a reason")
    go.touch()
    thread.join(PATIENCE)
    assert said[0].startswith(f"waiting for 1 item of job {jobs[2]}, which cannot checkpoint")
    assert said[1:] == ["done"]
    # No restart came.
    wait_until(lambda: fleet.api("status", job=late)["state"] == "done", "the member to take work again")


def test_a_daemon_is_out_of_date_only_once_its_files_differ(sandbox):
    assert changed_since_start(sandbox.folder) == [CODE]
    file = Lab.embedded(sandbox).daemon.config_file
    file.write_text(text := file.read_text())
    assert changed_since_start(sandbox.folder) == []
    file.write_text(f"{text}log_level = 'debug'")
    assert changed_since_start(sandbox.folder) == [str(file)]


def test_someone_with_no_login_is_told_how_to_get_one(sandbox):
    env = {"NATS_SERVER_BIN": None, "PATH": "/nonexistent"}
    (python := sandbox.folder / "bare/bin/python").parent.mkdir(parents=True)
    python.symlink_to(os.path.realpath(sys.executable))
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    if shutil.which("nats-server", path="/usr/sbin"):
        pytest.skip("meshd would find this machine's nats-server")
    for command in (["run", "--", "true"], ["jobs"], ["doctor"]):
        child = sandbox.spawn(python, "-m", "meshd", *command, env=env, stdout=PIPE, stderr=STDOUT)
        printed = child.communicate()[0].decode()
        assert "meshd user add" in printed.partition("install")[0], printed

"""Each promise holds twice: in cgroups where this machine gives them, and with signals alone."""

import json
import os
import pwd
import sys
from pathlib import Path

import psutil
import pytest

from tests.fleet.harness import Fleet, is_running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="containment is Linux's")

# Forks twice, leaves its session, ignores TERM, and only then says who it is.
ESCAPE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.closerange(0, 3)
        with open(sys.argv[1] + ".new", "w") as file:
            file.write(str(os.getpid()))
        os.rename(sys.argv[1] + ".new", sys.argv[1])
        time.sleep(600)
    os._exit(0)
while sys.argv[2] == "stay" or not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""
PRIORITIES = """
import json, os, psutil
print(json.dumps({
    "idle": os.sched_getscheduler(0) == os.SCHED_IDLE,
    "io_idle": psutil.Process().ionice().ioclass == psutil.IOPRIO_CLASS_IDLE,
    "oom_first": open("/proc/self/oom_score_adj").read() == "1000\\n",
}))
"""


@pytest.fixture(scope="module", params=[True, False], ids=["cgroups", "signals"])
def host(request, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("host"), run={"cgroups": request.param}) as fleet:
        fleet.start("a")
        yield fleet


def escapee(fleet, note: Path, then: str) -> tuple[int, int]:
    job = fleet.api("submit", command=[sys.executable, "-c", ESCAPE, str(note), then], grace=0.2, attempts=1)[
        "job"
    ]
    wait_until(note.exists, "the item to detach a process")
    return job, int(note.read_text())


def guard_of(daemon) -> psutil.Process:
    return next(each for each in psutil.Process(daemon.pid).children() if "meshd.guard" in each.cmdline())


def only_record(fleet, **job):
    job_id = fleet.api("submit", attempts=1, **job)["job"]
    fleet.wait(job_id)
    (record,) = fleet.api("results", job=job_id)["records"]
    return record


def test_nothing_survives_a_cancel(host, tmp_path):
    job, pid = escapee(host, tmp_path / "pid", "stay")
    assert is_running(pid)
    host.api("cancel", job=job)
    assert host.wait(job)["state"] == "cancelled"
    assert not is_running(pid)


def test_nothing_survives_its_item(host, tmp_path):
    job, pid = escapee(host, tmp_path / "pid", "leave")
    (record,) = host.records(job)
    assert "was killed after the grace of 0.2 s" in record["error"]
    assert not is_running(pid)


def test_an_item_over_its_memory_fails_and_says_so(host):
    hog = "import time; held = b'x' * (300 << 20); time.sleep(600)"
    record = only_record(host, command=[sys.executable, "-c", hog], needs={"memory": "64MiB"})
    assert not record["ok"]
    assert "memory than the 64 MiB" in record["error"]
    assert host.daemons["a"].running


def test_a_memory_limit_ends_with_its_job(host):
    assert only_record(host, command=["true"], needs={"memory": "8MiB"})["ok"]
    holder = "import time; held = b'x' * (100 << 20); time.sleep(0.5)"
    assert only_record(host, command=[sys.executable, "-c", holder])["ok"]


def test_with_the_policy_off_items_run_at_normal_priority(host):
    record = only_record(host, command=[sys.executable, "-c", PRIORITIES])
    assert not any(json.loads(record["stdout"]).values())


def test_under_a_policy_items_come_last(tmp_path):
    with Fleet(tmp_path, owner={"policy": "server"}) as fleet:
        fleet.start("a")
        record = only_record(fleet, command=[sys.executable, "-c", PRIORITIES])
        assert json.loads(record["stdout"]) == {"idle": True, "io_idle": True, "oom_first": True}


@pytest.mark.parametrize("cgroups", [True, False], ids=["cgroups", "signals"])
def test_a_daemon_whose_guard_is_killed_takes_its_items_with_it(tmp_path, cgroups):
    with Fleet(tmp_path, run={"cgroups": cgroups}) as fleet:
        (daemon,) = fleet.start("a")
        _, pid = escapee(fleet, tmp_path / "pid", "stay")
        guard_of(daemon).kill()
        wait_until(lambda: not daemon.running, "the daemon to end")
        assert not is_running(pid)
        assert "the guard process died" in daemon.log()


def test_an_unknown_run_user_is_refused_at_start(tmp_path):
    with Fleet(tmp_path) as fleet:
        daemon = fleet.add("a", run={"user": "no-such-account"})
        assert daemon.process.wait(60) == 2
        assert "no account named 'no-such-account'" in daemon.log()


def others_can_run(*paths: Path) -> bool:
    return all(folder.stat().st_mode & 0o001 for path in paths for folder in path.resolve().parents)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change user")
@pytest.mark.skipif(
    not others_can_run(Path(sys.executable), Path(sys.prefix, "bin"), Path(__file__)),
    reason="another user cannot reach this interpreter",
)
def test_items_of_the_run_user_can_neither_signal_the_daemon_nor_read_its_state(tmp_path):
    with Fleet(tmp_path, run={"user": "nobody"}) as fleet:
        (daemon,) = fleet.start("a")
        script = f"id -u; kill -0 {daemon.pid} || echo no signal; ls {daemon.state_dir} || echo no state"
        record = only_record(fleet, command=["sh", "-c", script], cwd="/")
        assert record["stdout"].splitlines() == [str(pwd.getpwnam("nobody").pw_uid), "no signal", "no state"]


def test_items_end_when_the_daemon_and_its_guard_are_killed_together(tmp_path):
    with Fleet(tmp_path, run={"cgroups": False}) as fleet:
        (daemon,) = fleet.start("a")
        _, pid = escapee(fleet, tmp_path / "pid", "stay")
        daemon.freeze()
        guard_of(daemon).kill()
        daemon.kill()
        wait_until(lambda: not is_running(pid), "the item's processes to end")

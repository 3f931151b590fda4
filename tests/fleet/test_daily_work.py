"""A lab's daily work, from the command line: debugging, retrying, services and seeing the fleet."""

import fcntl
import os
import pty
import re
import select
import shlex
import signal
import struct
import sys
import termios
import urllib.request

import pytest

from tests.fleet.harness import PATIENCE, wait_until


def test_a_failed_sweep_groups_its_errors_and_gives_a_retry_command_that_ships_the_fix(team, tmp_path):
    (tmp_path / "grid.csv").write_text("rate\n1\nfast\n3\nslow\n")
    script = tmp_path / "train.sh"
    script.write_text('case $1 in [0-9]) echo $1 > loss ;; *) echo "bad rate $1" >&2; exit 4 ;; esac')
    sweep = (
        "run --from-csv grid.csv --send train.sh --collect loss --output out --attempts 1 sh train.sh {rate}"
    )
    said = team.cli(*sweep.split(), cwd=tmp_path, code=1).stderr
    assert "2 items (1, 3): exit code 4: bad rate fast" in said
    assert {path.parent.name: path.read_text() for path in tmp_path.glob("out/*/loss")} == {
        "0": "1\n",
        "2": "3\n",
    }

    script.write_text("echo mended > loss")
    _, *retry = shlex.split(said.splitlines()[-1].rpartition(": ")[2])
    team.cli("fetch", int(team.cli(*retry, cwd=tmp_path).text), "out", "--follow", cwd=tmp_path)
    assert [(tmp_path / f"out/{n}/loss").read_text() for n in range(4)] == [
        "1\n",
        "mended\n",
        "3\n",
        "mended\n",
    ]


def test_logs_and_status_show_an_item_while_it_runs_and_each_attempt_afterwards(team, gate):
    script = 'echo "try $MESHD_ATTEMPT" >&2; [ $MESHD_ATTEMPT = 1 ] && exit 9; exec "$@"'
    job = team.submit(command=["sh", "-c", script, "sh", *gate.command], array="7")
    gate.wait_for()
    following = team.start_cli("logs", job, 7, "--follow")
    assert following.stdout.readline() == b"try 2\n"
    shown = team.cli("status", job, 7).text
    assert re.findall(r"^ending +(.*)", shown, re.MULTILINE) == ["failed: exit code 9", "running"]
    gate.open()
    assert following.communicate(timeout=PATIENCE)[0] == b"7\n"
    assert following.returncode == 0
    assert team.cli("logs", job, 7, "--attempt", 1).text == "try 1\n"


def test_run_of_a_service_prints_its_url_and_serves_until_ctrl_c(team):
    serve = 'exec "$0" -u -m http.server --bind 127.0.0.1 $MESHD_PORT'
    run = team.start_cli("run", "--replicas", 1, "--", "sh", "-c", serve, sys.executable)
    url = run.stdout.readline().decode().strip()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE) as answer:
        assert answer.status == 200
    job = team.only_job()
    assert team.cli("endpoints", job, "--wait", "--json").json() == [url]
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE) == 130
    assert team.wait(job)["state"] == "cancelled"
    assert team.cli("endpoints", job, "--wait", code=1).text == ""


def test_endpoints_times_out_with_the_reason_when_no_replica_can_start(team):
    job = team.submit(command=["true"], replicas=1, needs={"gpus": 99})
    ran = team.cli("endpoints", job, "--wait", "--timeout", 0.1, code=124)
    assert "99" in ran.stderr.splitlines()[-1]


@pytest.fixture
def half_done(team, gate):
    """A job with a name that a terminal would obey, one item done and one running."""
    script = '[ {} = 0 ] || exec "$@"'
    job = team.submit(command=["sh", "-c", script, "sh", *gate.command], count=2, name="[red]\x1b[5m")
    wait_until(lambda: team.status(job)["succeeded"] and team.status(job)["running"], "the first item")
    return job


def test_top_gives_one_frame_of_members_jobs_and_events_as_json(team, half_done):
    frame = team.cli("top", "--json").json()
    assert [member["name"] for member in frame["members"]] == ["fast", "slow", "strict"]
    (job,) = frame["jobs"]
    assert job["seconds_left"] == pytest.approx(1 / job["rate"])
    assert any(event["fields"].get("job") == half_done for event in frame["events"])


def test_top_on_a_terminal_shows_names_as_text_and_gives_the_terminal_back(team, half_done):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    before, seen = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text in seen

    top = team.start_cli(
        "top", stdin=theirs, stdout=theirs, env={"TERM": "xterm", "COLUMNS": None, "LINES": None}
    )
    wait_until(lambda: shows(rb"[red]\x1b[5m"), "the job's row")
    os.write(ours, b"q")
    wait_until(lambda: shows(b"\x1b[?1049l"), "the ordinary screen")
    assert top.wait(PATIENCE) == 0
    assert b"\x1b[5m" not in seen
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_completion_offers_the_fleets_members(team):
    typed = {"_MESHD_COMPLETE": "bash_complete", "COMP_WORDS": "meshd drain s", "COMP_CWORD": 2}
    assert team.cli(env=typed).text.split() == ["plain,slow", "plain,strict"]

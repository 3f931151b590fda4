import os
import signal
import socket
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from tests.fleet.harness import Fleet, wait_until
from tests.fleet.programs import shell

REPLICA = [sys.executable, "-S", str(Path(__file__).with_name("replica.py"))]


def call(url: str) -> tuple[str, int]:
    with socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), timeout=10) as connection:
        member, pid = connection.recv(100).decode().split()
    return member, int(pid)


def serving(fleet: Fleet, job: int, *, without: str | int | None = None) -> dict[str, int]:
    """By member, the process id of each of two replicas, once both answer and neither is `without`."""

    def answers() -> dict[str, int] | None:
        with suppress(OSError, ValueError):
            found = dict(map(call, urls := fleet.api("endpoints", job=job)["urls"]))
            if len(found) == len(urls) == 2 and without not in (*found, *found.values()):
                return found
        return None

    return wait_until(answers, "two replicas to answer")


def test_a_service_keeps_its_replicas_through_a_crash_a_pause_and_its_leaders_death(four, tmp_path):
    job = four.submit(command=[*REPLICA, str(tmp_path)], replicas=2, attempts=1)
    wait_until(lambda: len(four.api("endpoints", job=job)["endpoints"]) == 2, "the replicas to start")
    assert four.cli("endpoints", job).text == ""
    (tmp_path / "open").touch()
    first = serving(four, job)
    assert dict(map(call, four.cli("endpoints", job, "--wait").text.split())) == first

    (_, crashed), spared = first.items()
    os.kill(crashed, signal.SIGKILL)
    assert spared in serving(four, job, without=crashed).items()

    paused = four.daemons[spared[0]]
    four.cli("pause", "--config", paused.config_file)
    before = serving(four, job, without=paused.name)
    four.cli("resume", "--config", paused.config_file)

    leader = four.leader()
    leader.kill()
    before.pop(leader.name, None)
    assert before.items() <= serving(four, job, without=leader.name).items()

    four.api("cancel", job=job)
    assert four.wait(job)["state"] == "cancelled"
    assert four.api("endpoints", job=job)["urls"] == []


def test_a_replica_that_keeps_crashing_is_started_ever_more_slowly_and_never_given_up(four, tmp_path):
    log = tmp_path / "starts"
    log.touch()
    job = four.submit(**shell('date +%s.%N >> "$0"; exit 1', log), replicas=1, attempts=1)
    wait_until(lambda: len(log.read_text().split()) >= 4, "four starts")
    pauses = [later - earlier for earlier, later in pairwise(map(float, log.read_text().split()))]
    # A loaded machine can only lengthen them.
    assert pauses[2] >= 1
    assert four.status(job)["state"] in ("waiting", "running")

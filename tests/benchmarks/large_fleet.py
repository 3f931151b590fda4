"""The real leader with 1,000 members and 10,000 open jobs, and the same at a tenth of each size."""

import sys
import time
from contextlib import contextmanager
from pathlib import Path

import msgpack
import psutil

from meshd_protocol import codec
from meshd_protocol.messages import LoginsHeld
from tests.benchmarks.crowd import CPUS
from tests.benchmarks.measuring import Figures, memory_mib, running_fleet, spread, timed
from tests.fleet.harness import wait_until

_USERS = 100
# One job in this many is `open`, and has this many inputs appended.
_OPEN_EVERY, _APPENDED = 11, 5000
_WINDOW_SECONDS = 10
_SETTLING_SECONDS = 40
# Twenty kinds of request, a fifth of them for a GPU.
_NEEDS = [{"memory": f"{1 + at % 5}G"} | extra for at, extra in enumerate(
    [{}] * 5 + [{"cpus": 2}] * 3 + [{"labels": {"rack": str(rack)}} for rack in range(8)] + [{"gpus": 1}] * 4
)]  # fmt: skip


def large_fleet(rounds: int) -> Figures:
    for members, jobs in ((1000, 10_000), (100, 1000)):
        for figure, value in measure(members, jobs, min(rounds, 3)):
            yield f"{members:,} members, {jobs:,} jobs: {figure}", value


def measure(members: int, jobs: int, rounds: int) -> Figures:
    with crowded(members, jobs) as (fleet, heads):
        leader = heads[wait_until(lambda: leader_name(fleet), "a leader")]
        process, cores, results = psutil.Process(leader.pid), [], []
        for _ in range(rounds):
            before, stored, start = sum(process.cpu_times()[:2]), _results(fleet), time.monotonic()
            time.sleep(_WINDOW_SECONDS)
            seconds = time.monotonic() - start
            cores.append((sum(process.cpu_times()[:2]) - before) / seconds)
            results.append((_results(fleet) - stored) / seconds)
        slots = sum(each["slots"] or 0 for each in _members(fleet))
        yield "slots in use", f"{slots:,}, on {members * CPUS:,} CPUs"
        yield "leases finished a second", spread(results, ".0f")
        yield "leader's CPU, cores", spread(cores)
        yield "leader's peak memory, MiB", f"{memory_mib(leader, 'VmHWM'):.0f}"
        yield "status, ms", spread([1000 * timed(lambda: fleet.status(jobs)) for _ in range(9)], ".1f")
        yield "takeover until new leases, s", spread([_takeover(fleet, heads) for _ in range(rounds)])
        logs = "".join(head.log() for head in heads.values()).splitlines()
        yield "false losses", str(sum("member lost" in line and "member=m" in line for line in logs))
        yield (
            "elections beyond those forced",
            str(sum("elected leader" in line for line in logs) - 1 - rounds),
        )


@contextmanager
def crowded(members, jobs, item_seconds=0.1):
    with running_fleet(cpus=0.01) as fleet:
        heads = dict(zip(("head1", "head2"), fleet.start("head1", "head2"), strict=True))
        fleet.spawn(
            sys.executable,
            "-m",
            "tests.benchmarks.crowd",
            fleet.url,
            0,
            members,
            cwd=Path(__file__).parents[2],
        )
        wait_until(
            lambda: sum(not each["unavailable"] for each in _members(fleet)) == members + 2, "the crowd"
        )
        with fleet.connect() as connection:
            _add_people(fleet, connection)
            for number in range(jobs):
                # Every job is another program. None ends during the run.
                document = {"command": ["work", str(number), str(item_seconds)]}
                document |= {"count": 10**6} if number % _OPEN_EVERY else {"open": True}
                needs = _NEEDS[number // _USERS % len(_NEEDS)]
                connection.publish(f"meshd.from.u{number % _USERS}.submit", document | {"needs": needs})
            connection.flush()
        wait_until(lambda: (fleet.ask("status", {"job": jobs}) or {}).get("id"), "the last job", timeout=120)
        for number in range(0, jobs, _OPEN_EVERY):
            fleet.api("append", job=number + 1, offset=0, inputs=[0] * _APPENDED)
        time.sleep(_SETTLING_SECONDS)
        yield fleet, heads


def _add_people(fleet, connection):
    """This bus has no accounts, so it is told to the leader as one would be that has."""
    connection.publish("meshd.logins.held", codec.encode(LoginsHeld(server="bus", digest="none")))
    for number in range(_USERS):
        connection.publish("meshd.api.user_add", {"user": f"u{number}"})
    wait_until(lambda: len(fleet.api("users")["users"]) >= _USERS, "the people")


def _members(fleet):
    rows = []
    while (page := fleet.api("members", after=rows[-1]["name"] if rows else "")) and page["more"]:
        rows += page["members"]
    return rows + page["members"]


def _results(fleet):
    with fleet.connect() as connection:
        return connection.request("$JS.API.STREAM.INFO.meshd_RESULTS", {})["state"]["last_seq"]


def _beacon(connection):
    while True:
        subject, data = connection.receive()
        if subject == "meshd.leader":
            return msgpack.unpackb(data)


def leader_name(fleet):
    with fleet.connect() as connection:
        connection.subscribe("meshd.leader")
        return _beacon(connection)["leader"]["name"]


def _takeover(fleet, heads):
    with fleet.connect() as connection:
        connection.subscribe("meshd.leader")
        beacon = _beacon(connection)
        connection.subscribe("meshd.lease.*")
        old, start = heads[beacon["leader"]["name"]], time.monotonic()
        old.kill()
        while True:
            message = msgpack.unpackb(connection.receive()[1], strict_map_key=False)
            if message.get("grants") and message["epoch"] != beacon["epoch"]:
                break
        seconds = time.monotonic() - start
    old.start()
    time.sleep(_WINDOW_SECONDS)
    return seconds

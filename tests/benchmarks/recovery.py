"""How soon work moves after a fault."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgpack

from tests.benchmarks.measuring import Figures, running_fleet, spread, timed
from tests.fleet.harness import Daemon, Fleet, wait_until
from tests.fleet.programs import shell

MEMBERS = ("a", "b", "c")


def leader(rounds: int) -> Figures:
    seconds, repeats = zip(*(_kill_leader_mid_job() for _ in range(rounds)), strict=True)
    yield "leader killed, to new leases, s", spread(seconds)
    yield "items that ran on a survivor and then again", str(sum(repeats))


def member(rounds: int) -> Figures:
    cases = {
        "member killed": (Daemon.kill, False),
        "member frozen": (Daemon.freeze, False),
        "leading member killed": (Daemon.kill, True),
        "leading member frozen": (Daemon.freeze, True),
    }
    for name, (fault, leading) in cases.items():
        samples = [_seconds_to_move(fault, leading) for _ in range(rounds)]
        yield f"{name}, to its item starting elsewhere, s", spread(samples)


def _kill_leader_mid_job() -> tuple[float, int]:
    with running_fleet(*MEMBERS) as fleet:
        victim = fleet.leader()
        job, log = _submit_logged(fleet, count=150, seconds=0.1)
        wait_until(lambda: len(_starts(log)) > 20, "the job to get going")
        with fleet.connect() as bus:
            bus.subscribe("meshd.leader")
            old_epoch = msgpack.unpackb(bus.receive()[1])["epoch"]
        _pause_for_a_random_phase()
        with fleet.connect() as bus:
            bus.subscribe("meshd.lease.*")
            victim.kill()
            start, orders = time.perf_counter(), {}
            while not orders.get("grants") or orders["epoch"] == old_epoch:
                orders = msgpack.unpackb(bus.receive()[1])
            seconds = time.perf_counter() - start
        if [record["index"] for record in fleet.records(job)] != list(range(150)):
            raise AssertionError("the job did not end with one record for each item")
        return seconds, sum(bool(set(runs[:-1]) - {victim.name}) for runs in _starts(log).values())


def _seconds_to_move(fault: Callable[[Daemon], None], leading: bool) -> float:
    with running_fleet(*MEMBERS) as fleet:
        head = fleet.leader()
        victim = head if leading else next(each for each in fleet.daemons.values() if each is not head)
        others = set(MEMBERS) - {victim.name}
        for name in others:
            fleet.api("cordon", member=name)
        _, log = _submit_logged(fleet, count=1, seconds=600)
        wait_until(lambda: _starts(log), "the item to start")
        for name in others:
            fleet.api("uncordon", member=name)
        _pause_for_a_random_phase()
        fault(victim)
        return timed(lambda: wait_until(lambda: len(_starts(log)[0]) > 1, "the item to start again"))


def _submit_logged(fleet: Fleet, count: int, seconds: float) -> tuple[int, Path]:
    log = fleet.folder / "starts"
    log.touch()
    script = f'echo {{index}} $MESHD_MEMBER >> "$0"; exec sleep {seconds}'
    return fleet.submit(**shell(script, log), count=count), log


def _starts(log: Path) -> dict[int, list[str]]:
    """Where each item has started, in order."""
    starts = defaultdict(list)
    for index, name in map(str.split, log.read_text().splitlines()):
        starts[int(index)].append(name)
    return starts


def _pause_for_a_random_phase() -> None:
    """So that faults fall anywhere between two heartbeats or beacons."""
    time.sleep(random.random())

"""What the person at the machine feels. These want a machine with nothing else running."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from meshd.member.owner.control import SOCKET_NAME, ControlRequest, send_request
from tests.benchmarks.measuring import Figures, running_fleet, spread
from tests.fleet.harness import Fleet, is_running, wait_until
from tests.fleet.owner.watching import CHURN, messages

CORES = len(os.sched_getaffinity(0))
# Whoever runs the benchmark is logged in and may be on battery, and that must not stop the items.
WORKSTATION = {"policy": "workstation", "idle_after": 0, "run_on_battery": True, "calm_after": 1}
SPIN = ["sh", "-c", "while :; do :; done"]

# One on each core: left to itself, the scheduler can keep two on one core while another is idle.
_OWNERS_PROGRAM = """
import os, sys, time
os.sched_setaffinity(0, {int(sys.argv[1])})
def read(): return [int(n) for n in open("/proc/self/schedstat").read().split()[:2]]
def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end: pass
spin(0.3)
before = read()
spin(2)
run, wait = (b - a for a, b in zip(before, read()))
print((run + wait) / run)
"""


def slowdown(rounds: int) -> Figures:
    cases = {
        "no fleet work": (WORKSTATION, True, None),
        "cores full, policy off": ({"policy": "off"}, True, SPIN),
        "cores full, workstation": (WORKSTATION, True, SPIN),
        "cores full, workstation, no cgroups": (WORKSTATION, False, SPIN),
        "cores full of items that call setsid": (WORKSTATION, True, ["setsid", "--wait", *SPIN]),
    }
    for name, (owner, cgroups, command) in cases.items():
        with _machine(command, owner=owner, run={"cgroups": cgroups}) as fleet:
            yield f"(run + wait) / run, {name}", spread([_slowdown(fleet) for _ in range(rounds)], ".3f")
    with _machine(None, owner=WORKSTATION) as fleet:
        fleet.submit(program="square", count=10**12)
        for name, cores in (("every core", CORES), ("half the cores", max(1, CORES // 2))):
            # The member turns busy during the first.
            _, *samples = (_slowdown(fleet, cores) for _ in range(1 + rounds))
            yield f"(run + wait) / run, trivial calls, the owner on {name}", spread(samples, ".3f")


def notice(rounds: int) -> Figures:
    with _machine(SPIN, owner=WORKSTATION) as fleet:
        for name, command in (("busy loops", SPIN), ("20 ms processes", CHURN)):
            samples = [_seconds_to_notice(fleet, command) for _ in range(rounds)]
            yield f"{name} on half the cores, to busy on the bus, s", spread(samples)
    for cgroups in (True, False):
        with _machine(CHURN, owner=WORKSTATION, run={"cgroups": cgroups}) as fleet, fleet.connect() as bus:
            bus.subscribe("meshd.heartbeat.ws")
            shares = [next(messages(bus))["load"]["others_cpu"] for _ in range(2 * rounds)]
            yield (
                f"others' CPU, cores full of our 20 ms processes{', no cgroups' * (not cgroups)}",
                spread(shares),
            )


def pause(rounds: int) -> Figures:
    with _machine(SPIN, owner=WORKSTATION) as fleet:
        daemon = fleet.daemons["ws"]
        socket = daemon.state_dir / SOCKET_NAME
        ways = {
            "`meshd pause` starting": lambda: fleet.start_cli("pause", "--config", daemon.config_file),
            "the request on the socket": lambda: send_request(socket, ControlRequest(verb="pause")),
        }
        for name, send in ways.items():
            samples = []
            for _ in range(rounds):
                items = _spinning(fleet)
                start, sent = time.perf_counter(), send()
                while any(map(is_running, items)):
                    time.sleep(0.002)
                samples.append(time.perf_counter() - start)
                if isinstance(sent, subprocess.Popen):
                    sent.wait()
                send_request(socket, ControlRequest(verb="resume"))
            yield f"{name}, to every item dead, s", spread(samples, ".3f")


@contextmanager
def _machine(command: list[str] | None, **config: object) -> Iterator[Fleet]:
    """One member, with `command` on each of its cores."""
    with running_fleet("ws", cpus=CORES, **config) as fleet:
        if command:
            _wait_for_calm(fleet)
            fleet.submit(command=command, count=CORES)
            _spinning(fleet)
            # The guard lowers a new session within a heartbeat.
            time.sleep(1.5)
        yield fleet
        fleet.daemons["ws"].stop()


def _spinning(fleet: Fleet) -> list[psutil.Process]:
    def items() -> list[psutil.Process]:
        found = {}
        for process in fleet.processes():
            with suppress(psutil.Error, KeyError):
                found[process.environ()["MESHD_INDEX"]] = process
        return list(found.values()) if len(found) == CORES else []

    return wait_until(items, "an item on every core")


def _wait_for_calm(fleet: Fleet) -> None:
    wait_until(lambda: not fleet.members()["ws"]["busy"], "this machine to be calm")


def _slowdown(fleet: Fleet, cores: int = CORES) -> float:
    program = (sys.executable, "-S", "-c", _OWNERS_PROGRAM)
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    loops = [fleet.spawn(*program, core, stdout=subprocess.PIPE) for core in chosen]
    return sum(float(loop.communicate()[0]) for loop in loops) / cores


def _seconds_to_notice(fleet: Fleet, command: list[str]) -> float:
    _wait_for_calm(fleet)
    time.sleep(1 + random.random())
    with fleet.connect() as bus:
        bus.subscribe("meshd.busy.ws")
        start, load = time.perf_counter(), [fleet.spawn(*command) for _ in range(max(1, CORES // 2))]
        next(each for each in messages(bus) if each["availability"].get("busy"))
        seconds = time.perf_counter() - start
    for process in load:
        process.kill()
    return seconds

"""One-item jobs from eight clients, against the last release. Each has its default `meshd serve`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import SLOTS, Figures, running_fleet
from tests.benchmarks.throughput import compared
from tests.fleet.harness import Daemon, Sandbox, wait_until
from tests.systemd.container import RELEASE

_CLIENTS, _SECONDS = 8, 4
# It uses only what both versions have.
_CLIENT = """
import sys, time
from meshd import Client
with Client() as fleet:
    def run():
        assert fleet.submit(command=["true"]).wait().state == "done"
    run()
    print(flush=True)
    sys.stdin.read()
    jobs, end = 0, time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end:
        run()
        jobs += 1
    print(jobs)
"""


def small_jobs(rounds: int) -> Figures:
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-qq", old], check=True)
        released = {"PYTHONPATH": os.pathsep.join((f"{old}/daemon", f"{old}/protocol"))}
        sides = {RELEASE: lambda: _served(released), "meshd": lambda: _served({}), "plain meshd": _plain}
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(rounds):
            for name, measure in sides.items():
                rates[name].append(measure())
    yield from compared(rates, RELEASE, "jobs a second", ",.0f")


def _served(env: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder)) as home:
        home.env |= env
        Daemon(home, "solo", {"cpus": SLOTS, "allow_adhoc": True}).start()
        wait_until(lambda: "solo" in home.cli("members", code=None).text, "the member")
        return _rate(home)


def _plain() -> float:
    with running_fleet("solo", cpus=SLOTS, owner={"policy": "workstation"}) as fleet:
        return _rate(fleet)


def _rate(home: Sandbox) -> float:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    clients = [home.spawn(sys.executable, "-c", _CLIENT, _SECONDS, **pipes) for _ in range(_CLIENTS)]
    for client in clients:
        client.stdout.readline()
    for client in clients:
        client.stdin.close()
    return sum(int(client.stdout.readline()) for client in clients) / _SECONDS

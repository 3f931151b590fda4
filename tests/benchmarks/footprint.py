"""What meshd costs when it does next to nothing."""

import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.measuring import SLOTS, Figures, running_fleet, spread, timed
from tests.fleet.harness import Daemon, Sandbox

_IDLE_SECONDS = 10


def idle(rounds: int) -> Figures:
    """Each daemon with its guard and its spare runner, under the default owner policy."""
    owner = {"policy": "workstation"}
    with running_fleet("leader", cpus=SLOTS, owner=owner) as fleet:
        fleet.start("member")
        time.sleep(_IDLE_SECONDS)
        families = {name: _family(daemon) for name, daemon in fleet.daemons.items()}
        families["bus"] = [psutil.Process(fleet.bus.pid)]
        shares: dict[str, list[float]] = {name: [] for name in families}
        for _ in range(rounds):
            before = {name: _cpu_seconds(family) for name, family in families.items()}
            time.sleep(_IDLE_SECONDS)
            for name, family in families.items():
                shares[name].append(100 * (_cpu_seconds(family) - before[name]) / _IDLE_SECONDS)
        for name, family in families.items():
            memory = [each.memory_full_info() for each in family]
            yield f"{name}: % of a core", spread(shares[name])
            yield f"{name}: PSS, MiB", f"{sum(each.pss for each in memory) / 2**20:.0f}"
            yield f"{name}: RSS, MiB", f"{sum(each.rss for each in memory) / 2**20:.0f}"


def startup(rounds: int) -> Figures:
    with running_fleet("only") as fleet:
        job = fleet.submit(program="square")
        fleet.wait(job)
        yield "meshd status, s", spread([timed(lambda: fleet.cli("status", job)) for _ in range(2 * rounds)])
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder)) as home:
        seconds = [timed(lambda: home.cli("run", "--", "true")) for _ in range(2 * rounds)]
        yield "meshd run -- true, with no fleet, s", spread(seconds)


def _family(daemon: Daemon) -> list[psutil.Process]:
    return [psutil.Process(daemon.pid), *daemon.descendants()]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    """From the scheduler's own count. Ticks of 10 ms are too coarse for this."""
    threads = (path for each in processes for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

"""How soon the dashboard's pages show in Chromium, and what open ones cost the leader."""

import contextlib
import time
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil

from tests.benchmarks.large_fleet import crowded, leader_name
from tests.benchmarks.measuring import Figures, running_fleet, spread
from tests.fleet.history.browser import CHROMIUM, chromium, opened, start_dashboard

_DASHBOARDS = 10
_WINDOW_SECONDS = 20
# By page, what it shows once it has its data.
_SHOWN = {"": ".member", "jobs": "tbody tr", "jobs/2": "[aria-label=Items] tbody tr", "usage": "canvas"}


def dashboard(rounds: int) -> Figures:
    if not CHROMIUM:
        yield "dashboard", "missing: chromium is not installed"
        return
    # With long items the leader's own load is steady, so that the dashboards' share can be told from it.
    with crowded(1000, 10_000, item_seconds=3600) as (fleet, heads):
        process, url = start_dashboard(fleet)
        for page, shown in _SHOWN.items():
            yield f"1,000 members, 10,000 jobs: /{page}, s", spread(_loads(url, page, shown, rounds))
        process.terminate()
        leader = psutil.Process(heads[leader_name(fleet)].pid)
        urls = [start_dashboard(fleet)[1] for _ in range(_DASHBOARDS)]
        added = [_cores(leader, urls) - _cores(leader, []) for _ in range(min(rounds, 3))]
        yield f"{_DASHBOARDS} dashboards of their own: cores of the leader", spread(added, ".3f")
    with running_fleet("only", cpus=2) as fleet:
        job = fleet.wait(fleet.submit(program="square", count=10**6))["id"]
        loads = _loads(start_dashboard(fleet)[1], f"jobs/{job}", "[aria-label=Items] tbody tr", rounds)
        yield "a job of 1,000,000 items, s", spread(loads)


def _loads(url: str, page: str, shown: str, rounds: int) -> list[float]:
    """From the navigation's start, each time with an empty cache."""
    seconds = []
    with chromium() as browser:
        for _ in range(rounds):
            with opened(browser, f"{url}#/{page}") as tab:
                ready = tab.wait_for_function(
                    "(shown) => document.querySelector(shown) && performance.now()", arg=shown
                )
                seconds.append(ready.json_value() / 1000)
    return seconds


def _cores(leader: psutil.Process, urls: list[str]) -> float:
    """Asks as open pages do, half of them on the fleet and half on the jobs."""
    before, start = sum(leader.cpu_times()[:2]), time.monotonic()
    while time.monotonic() < start + _WINDOW_SECONDS:
        for number, parts in enumerate(map(urlsplit, urls)):
            request = Request(f"http://{parts.netloc}/api/{'jobs' if number % 2 else 'fleet'}?{parts.query}")
            with contextlib.closing(urlopen(request)) as response:
                response.read()
        time.sleep(1)
    return (sum(leader.cpu_times()[:2]) - before) / (time.monotonic() - start)

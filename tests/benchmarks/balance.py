"""How evenly work is spread. Items sleep, so that the machine's few cores do not set the pace."""

import heapq
import random
from collections.abc import Sequence

from meshd import Client
from tests.benchmarks.measuring import Figures, running_fleet, spread, timed
from tests.fleet.programs import WORKLOADS

# Seconds an item, by member: speeds of 1 : 2 : 8.
_PACES = {"slow": 0.08, "middling": 0.04, "fast": 0.01}
_UNEVEN_ITEMS = 1000
_TAIL_ITEMS = 1000
_TAIL_MEMBERS = ("a", "b", "c")
_TAIL_SLOTS = 2


def uneven(rounds: int) -> Figures:
    with running_fleet() as fleet:
        for name, pace in _PACES.items():
            paced = {"function": "calls:slept", "cwd": WORKLOADS, "env": {"PACE": str(pace)}}
            fleet.add(name, programs={"paced": paced})
        fleet.wait_up(*_PACES)
        with Client(fleet.url) as client:
            ratios = [_uneven(client) for _ in range(rounds)]
    yield "members with speeds 1 : 2 : 8: finish over the ideal", spread(ratios, ".3f")


def tail(rounds: int) -> Figures:
    programs = {"sleep": {"function": "calls:slept", "cwd": WORKLOADS}}
    with (
        running_fleet(*_TAIL_MEMBERS, cpus=_TAIL_SLOTS, programs=programs) as fleet,
        Client(fleet.url) as client,
    ):
        ratios = [_tail(client, random.Random(seed)) for seed in range(rounds)]
    yield "item times with a heavy tail: finish over greedy dispatch", spread(ratios, ".3f")


def _uneven(client: Client) -> float:
    """The ideal has every member at work from first to last, at the speed at which its items really ran."""
    records = []
    job = {"program": "paced", "inputs": [1] * _UNEVEN_ITEMS}
    seconds = timed(lambda: records.extend(client.submit(job).results()))
    times = [[each["value"] for each in records if each["member"] == name] for name in _PACES]
    return seconds / (_UNEVEN_ITEMS / sum(len(each) / sum(each) for each in times))


def _tail(client: Client, chance: random.Random) -> float:
    # Pareto: half of the items take under 20 ms, and one in a hundred over 400.
    naps = [min(3.0, 0.01 * chance.paretovariate(1.2)) for _ in range(_TAIL_ITEMS)]
    slept = []
    seconds = timed(
        lambda: slept.extend(each["value"] for each in client.submit(program="sleep", inputs=naps).results())
    )
    return seconds / greedy_finish(slept, len(_TAIL_MEMBERS) * _TAIL_SLOTS)


def greedy_finish(times: Sequence[float], slots: int) -> float:
    """With each item in turn given to the slot that is free first, at no cost."""
    free_at = [0.0] * slots
    for seconds in times:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)

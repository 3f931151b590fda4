"""meshd against its peers. Start-up is not timed; submitting the job and reading every result are.

In each round every side is started afresh, timed and stopped, in an order that rotates. So no side runs
beside another's idle processes, and a change in the machine's load falls on all of them.
"""

import json
import os
import statistics
import subprocess
import sys

from tests.benchmarks.measuring import Figures, spread
from tests.benchmarks.sides import ARRAY_MIB, SIDES

_LOOPBACK_ONLY = [
    *("unshare", "--net", "--uts", *(["--map-root-user"] if os.geteuid() else [])),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && hostname localhost && exec "$@"', "sh"),
]


def _both(*works: str) -> list[str]:
    return [f"{bus}, {work}" for work in works for bus in ("meshd", "plain meshd")]


def commands(rounds: int) -> Figures:
    sides = ("xargs", *_both("a command"), "HyperQueue", "Dask, a command", "GNU parallel")
    yield from _rates(dict.fromkeys(sides, 2000), rounds)


def calls(rounds: int) -> Figures:
    ours = _both("map of a range", "map of a list", "map of an iterator")
    yield from _rates(
        dict.fromkeys(("Pool, chunks of 1,000", *ours, "Dask, chunks of 1,000"), 2_000_000), rounds
    )


def futures(rounds: int) -> Figures:
    sides = dict.fromkeys(("ProcessPoolExecutor", *_both("futures")), 20_000)
    yield from _rates(sides | {"Dask's executor": 500}, rounds)


def long_calls(rounds: int) -> Figures:
    """Long enough for the client and the bus to be taken for an owner at work, which shortens leases."""
    yield from _rates(dict.fromkeys(("Pool, chunks of 1,000", "meshd, map of a range"), 20_000_000), rounds)


def one_call(rounds: int) -> Figures:
    yield from _times(
        ("Dask's executor", *_both("futures"), "ProcessPoolExecutor", "HyperQueue"), 1, rounds, 30
    )


def latency(rounds: int) -> Figures:
    yield from _times(("Dask", *_both("a member's function", "a command"), "HyperQueue"), 1, rounds, 30)


def array(rounds: int) -> Figures:
    yield from _times(("Dask, an array", *_both("an array")), ARRAY_MIB, rounds, 3)


def _times(sides: tuple[str, ...], items: int, rounds: int, runs: int) -> Figures:
    seconds, missing = _race(dict.fromkeys(sides, items), rounds, runs)
    yield from missing.items()
    milliseconds = {name: [1000 * each for each in samples] for name, samples in seconds.items()}
    yield from compared(milliseconds, sides[0], "ms", ".1f")


def _rates(items: dict[str, int], rounds: int) -> Figures:
    seconds, missing = _race(items, rounds, runs=1)
    yield from missing.items()
    rates = {name: [items[name] / each for each in samples] for name, samples in seconds.items()}
    yield from compared(rates, next(iter(items)), "items a second", ",.0f")


def compared(samples: dict[str, list[float]], base: str, unit: str, form: str) -> Figures:
    for name, own in samples.items():
        yield f"{name}: {unit}", spread(own, form)
        if name != base and base in samples:
            ratios = [ours / theirs for ours, theirs in zip(own, samples[base], strict=True)]
            yield f"{name}: ratio to {base}", spread(ratios, ".2f" if max(ratios) > 0.01 else ".4f")


def _race(items: dict[str, int], rounds: int, runs: int) -> tuple[dict[str, list[float]], dict[str, str]]:
    """Each side's seconds, round by round; and the sides that cannot run here, with the reason."""
    missing = {name: f"missing: {why}" for name in items if (why := _obstacle(name))}
    seconds: dict[str, list[float]] = {name: [] for name in items if name not in missing}
    order = list(seconds)
    for _ in range(rounds):
        for name in order:
            argv = [sys.executable, "-m", "tests.benchmarks.sides", name, str(items[name]), str(runs)]
            printed = subprocess.check_output([*_LOOPBACK_ONLY, *argv] if SIDES[name].listens else argv)
            seconds[name].append(statistics.median(json.loads(printed.splitlines()[-1])))
        order.append(order.pop(0))
    return seconds, missing


def _obstacle(name: str) -> str | None:
    side = SIDES[name]
    if not side.missing and side.listens and subprocess.run([*_LOOPBACK_ONLY, "true"]).returncode:
        return "it runs only in a network namespace, and `unshare` could not make one"
    return side.missing

"""Time and memory at the usual size, and at ten times that."""

import random
from collections import deque
from collections.abc import Callable

from meshd import Client
from tests.benchmarks.measuring import SLOTS, Figures, memory_mib, running_fleet, spread, timed
from tests.fleet.programs import function


def _calls(client: Client, count: int) -> None:
    deque(client.map(inputs=range(count), **function("calls:square")), maxlen=0)


def _texts(client: Client, count: int) -> None:
    texts = (f"sample-{number:09}.png" for number in range(count))
    deque(client.map(inputs=texts, **function("calls:same")), maxlen=0)


def _futures(client: Client, count: int) -> None:
    with client.executor() as pool:
        for start in range(0, count, 10_000):
            deque(pool.map(abs, range(start, start + 10_000)), maxlen=0)


def _commands(client: Client, count: int) -> None:
    deque(client.submit(command=["/bin/true", "{}"], count=count).results(), maxlen=0)


def _failures(client: Client, count: int) -> None:
    job = client.submit(count=count, attempts=2, **function("calls:refuse_odd"))
    if sum(not record["ok"] for record in job.results()) != count // 2:
        raise AssertionError("the wrong items failed")


def _jobs(client: Client, count: int) -> None:
    """They all wait behind one item. Memory, and not the CPUs, then limits how many run."""
    (member,) = client.members()
    sizes = random.Random(0).sample(range(member.memory // 4, member.memory * 3 // 4), count)
    barrier = client.submit(command=["sleep", "inf"], needs={"memory": member.memory})
    jobs = [client.submit(program="square", needs={"memory": size}) for size in sizes]
    barrier.cancel()
    if any(job.wait().state != "done" for job in jobs):
        raise AssertionError("a job failed")


_WORK: dict[str, tuple[Callable[[Client, int], None], int]] = {
    "calls": (_calls, 2_000_000),
    "texts from a generator, in an open job": (_texts, 1_000_000),
    "futures": (_futures, 20_000),
    "commands": (_commands, 2000),
    "calls, every other one failing twice": (_failures, 10_000),
    "one-item jobs, each of another size": (_jobs, 900),
}


def tenfold(rounds: int) -> Figures:
    """At most three rounds, each on a new fleet, whose one daemon both leads and runs the items."""
    for name, (work, usual) in _WORK.items():
        for count in (usual, 10 * usual):
            seconds, peaks = zip(*(_once(work, count) for _ in range(min(3, rounds))), strict=True)
            yield f"{count:,} {name}: s", spread(seconds)
            yield f"{count:,} {name}: daemon's peak, MiB", spread(peaks, ".0f")


def _once(work: Callable[[Client, int], None], count: int) -> tuple[float, float]:
    with running_fleet("only", cpus=SLOTS) as fleet, Client(fleet.url) as client:
        return timed(lambda: work(client, count)), memory_mib(fleet.daemons["only"], "VmHWM")

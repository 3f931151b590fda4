"""meshd against one machine's own tools. Each side has two slots, and start-up is not timed."""

import multiprocessing
import shutil
import subprocess
from collections.abc import Callable

from meshd import Client
from tests.benchmarks.measuring import Figures, memory_mib, running_fleet, spread, timed
from tests.fleet.workloads.calls import square

SLOTS = 2
Side = Callable[[int], None]


def calls(rounds: int) -> Figures:
    items = 1_000_000
    expected = list(map(square, range(items)))

    def check(values: list[int], count: int) -> None:
        if len(values) != count or values != expected[:count]:
            raise AssertionError("the results are wrong or out of order")

    with (
        multiprocessing.Pool(SLOTS) as pool,
        running_fleet("only", cpus=SLOTS) as fleet,
        Client(fleet.url) as client,
    ):
        yield from _race(
            ("Client.map", lambda count: check(list(client.map(square, range(count))), count)),
            (
                "Pool, chunks of 1,000",
                lambda count: check(list(pool.imap(square, range(count), 1000)), count),
            ),
            items,
            rounds,
        )
        yield "daemon's peak memory, MiB", f"{memory_mib(fleet.daemons['only'], 'VmHWM'):.0f}"


def commands(rounds: int) -> Figures:
    true = shutil.which("true") or "/bin/true"

    def xargs(count: int) -> None:
        subprocess.run(["xargs", f"-P{SLOTS}", "-n1", true], input=b"item\n" * count, check=True)

    with running_fleet("only", cpus=SLOTS) as fleet, Client(fleet.url) as client:

        def meshd(count: int) -> None:
            job = client.submit(command=[true, "{}"], inputs=["item"] * count)
            if sum(record["ok"] for record in job.results()) != count:
                raise AssertionError("an item failed")

        yield from _race(("meshd", meshd), (f"xargs -P{SLOTS} -n1", xargs), 5000, rounds)
        yield (
            "one command, submit to result, ms",
            spread([timed(lambda: meshd(1)) * 1000 for _ in range(50)], ".1f"),
        )


def _race(ours: tuple[str, Side], theirs: tuple[str, Side], items: int, rounds: int) -> Figures:
    """The sides take turns at going first, so that a change in the machine's load falls on both."""
    rates: dict[str, list[float]] = {ours[0]: [], theirs[0]: []}
    for _, side in (ours, theirs):
        side(10 * SLOTS)
    for turn in range(rounds):
        for name, side in (theirs, ours) if turn % 2 else (ours, theirs):
            rates[name].append(items / timed(lambda side=side: side(items)))
    for name, samples in rates.items():
        yield f"{name}, items a second", spread(samples, ",.0f")
    yield "ratio of rates", spread([a / b for a, b in zip(*rates.values(), strict=True)])

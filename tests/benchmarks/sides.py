"""The sides of a race: meshd and its peers, each with two slots, behind one interface.

A side is a context manager. It starts what it needs, and gives a function that runs so many items to the
end and checks their results. `python -m tests.benchmarks.sides NAME ITEMS RUNS` times one of them.
"""

import itertools
import json
import logging
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import numpy

from meshd import Client
from tests.benchmarks.measuring import SLOTS, running_fleet, timed
from tests.fleet.harness import Sandbox
from tests.fleet.people.lab import Lab
from tests.fleet.programs import PROGRAMS, function
from tests.fleet.workloads.calls import square

TRUE = "/bin/true"
CHUNK = 1000
ARRAY_MIB = 64
# Before each run, so that it finds everything idle.
_REST_SECONDS = 0.1
# The default, which the test harness turns off.
_OWNER = {"policy": "workstation"}
_NAMES = itertools.count()

Work = Callable[[int], None]


@dataclass(frozen=True)
class Side:
    start: Callable[[], AbstractContextManager[Work]]
    program: str | None = None
    module: str | None = None

    @property
    def missing(self) -> str | None:
        if self.program and not which(self.program):
            return f"{self.program} is not installed"
        if self.module and not find_spec(self.module):
            return f"{self.module} is not installed; pip install '.[bench]'"
        return None

    @property
    def listens(self) -> bool:
        """Dask and HyperQueue open ports, so they are given a network that has only loopback."""
        return self.module is not None


def _check(values: Iterable[int], count: int) -> None:
    values = list(values)
    squares = count * (count - 1) * (2 * count - 1) // 6
    if len(values) != count or sum(values) != squares or values[-1] != square(count - 1):
        raise AssertionError("the results are wrong")


def _new() -> dict[str, str]:
    """No two jobs are the same, so that nothing remembered of one can speed up the next."""
    return {"name": str(next(_NAMES))}


@contextmanager
def _served() -> Iterator[Client]:
    """What a user gets: `meshd serve` with its synchronous store, under a person's login."""
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder)) as home:
        lab = Lab.embedded(home, cpus=SLOTS, owner=_OWNER, allow_adhoc=True, programs=PROGRAMS)
        with lab.add("ann").client() as client:
            yield client


@contextmanager
def _plain() -> Iterator[Client]:
    """A bare nats-server, which checks no login and leaves its writes to the kernel."""
    with running_fleet("only", cpus=SLOTS, owner=_OWNER) as fleet, Client(fleet.url) as client:
        yield client


@contextmanager
def _meshd(connect: Callable[[], AbstractContextManager[Client]], name: str) -> Iterator[Work]:
    with connect() as client, MESHD_WORK[name](client) as work:
        yield work


@contextmanager
def _commands(client: Client) -> Iterator[Work]:
    def work(count: int) -> None:
        records = client.submit(_new(), command=[TRUE, "{}"], count=count).results()
        if sum(record["ok"] for record in records) != count:
            raise AssertionError("an item failed")

    yield work


@contextmanager
def _map(items: Callable[[int], Iterable[int]], client: Client) -> Iterator[Work]:
    yield lambda count: _check(client.map(inputs=items(count), **function("calls:square"), **_new()), count)


@contextmanager
def _program(client: Client) -> Iterator[Work]:
    def work(count: int) -> None:
        records = client.submit(_new(), program="square", count=count).results()
        _check((each["value"] for each in records), count)

    yield work


@contextmanager
def _piped(*argv: str) -> Iterator[Work]:
    def work(count: int) -> None:
        subprocess.run([*argv, TRUE], input=b"".join(b"%d\n" % n for n in range(count)), check=True)

    yield work


@contextmanager
def _pool() -> Iterator[Work]:
    with multiprocessing.Pool(SLOTS) as pool:
        yield lambda count: _check(pool.imap(square, range(count), CHUNK), count)


@contextmanager
def _futures(pool: Executor) -> Iterator[Work]:
    with pool:
        yield lambda count: _check(
            (each.result() for each in [pool.submit(square, n) for n in range(count)]), count
        )


@contextmanager
def _arrays(pool: Executor) -> Iterator[Work]:
    """Its items are the MiB of one array. Each is new, so that nothing can have been kept of it."""
    base = numpy.random.default_rng(0).random(ARRAY_MIB << 17)

    def work(mib: int) -> None:
        base[0] += 1
        back = pool.submit(numpy.negative, sent := base[: mib << 17]).result()
        if back.shape != sent.shape or (back[0], back[-1]) != (-sent[0], -sent[-1]):
            raise AssertionError("the array is wrong")

    with pool:
        yield work


def _run_true(_: int) -> None:
    subprocess.run([TRUE], capture_output=True, check=True)


def _pickled_squares(numbers: range) -> bytes:
    # Dask would look into a list, value by value, and that would be most of its time.
    return pickle.dumps(list(map(square, numbers)))


@contextmanager
def _dask_client() -> Iterator[Any]:
    import distributed

    anywhere = "127.0.0.1:0"
    cluster = distributed.LocalCluster(
        host="127.0.0.1",
        protocol="tcp://",
        n_workers=SLOTS,
        threads_per_worker=1,
        dashboard_address=anywhere,
        worker_dashboard_address=anywhere,
        silence_logs=logging.CRITICAL,
    )
    with cluster, distributed.Client(cluster) as client:
        yield client


@contextmanager
def _dask_executor(use: Callable[[Executor], AbstractContextManager[Work]]) -> Iterator[Work]:
    with _dask_client() as client, use(client.get_executor(pure=False)) as work:
        yield work


@contextmanager
def _dask(work: Callable[[Callable[..., list[Any]], int], object]) -> Iterator[Work]:
    with _dask_client() as client:
        yield partial(work, lambda call, inputs: client.gather(client.map(call, inputs, pure=False)))


def _dask_in_chunks(run: Callable[..., list[bytes]], count: int) -> None:
    chunks = [range(count)[start : start + CHUNK] for start in range(0, count, CHUNK)]
    _check(itertools.chain.from_iterable(map(pickle.loads, run(_pickled_squares, chunks))), count)


def _host_hyperqueue(folder: str, control: Any) -> None:
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with LocalCluster(folder, WorkerConfig(cores=SLOTS)):
        control.send(None)
        control.recv()


class _PendingError(Exception):
    pass


def _await_hyperqueue(client: Any, job: int) -> None:
    """Its own wait sleeps for a second between looks. An exception from the callback cuts that short."""

    def look(jobs: dict[int, dict[str, int]]) -> None:
        if not jobs[job]["completed"]:
            raise _PendingError

    began = time.perf_counter()
    while True:
        try:
            failed = client.connection.wait_for_jobs([job], look)
        except _PendingError:
            time.sleep(0.0002 + (time.perf_counter() - began) / 100)
        else:
            if failed:
                raise AssertionError("a task failed")
            return


@contextmanager
def _hyperqueue() -> Iterator[Work]:
    import hyperqueue

    def work(count: int) -> None:
        job = hyperqueue.Job(default_workdir=folder)
        for number in range(count):
            job.program([TRUE, str(number)], stdout=None, stderr=None)
        _await_hyperqueue(client, client.submit(job).id)

    # Its worker forks for each task, so it is kept out of this process, whose heap grows with the job.
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        host = multiprocessing.Process(target=_host_hyperqueue, args=(folder, theirs), daemon=True)
        host.start()
        theirs.close()
        ours.recv()
        client = hyperqueue.Client(folder)
        yield work
        ours.send(None)
        host.join()


MESHD_WORK: dict[str, Callable[[Client], AbstractContextManager[Work]]] = {
    "a command": _commands,
    "map of a range": partial(_map, range),
    "map of a list": partial(_map, lambda count: list(range(count))),
    "map of an iterator": partial(_map, lambda count: iter(range(count))),
    "a member's function": _program,
    "futures": lambda client: _futures(client.executor()),
    "an array": lambda client: _arrays(client.executor()),
}
SIDES = {
    **{f"meshd, {name}": Side(partial(_meshd, _served, name)) for name in MESHD_WORK},
    **{f"plain meshd, {name}": Side(partial(_meshd, _plain, name)) for name in MESHD_WORK},
    "Dask's executor": Side(partial(_dask_executor, _futures), module="distributed"),
    "Dask, an array": Side(partial(_dask_executor, _arrays), module="distributed"),
    "ProcessPoolExecutor": Side(lambda: _futures(ProcessPoolExecutor(SLOTS))),
    "xargs": Side(partial(_piped, "xargs", f"-P{SLOTS}", "-n1"), program="xargs"),
    "GNU parallel": Side(partial(_piped, "parallel", f"-j{SLOTS}"), program="parallel"),
    "Pool, chunks of 1,000": Side(_pool),
    "HyperQueue": Side(_hyperqueue, module="hyperqueue"),
    "Dask, a command": Side(partial(_dask, lambda run, n: run(_run_true, range(n))), module="distributed"),
    "Dask": Side(partial(_dask, lambda run, n: _check(run(square, range(n)), n)), module="distributed"),
    "Dask, chunks of 1,000": Side(partial(_dask, _dask_in_chunks), module="distributed"),
}


def time_runs(work: Work, items: int, runs: int) -> list[float]:
    seconds = []
    work(10 * SLOTS)
    for _ in range(runs):
        time.sleep(_REST_SECONDS)
        seconds.append(timed(lambda: work(items)))
    return seconds


if __name__ == "__main__":
    with SIDES[sys.argv[1]].start() as started:
        times = time_runs(started, int(sys.argv[2]), int(sys.argv[3]))
    print(json.dumps(times))

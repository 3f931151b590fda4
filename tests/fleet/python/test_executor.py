"""`Client.executor` and `Client.joblib_backend`. `make test-suites` runs CPython's and joblib's own tests."""

import asyncio
import os
import subprocess
import threading
from concurrent import futures

import joblib
import pytest

from meshd import BrokenFleetError, Client, ItemFailedError
from tests.fleet.harness import PATIENCE


def test_futures_finish_in_any_order_and_call_back(client, gate):
    with client.executor() as pool:
        held = pool.submit(subprocess.call, gate.command)
        gate.wait_for()
        quick, called = pool.submit(divmod, 7, 2), threading.Event()
        quick.add_done_callback(lambda _: called.set())
        assert next(futures.as_completed([held, quick], PATIENCE)) is quick
        assert quick.result() == (3, 1)
        assert called.wait(PATIENCE)
        gate.open()
    assert held.result(0) == 0
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_arguments_are_taken_as_they_are_at_submit(client):
    numbers = [1]
    with client.executor(memory="200M") as pool:
        before = pool.submit(lambda: sum(numbers))
        numbers.append(2)
        after = pool.submit(lambda *, start: sum(numbers, start), start=10)
    assert (before.result(), after.result()) == (1, 13)


def test_a_failure_is_one_futures_alone(client):
    with client.executor() as pool:
        calls = (int, "x"), (os._exit, 3), (abs, threading.Lock()), (abs, -1)
        bad, dead, unsent, good = (pool.submit(*each) for each in calls)
    assert type(bad.exception()) is ValueError
    assert isinstance(dead.exception(), ItemFailedError)
    assert isinstance(unsent.exception(), TypeError)
    assert good.result() == 1


def test_a_cancelled_call_never_runs(client, gate, tmp_path):
    with client.executor(1) as pool:
        held = [pool.submit(subprocess.call, gate.command) for _ in range(2)]
        last = pool.submit((tmp_path / "ran").touch)
        gate.wait_for()
        assert (held[0].cancel(), last.cancel()) == (False, True)
        gate.open()
    assert not (tmp_path / "ran").exists()


def test_cancelling_the_job_breaks_the_executor(team, client, gate):
    pool = client.executor()
    held = pool.submit(subprocess.call, gate.command)
    gate.wait_for()
    team.api("cancel", job=pool.job)
    assert isinstance(held.exception(PATIENCE), BrokenFleetError)
    with pytest.raises(BrokenFleetError, match="cancelled"):
        pool.submit(abs, 1)


def test_closing_the_client_leaves_no_future_waiting(team, gate):
    with Client(team.url) as client:
        held = client.executor().submit(subprocess.call, gate.command)
        gate.wait_for()
    assert isinstance(held.exception(PATIENCE), BrokenFleetError)


def test_asyncio_runs_calls_in_it(client):
    async def main(pool):
        return await asyncio.get_running_loop().run_in_executor(pool, os.getpid)

    with client.executor() as pool:
        assert asyncio.run(main(pool)) != os.getpid()


def test_joblib_runs_on_the_fleet(client):
    with joblib.parallel_config(backend=client.joblib_backend()):
        found = joblib.Parallel(n_jobs=-1)(joblib.delayed(lambda n: (n, os.getpid()))(n) for n in range(50))
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel(n_jobs=-1)(joblib.delayed(divmod)(1, n) for n in range(3))
    assert [n for n, _ in found] == list(range(50))
    assert os.getpid() not in {pid for _, pid in found}

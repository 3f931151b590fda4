"""Jobs that take items while they run."""

import threading
from itertools import count, islice

import pytest

from meshd import Client, MeshdError
from tests.fleet.harness import PATIENCE, wait_until


def test_any_client_appends_once_however_often_it_asks(team):
    job = team.submit(program="square", open=True, inputs=[1])
    for _ in range(2):
        assert team.api("append", job=job, inputs=[2, 3], key="a")["first"] == 1
    for _ in range(2):
        assert team.api("append", job=job, inputs=[4], offset=3)["first"] == 3
    assert "has 4 items" in str(team.ask("append", {"job": job, "inputs": [5], "offset": 9}))
    wait_until(lambda: team.status(job)["succeeded"] == 4, "the items to run")
    assert (team.status(job)["open"], team.status(job)["total"]) == (True, 4)
    team.api("close", job=job)
    assert team.wait(job)["state"] == "done"
    assert [(each["input"], each["value"]) for each in team.records(job)] == [(n, n * n) for n in range(1, 5)]
    assert team.api("status", job=job, index=2)["input"] == 3


def test_a_job_that_is_not_open_says_so(client):
    job = client.submit(command=["echo", "{}"], open=True)
    assert job.append(["a b"]) == [0]
    job.close()
    assert [each["stdout"] for each in job.results()] == ["a b\n"]
    for refusing in (job, client.submit(command=["true"])):
        with pytest.raises(MeshdError, match="takes no more items") as raised:
            refusing.append(["c"])
        assert raised.value.code == "closed"


def test_map_starts_before_its_iterator_ends(team, client):
    def inputs():
        for done, each in enumerate(given, 1):
            yield each
            wait_until(lambda n=done: team.api("jobs")["jobs"][0]["succeeded"] == n, "the item to run")

    given = [1, 2, 2**70, 0.5, "a", (1,), True, 3]
    assert list(client.map(repr, inputs())) == list(map(repr, given))


def test_map_takes_an_endless_iterator_on_the_callers_thread(team, client):
    def inputs():
        for number in count():
            assert threading.current_thread() is threading.main_thread()
            yield -number

    values = client.map(abs, inputs())
    in_order = list(islice(values, 150_000)) == list(range(150_000))
    assert in_order
    values.close()
    assert team.wait(team.only_job())["state"] == "cancelled"


def test_an_iterator_that_raises_cancels_its_job(team, client):
    with pytest.raises(ZeroDivisionError):
        list(client.map(abs, (1 // n for n in (1, 0))))
    assert team.wait(team.only_job())["state"] == "cancelled"


@pytest.mark.thorough
def test_a_session_passes_far_more_than_its_quota_through_one_job(fleet):
    fleet.start("a", cpus=2, limits={"job_bytes": "48MiB"})
    with Client(fleet.url) as client, client.executor() as pool:
        for number in range(100):
            size = 1 << 20 if number % 2 else 50_000
            given = bytes([number]) * size
            same = [each.result(PATIENCE) for each in [pool.submit(bytes, given) for _ in range(3)]] == [
                given
            ] * 3
            assert same


@pytest.mark.thorough
def test_futures_come_once_each_through_the_loss_of_the_leader(fleet):
    fleet.start("a", "b", cpus=1)
    with Client(fleet.url) as client, client.executor() as pool:
        futures = [pool.submit(pow, n, 2) for n in range(3000)]
        futures[200].result(PATIENCE)
        fleet.leader().kill()
        futures += [pool.submit(pow, n, 2) for n in range(3000, 6000)]
        right = [each.result(2 * PATIENCE) for each in futures] == [n * n for n in range(6000)]
        assert right
        assert client.job(pool.job).status().total == 6000

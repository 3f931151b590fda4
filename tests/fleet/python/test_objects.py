"""Closures, objects, exceptions and prints, between a caller and its functions."""

import asyncio
import collections
import dataclasses
import datetime
import errno
import json
import pickle
import subprocess
import sys
import threading
import warnings
from decimal import Decimal
from pathlib import Path

import pytest

from meshd import AsyncClient, ItemFailedError
from tests.fleet.harness import PATIENCE

Point = collections.namedtuple("Point", "x y")
VALUES = [
    (1, 2),
    [(1,), {2}],
    {(1, 2): frozenset("a")},
    2**70,
    1j,
    Decimal("0.1"),
    Path("a"),
    bytearray(b"a"),
    Point(1, 2),
    collections.OrderedDict(b=1, a=2),
    datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
    {"$pickle": b"only data"},
    [{"$stored": "only data"}],
    "\udcff",
    None,
]


def test_values_keep_their_types_both_ways(client):
    back = list(client.map(lambda each: each, VALUES))
    assert [(type(each), repr(each)) for each in back] == [(type(each), repr(each)) for each in VALUES]


def test_a_closure_and_a_local_class_travel(client):
    @dataclasses.dataclass
    class Scaled:
        value: int

    factor = 3
    assert list(client.map(lambda each: Scaled(each.value * factor), [Scaled(2)])) == [Scaled(6)]
    factor = 4
    assert list(client.map(lambda each: Scaled(each.value * factor), [Scaled(2)])) == [Scaled(8)]


def test_large_closures_inputs_and_values_go_as_blobs(client):
    table, given = bytearray(range(256)) * 8192, [bytes([n]) * (3 << 20) for n in range(2)]
    same = list(client.map(lambda each: table + each, given)) == [table + each for each in given]
    assert same


def test_each_call_gets_its_own_copy_of_what_was_put(client):
    def spoil(given):
        first = given["data"][0]
        given["data"][0] = 9
        return first, len(given["data"])

    shared = client.put(bytearray(1 << 20))
    assert set(client.map(spoil, [{"data": shared}] * 6)) == {(0, 1 << 20)}
    assert list(client.map(lambda at: shared[at], [0, 1])) == [0, 0]
    with pytest.raises(TypeError, match="only by meshd"):
        pickle.dumps(shared)


def test_an_exception_comes_back_as_itself_with_the_remote_traceback(client):
    class PickyError(Exception):
        def __init__(self, what, why):
            super().__init__(f"{what}: {why}")
            self.why = why

    def refuse(_):
        raise PickyError("sample", "too small")

    with pytest.raises(PickyError, match="sample: too small") as raised:
        list(client.map(refuse, [0], attempts=1))
    assert raised.value.why == "too small"
    assert "in refuse" in str(raised.value.__cause__)
    assert isinstance(raised.value, ItemFailedError)
    assert raised.value.record["index"] == 0
    with pytest.raises(FileNotFoundError) as raised:
        list(client.map(lambda path: Path(path).read_text(), ["/absent"], attempts=1))
    assert (raised.value.errno, raised.value.filename) == (errno.ENOENT, "/absent")


@pytest.mark.parametrize("error", [StopIteration(), SystemExit(0)], ids=repr)
def test_an_exception_cannot_end_the_callers_loop_as_if_all_were_well(client, error):
    def fail(_):
        raise error

    with pytest.raises(ItemFailedError):
        list(client.map(fail, [0], attempts=1))


def test_what_cannot_be_pickled_is_named(client):
    with pytest.raises(TypeError, match="lock"):
        client.map(lambda each: each, [threading.Lock()])
    with pytest.raises(ItemFailedError, match=r"its value cannot be sent.*lock"):
        list(client.map(lambda _: threading.Lock(), [0], attempts=1))


def test_prints_and_warnings_reach_the_caller(client, capsys):
    def talk(number):
        print(f"working on {number}")
        warnings.warn("mind the gap", stacklevel=1)
        return number

    assert list(client.map(talk, range(2), progress=True)) == [0, 1]
    out, err = capsys.readouterr()
    assert out == "working on 0\nworking on 1\n"
    assert "UserWarning: mind the gap" in err
    assert "] 2 of 2" in err


def test_other_readers_get_plain_data_and_never_unpickle(team, client, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    job = client.submit(function=lambda n: [(1, 2), Trap()][n], count=2, user="ada")
    job.wait()
    printed = team.cli("results", job.id, "--json").json_lines()
    for records in (team.records(job.id), printed, list(client.job(job.id).results())):
        assert records[0]["value"] == [1, 2]
        assert "Trap" in records[1]["value"]
    assert not (tmp_path / "unpickled").exists()
    assert next(job.results())["value"] == (1, 2)


def test_the_async_client_maps_a_closure_over_a_generator(team):
    async def main():
        async with AsyncClient(team.url) as fleet:
            return [each async for each in fleet.map(lambda n: (n, n), (n for n in range(300)))]

    assert asyncio.run(main()) == [(n, n) for n in range(300)]


def test_own_modules_travel_when_the_member_has_no_copy_and_follow_an_edit(team, tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("import rates\ndef scale(n):\n    return n * rates.RATE\n")
    (tmp_path / "rates.py").write_text("RATE = 2\n")
    script = """
import importlib, json, pathlib, shutil, sys
import lab, rates
from meshd import Client
with Client(sys.argv[1]) as fleet:
    first = list(fleet.map(lab.scale, [5]))
    pathlib.Path("rates.py").write_text("RATE = 30\\n")
    importlib.reload(rates), importlib.reload(lab)
    gate = fleet.submit(command=["sh", "-c", "until [ ! -e lab ]; do sleep 0.05; done"])
    job = fleet.submit(function=lambda n: (lab.scale(n), lab.__file__), inputs=[5], after=[gate.id])
    shutil.rmtree("lab")
    print(json.dumps([first, next(job.results())["value"]]))
"""
    ran = subprocess.run(
        [sys.executable, "-c", script, team.url], cwd=tmp_path, capture_output=True, timeout=PATIENCE
    )
    assert ran.returncode == 0, ran.stderr.decode()
    first, (second, place) = json.loads(ran.stdout)
    assert (first, second) == ([10], 150)
    assert not place.startswith(str(tmp_path))

from collections.abc import Iterator

import pytest

from meshd import Client
from tests.fleet.conftest import PATIENT
from tests.fleet.harness import Fleet


@pytest.fixture(scope="session")
def _pair(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    with Fleet(tmp_path_factory.mktemp("pair"), timings=PATIENT) as fleet:
        fleet.start("a", "b", cpus=2, memory="1GiB")
        yield fleet


@pytest.fixture
def pair(_pair: Fleet) -> Iterator[Fleet]:
    """A shared fleet of `a` and `b`, each with two CPUs and 1 GiB."""
    yield _pair
    for job in reversed(_pair.api("jobs")["jobs"]):
        _pair.api("cancel", job=job["id"])
        _pair.wait(job["id"])
    for job in _pair.api("jobs")["jobs"]:
        _pair.api("forget", job=job["id"])
    for daemon in _pair.daemons.values():
        assert daemon.running


@pytest.fixture
def client(pair: Fleet, tmp_path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Client]:
    """It works in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    with Client(pair.url) as connected:
        yield connected


@pytest.fixture
def meshd(pair: Fleet, tmp_path):
    """The command, in the test's own folder."""
    return lambda *args, **options: pair.cli(*args, **{"cwd": tmp_path} | options)

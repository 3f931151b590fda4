from collections.abc import Iterator

import pytest

from meshd import Client
from tests.fleet.conftest import PATIENT
from tests.fleet.harness import Fleet


@pytest.fixture(scope="session")
def _lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    small = {"limits": {"job_bytes": "8MiB"}, "files": {"cache_bytes": "4MiB", "checkpoint_bytes": "2MiB"}}
    with Fleet(tmp_path_factory.mktemp("lab"), timings=PATIENT, **small) as fleet:
        fleet.add("one")
        fleet.add("two", cpus=2)
        fleet.wait_up(*fleet.daemons)
        yield fleet


@pytest.fixture
def lab(_lab: Fleet) -> Iterator[Fleet]:
    """A shared fleet with small limits. `one` has one CPU, and `two` has two."""
    yield _lab
    for job in _lab.api("jobs")["jobs"]:
        _lab.api("cancel", job=job["id"])
        _lab.wait(job["id"])
        _lab.ask("forget", {"job": job["id"]})
    for name, daemon in _lab.daemons.items():
        _lab.api("uncordon", member=name)
        assert daemon.running


@pytest.fixture
def client(lab: Fleet, tmp_path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Client]:
    """It works in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    with Client(lab.url) as connected:
        yield connected

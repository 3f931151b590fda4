from collections.abc import Iterator

import pytest

from tests.fleet.devices.lab import Lab
from tests.fleet.harness import Fleet


@pytest.fixture(scope="module")
def _lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Lab]:
    devices = {"period": 0.4, "timeout": 60, "stable_after": 0.5}
    timings = {"lost_after": 30, "lease": 40}
    with Fleet(tmp_path_factory.mktemp("lab"), cpus=16, devices=devices, timings=timings) as fleet:
        yield Lab(fleet)


@pytest.fixture
def lab_fleet(_lab: Lab) -> Fleet:
    """As an argument of a test's fixture, its logs are shown when the test fails."""
    return _lab.fleet


@pytest.fixture
def lab(_lab: Lab, lab_fleet: Fleet) -> Iterator[Lab]:
    """Each test starts with every device healthy and free."""
    _lab.wait_until_free()
    yield _lab
    jobs = [job["id"] for job in lab_fleet.api("jobs")["jobs"] if job["state"] in ("waiting", "running")]
    for job in reversed(jobs):
        lab_fleet.api("cancel", job=job)
    _lab.mend()
    assert not any("Traceback" in daemon.log() for daemon in lab_fleet.daemons.values())

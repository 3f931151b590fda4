from collections.abc import Iterator

import pytest

from tests.fleet.faults.workload import TIMINGS
from tests.fleet.harness import Fleet

# Below the harness's own ports. The members share the range, as daemons on one machine do by default.
PORTS = [10_000, 14_999]


@pytest.fixture(scope="session")
def _four(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    with Fleet(tmp_path_factory.mktemp("four"), timings=TIMINGS, ports=PORTS) as fleet:
        fleet.start("a", "b", "c", "d")
        yield fleet


@pytest.fixture
def four(_four: Fleet) -> Iterator[Fleet]:
    """Four members of one CPU, shared between tests. Each test finds them all up, with nothing to do."""
    for daemon in _four.daemons.values():
        if not daemon.running:
            daemon.start()
    _four.wait_up(*_four.daemons)
    yield _four
    for job in _four.api("jobs")["jobs"]:
        if job["state"] in ("waiting", "running", "cancelling"):
            _four.api("cancel", job=job["id"])
            _four.wait(job["id"])
    for daemon in _four.daemons.values():
        assert not [line for line in daemon.log().splitlines() if line.startswith("Traceback")]

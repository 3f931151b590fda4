import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.fleet.conftest import PATIENT
from tests.fleet.harness import Fleet
from tests.fleet.programs import WORKLOADS
from tests.hardware.machine import Machine

PROGRAMS = {
    "noisy": {"resident": [sys.executable, "-u", "noisy.py"], "cwd": WORKLOADS},
    "holder": {"function": "holder:sees", "cwd": str(Path(__file__).parent)},
    "script": {"command": [sys.executable, "mine.py"]},
    "module": {"command": [sys.executable, "-um", "mine"]},
    "echo": {"command": ["echo", "{}"]},
}


@pytest.fixture(scope="session")
def _solo(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    with Fleet(tmp_path_factory.mktemp("solo"), programs=PROGRAMS, timings=PATIENT) as fleet:
        machine = Machine(fleet.folder / "machine")
        machine.amd(2)
        port = fleet.reserve_port()
        fleet.start("a", cpus=4, host_root=machine.root, ports=[port, port])
        yield fleet


@pytest.fixture
def solo(_solo: Fleet) -> Iterator[Fleet]:
    """The member `a`, shared between tests: four CPUs, two made-up AMD cards, and one port to give."""
    yield _solo
    for job in _solo.api("jobs")["jobs"]:
        if job["state"] in ("waiting", "running", "cancelling"):
            _solo.api("cancel", job=job["id"])
            _solo.wait(job["id"])
    assert _solo.daemons["a"].running

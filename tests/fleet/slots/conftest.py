import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.fleet.conftest import PATIENT
from tests.fleet.harness import Fleet
from tests.fleet.programs import WORKLOADS

PROGRAMS = {
    "noisy": {"resident": [sys.executable, "-u", "noisy.py"], "cwd": WORKLOADS},
    "holder": {"function": "holder:sees", "cwd": str(Path(__file__).parent)},
    "echo": {"command": ["echo", "{}"]},
}


def add_cards(root: Path, count: int) -> None:
    for number in range(count):
        node = root / f"sys/class/kfd/kfd/topology/nodes/{number}"
        node.mkdir(parents=True)
        facts = {"simd_count": 8, "drm_render_minor": 128 + number, "local_mem_size": 16 << 30}
        (node / "properties").write_text("".join(f"{name} {value}\n" for name, value in facts.items()))


@pytest.fixture(scope="session")
def _solo(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    with Fleet(tmp_path_factory.mktemp("solo"), programs=PROGRAMS, timings=PATIENT) as fleet:
        add_cards(fleet.folder / "root", 2)
        port = fleet.reserve_port()
        fleet.start("a", cpus=4, host_root=fleet.folder / "root", ports=[port, port])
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

from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.fleet.conftest import PATIENT
from tests.fleet.harness import Fleet
from tests.fleet.models.calling import Gateway, chat_engine
from tests.fleet.models.hub import Hub


@pytest.fixture(scope="module")
def hub() -> Iterator[Hub]:
    with Hub() as running:
        yield running


@pytest.fixture(scope="module")
def _pair(tmp_path_factory: pytest.TempPathFactory, hub: Hub) -> Iterator[Fleet]:
    folder = tmp_path_factory.mktemp("pair")
    (folder / "gates").mkdir()
    settings = {"timings": PATIENT, "ports": [13_000, 13_999], "models": {"cache_bytes": "12MiB"}}
    with Fleet(folder, engines=chat_engine(folder / "gates"), **settings) as fleet:
        fleet.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf")}
        fleet.start("a", "b")
        yield fleet


@pytest.fixture
def pair(_pair: Fleet) -> Iterator[Fleet]:
    """Members a and b, with a CPU each and the stand-in that streams."""
    yield _pair
    for job in _pair.api("jobs")["jobs"]:
        _pair.api("cancel", job=job["id"])
        _pair.wait(job["id"])
    for name in _pair.daemons:
        _pair.api("uncordon", member=name)
    for file in (_pair.folder / "gates").iterdir():
        file.unlink()
    assert not any("Traceback" in daemon.log() for daemon in _pair.daemons.values())


@pytest.fixture
def gates(pair: Fleet) -> Path:
    return pair.folder / "gates"


@pytest.fixture(scope="module")
def gateway(_pair: Fleet) -> Iterator[Gateway]:
    yield (started := Gateway.start(_pair))
    started.process.terminate()
    assert b"Traceback" not in started.process.communicate()[1]
    assert started.process.returncode == 0

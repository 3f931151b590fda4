import sys
import textwrap
from collections.abc import Iterator

import pytest

from meshd import Client
from tests.fleet.conftest import PATIENT
from tests.fleet.harness import Fleet
from tests.fleet.programs import PROGRAMS

# A resident that leaves a file for each item, and says goodbye in $FAREWELL when its input ends.
SCRIBE = [
    sys.executable,
    "-c",
    """
import json, os, sys
input()
for item in map(json.loads, sys.stdin):
    open(f"{item['index']}.out", "w").close()
    print(json.dumps({"index": item["index"], "value": None}), flush=True)
print("ending", flush=True)
open(os.environ["FAREWELL"], "w").close()
""",
]


@pytest.fixture(scope="session")
def _desk(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    programs = PROGRAMS | {"mask": {"command": ["sh", "-c", "umask"]}, "scribe": {"resident": SCRIBE}}
    with Fleet(tmp_path_factory.mktemp("desk"), programs=programs, timings=PATIENT) as fleet:
        fleet.start("a", cpus=4, limits={"job_bytes": "64MiB"})
        yield fleet


@pytest.fixture
def desk(_desk: Fleet) -> Iterator[Fleet]:
    """A shared fleet of the member `a`, with four CPUs and a quota of 64 MiB a job."""
    yield _desk
    for job in _desk.api("jobs")["jobs"]:
        _desk.api("cancel", job=job["id"])
        _desk.wait(job["id"])
        _desk.ask("forget", {"job": job["id"]})
    _desk.api("uncordon", member="a")
    assert _desk.daemons["a"].running


@pytest.fixture
def client(desk: Fleet, tmp_path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Client]:
    """It works in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    with Client(desk.url) as connected:
        yield connected


@pytest.fixture
def run(desk: Fleet, tmp_path):
    """`meshd run` in the test's own folder."""
    return lambda *args, **options: desk.cli("run", *args, cwd=tmp_path, **options)


@pytest.fixture
def work(tmp_path):
    """Writes the module `work` in the test's own folder."""
    return lambda source: (tmp_path / "work.py").write_text(textwrap.dedent(source))

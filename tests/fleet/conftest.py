from collections.abc import Iterator

import pytest

from tests.fleet.harness import Fleet
from tests.fleet.programs import PROGRAMS, WORKLOADS, Gate

# On an overloaded machine, a member taken for lost would run items twice and confuse the counts.
PATIENT = {"lost_after": 30, "lease": 40}


@pytest.fixture(scope="session")
def _team(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    def paced(seconds: float) -> dict[str, object]:
        return {"paced": {"function": "calls:paced", "cwd": WORKLOADS, "env": {"PACE": str(seconds)}}}

    with Fleet(tmp_path_factory.mktemp("team"), programs=PROGRAMS, timings=PATIENT) as fleet:
        fleet.env["DAEMON_SECRET"] = "not for items"
        fleet.add("fast", labels={"room": "lab1"}, programs=paced(0.005))
        fleet.add("slow", labels={"room": "lab2"}, programs=paced(0.1))
        fleet.add("strict", cpus=2, allow_adhoc=False, programs=paced(0.1))
        fleet.wait_up(*fleet.daemons)
        yield fleet


@pytest.fixture
def team(_team: Fleet) -> Iterator[Fleet]:
    """A fleet that tests share. `fast` and `slow` have a CPU each; `strict` has two, for named programs.

    It starts each test with no jobs. Whatever the test did, every daemon must come through unharmed.
    """
    read = {name: len(daemon.log()) for name, daemon in _team.daemons.items()}
    yield _team
    for job in _team.api("jobs")["jobs"]:
        if job["state"] in ("waiting", "running", "cancelling"):
            _team.api("cancel", job=job["id"])
            _team.wait(job["id"])
        _team.ask("forget", {"job": job["id"]})
    for name, daemon in _team.daemons.items():
        assert daemon.running
        own_lines = [line for line in daemon.log()[read[name] :].splitlines() if "program output" not in line]
        assert not any("Traceback" in line for line in own_lines)


@pytest.fixture
def gate(tmp_path_factory: pytest.TempPathFactory) -> Gate:
    return Gate(tmp_path_factory.mktemp("gate"))

"""Models on real daemons, with AMD cards made of files and a stand-in for the engine."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from meshd_protocol.limits import GIB
from tests.fleet.conftest import PATIENT
from tests.fleet.harness import Fleet, Json, wait_until
from tests.model_files import BLOCKS, write_gguf
from tests.unit.serving.placement.fleets import llama

# Each process resolves it from its own directory, so the daemons have this model and a client need not.
MEMBERS_ONLY = "/proc/self/cwd/tiny.gguf"


def amd_host(root: Path, *gib: int) -> Path:
    for node, size in enumerate(gib):
        (folder := root / f"sys/class/kfd/kfd/topology/nodes/{node}").mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count 64\nlocal_mem_size {size * GIB}\n")
    return root


@pytest.fixture(scope="module")
def _lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    ports = [14_000, 14_999]
    with Fleet(tmp_path_factory.mktemp("lab"), timings=PATIENT, allow_adhoc=False, ports=ports) as fleet:
        write_gguf(fleet.folder / "tiny.gguf")
        (gates := fleet.folder / "gates").mkdir()
        server, rpc = (
            [sys.executable, Path(__file__).with_name("stand_in.py"), role, gates]
            for role in ("server", "rpc")
        )
        fleet.add("main", host_root=amd_host(fleet.folder / "main", 12, 12), engines={"llama.cpp": server})
        fleet.add("helper", host_root=amd_host(fleet.folder / "helper", 11), engines={"llama.cpp-rpc": rpc})
        fleet.wait_up("main", "helper")
        wait_until(lambda: all(each["devices"] for each in fleet.members().values()), "the devices")
        yield fleet


@pytest.fixture
def lab(_lab: Fleet) -> Iterator[Fleet]:
    yield _lab
    for job in _lab.api("jobs")["jobs"]:
        if job["state"] in ("waiting", "running"):
            _lab.api("cancel", job=job["id"])
            _lab.wait(job["id"])
    for file in (_lab.folder / "gates").iterdir():
        file.unlink()


def engine(fleet: Fleet, job: int) -> Json | None:
    """What the ready replica says of itself."""
    for endpoint in fleet.api("endpoints", job=job)["endpoints"]:
        if endpoint["ready"]:
            with build_opener(ProxyHandler({})).open(endpoint["url"]) as answer:
                return json.load(answer)
    return None


def test_a_member_sizes_a_model_and_its_replica_is_ready_only_once_it_has_loaded(lab: Fleet) -> None:
    gates = lab.folder / "gates"
    job = lab.submit(model={"engine": "llama.cpp", "path": str(lab.folder / "tiny.gguf")})
    wait_until(
        lambda: (gates / "refusals").exists() and len((gates / "refusals").read_text()) > 2, "health checks"
    )
    assert not any(each["ready"] for each in lab.api("endpoints", job=job)["endpoints"])
    (gates / "let it load").touch()
    served = wait_until(lambda: engine(lab, job), "the replica")
    assert (served["flags"]["--n-gpu-layers"], served["flags"]["--ctx-size"]) == (str(BLOCKS + 1), "4096")
    assert (served["flags"]["--host"], served["devices"]) == ("127.0.0.1", "0")
    assert "numpy" not in Path(f"/proc/{lab.daemons['main'].pid}/maps").read_text()


def test_plan_has_a_member_size_a_path_that_the_client_lacks(lab: Fleet, tmp_path: Path) -> None:
    (tmp_path / "job.json").write_text(json.dumps({"model": {"engine": "llama.cpp", "path": MEMBERS_ONLY}}))
    plan = lab.cli("plan", "job.json", "--json", cwd=tmp_path).json()
    assert [(each["member"], each["layers"]) for each in plan["candidates"]] == [
        ("main", {"0": BLOCKS + 1}),
        ("main", {"1": BLOCKS + 1}),
    ]


@pytest.mark.parametrize(
    ("name", "cause"), [("main.toml", "is not a GGUF file"), ("absent.gguf", "is missing")]
)
def test_a_model_that_no_member_can_read_fails_with_the_cause(lab: Fleet, name: str, cause: str) -> None:
    status = lab.wait(lab.submit(model={"engine": "llama.cpp", "path": str(lab.folder / name)}))
    assert status["state"] == "failed"
    assert cause in status["reason"]


def test_a_distributed_model_waits_for_its_subordinate_and_restarts_with_it(lab: Fleet) -> None:
    gates = lab.folder / "gates"
    (gates / "let it load").touch()
    job = lab.submit(model=llama(30, distributed=True, ram=0))
    wait_until((gates / "rpc started").exists, "the subordinate")
    wait_until(
        lambda: any("after_peers.py" in " ".join(each.cmdline()) for each in lab.processes()),
        "the main to wait",
    )
    (gates / "let rpc listen").touch()
    first = wait_until(lambda: engine(lab, job), "the replica")
    (subordinate,) = first["subordinates"]
    assert (first["flags"]["--tensor-split"], first["devices"], subordinate["devices"]) == (
        "10,10,11",
        "0,1",
        "0",
    )
    assert (gates / "starts").read_text() == "."
    claimed = {
        name: [each["claimed"] // GIB for each in view["devices"]] for name, view in lab.members().items()
    }
    assert claimed == {"helper": [11], "main": [11, 12]}

    os.kill(subordinate["pid"], signal.SIGKILL)
    wait_until(lambda: (gates / "starts").read_text() == "..", "the main to start again")
    assert wait_until(lambda: engine(lab, job), "the new replica")["pid"] != first["pid"]

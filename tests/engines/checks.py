"""llama.cpp's real server on a real fleet. `make test-llama` runs these; `make test` does not."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest

from meshd.serving.engines import EngineParams, build_command
from meshd.serving.sizing import sized
from meshd_protocol.limits import MIB
from meshd_protocol.placement import ModelSpec
from tests.fleet.harness import Fleet, Json, Sandbox, Service, is_running, wait_until
from tests.model_files import write_gguf
from tests.unit.serving.placement.fleets import llama, member, place


@pytest.fixture(scope="module")
def server() -> str:
    found = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
    assert found, "put llama.cpp's llama-server on PATH, or name it in LLAMA_SERVER"
    return os.path.abspath(found)


def complete(url: str) -> Json:
    body = json.dumps({"prompt": "Hello", "n_predict": 8, "temperature": 0, "ignore_eos": True}).encode()
    request = Request(f"{url}/completion", body, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as answer:
        return json.load(answer)


def logged_mib(log: str, buffer: str) -> float:
    return float(re.findall(rf"CPU {buffer} buffer size = +([0-9.]+) MiB", log)[-1])


def test_a_model_is_served_and_moves_when_its_member_is_killed(
    make_fleet: Callable[..., Fleet], server: str, tmp_path: Path
) -> None:
    fleet = make_fleet(engines={"llama.cpp": [server, "--verbose"]}, allow_adhoc=False)
    fleet.start("a", "b")
    model = {
        "engine": "llama.cpp",
        "path": str(write_gguf(tmp_path / "m.gguf")),
        "context": 2048,
        "cpu_offload": True,
    }
    (file := tmp_path / "job.json").write_text(json.dumps({"model": model}))
    plan = fleet.cli("plan", file, "--json").json()
    job = int(fleet.cli("submit", "--file", file).text)

    (url,) = fleet.cli("endpoints", job, "--wait").text.split()
    first = complete(url)
    assert (first["tokens_predicted"], len(first["content"])) == (8, 8)
    cache = plan["model"]["layers"] * plan["model"]["kv_bytes_per_layer"]
    assert cache / MIB == logged_mib(fleet.cli("logs", job).text, "KV") == 4

    (endpoint,) = fleet.api("endpoints", job=job)["endpoints"]
    home = fleet.daemons[endpoint["member"]]
    (engine,) = (each for each in home.descendants() if each.cmdline()[:1] == [server])
    assert engine.memory_info().rss < plan["candidates"][0]["ram"]
    listening = [each.laddr for each in engine.net_connections() if each.status == psutil.CONN_LISTEN]
    assert [f"http://{host}:{port}" for host, port in listening] == [url]

    home.kill()
    wait_until(lambda: not is_running(engine), "the engine to die with its member")
    wait_until(
        lambda: any(each["member"] != home.name for each in fleet.api("endpoints", job=job)["endpoints"]),
        "the other member to take over",
    )
    (url,) = fleet.cli("endpoints", job, "--wait").text.split()
    assert complete(url)["content"] == first["content"]


def start(sandbox: Sandbox, server: str, model: ModelSpec, placed: Json, *devices: float) -> str:
    """Starts the engine as a member with these devices would, and gives its log once it is serving."""
    best = place(placed, member("a", *devices))[0]
    params = EngineParams(model, best, 0, [], sandbox.reserve_port(), "127.0.0.1", ["--verbose"], 1)
    command = build_command(params, {"llama.cpp": [server]})
    engine = Service(sandbox, "engine", *command.argv)
    engine.env = command.env
    engine.start()
    wait_until(lambda: "server is listening" in engine.log() or not engine.running, "the engine")
    assert engine.running, engine.log()[-2000:]
    return engine.log()


@pytest.mark.parametrize(
    ("shape", "context"),
    [
        ({}, None),
        ({"tied": True}, 1000),
        ({"head_length": 64}, 2048),
        ({"kv_heads": [4, 8, 2, 4]}, 2048),
        ({"tensors_a_file": 15}, 512),
    ],
)
def test_the_kv_estimate_is_what_the_engine_allocates(
    sandbox: Sandbox, server: str, tmp_path: Path, shape: Json, context: int | None
) -> None:
    path = write_gguf(tmp_path / "m.gguf", **shape)
    model = sized(ModelSpec(engine="llama.cpp", path=str(path), context=context, cpu_offload=True))
    log = start(sandbox, server, model, model.model_dump(exclude_defaults=True))
    assert model.layers * model.kv_bytes_per_layer / MIB == logged_mib(log, "KV")
    assert model.unified_overhead / MIB >= logged_mib(log, "compute")


@pytest.mark.parametrize("devices", [(4, 4), (2, 2)], ids=["split", "partial"])
def test_the_engine_accepts_the_arguments_for_devices(
    sandbox: Sandbox, server: str, tmp_path: Path, devices: tuple[float, ...]
) -> None:
    """A build for CPUs parses them and then has nothing to offload to."""
    model = ModelSpec(engine="llama.cpp", path=str(write_gguf(tmp_path / "m.gguf")), context=512)
    assert "model loaded" in start(sandbox, server, model, llama(4, cpu_offload=True), *devices)

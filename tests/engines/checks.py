"""llama.cpp's real server on a real fleet. `make test-llama` runs these; `make test` does not."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest

from meshd.serving.engines import EngineParams, build_command
from meshd.serving.sizing import sized
from meshd_protocol.limits import MIB
from meshd_protocol.placement import ModelSpec
from tests.fleet.harness import Fleet, Json, Sandbox, Service, is_running, wait_until
from tests.model_files import write_family, write_gguf
from tests.unit.serving.placement.fleets import llama, member, place


def complete(url: str, key: str) -> Json:
    body = json.dumps({"prompt": "Hello", "n_predict": 8, "temperature": 0, "ignore_eos": True}).encode()
    request = Request(
        f"{url}/completion", body, {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    )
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
    key = fleet.api("endpoints", job=job)["key"]
    with pytest.raises(HTTPError, match="401"):
        complete(url, "another")
    first = complete(url, key)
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
    assert complete(url, key)["content"] == first["content"]


def start(sandbox: Sandbox, server: str, model: ModelSpec, placed: Json, *devices: float) -> str:
    """Starts the engine as a member with these devices would, and gives its log once it is serving."""
    best = place(placed, member("a", *devices))[0]
    params = EngineParams(model, best, 0, [], sandbox.reserve_port(), "127.0.0.1", ["--verbose"], 1)
    command = build_command(params, {"llama.cpp": [server]})
    argv = command.argv
    if devices:
        # A build for CPUs knows no device's name.
        argv[argv.index("--device") + 1] = "none"
    engine = Service(sandbox, "engine", *argv)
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


@pytest.mark.parametrize("architecture", ["gemma3", "deepseek2", "qwen3next"])
def test_so_is_that_of_windows_latent_attention_and_recurrent_blocks(sandbox, server, tmp_path, architecture):
    path = write_family(tmp_path / "m.gguf", architecture)
    model = sized(ModelSpec(engine="llama.cpp", path=str(path), context=16384, cpu_offload=True))
    log = start(sandbox, server, model, model.model_dump(exclude_defaults=True))
    allocated = sum(map(float, re.findall(r"CPU (?:KV|RS) buffer size = +([0-9.]+) MiB", log)))
    assert model.layers * model.kv_bytes_per_layer / MIB == pytest.approx(allocated, abs=0.01)


@pytest.mark.parametrize("devices", [(4, 4), (2, 2)], ids=["split", "partial"])
def test_the_engine_accepts_the_arguments_for_devices(
    sandbox: Sandbox, server: str, tmp_path: Path, devices: tuple[float, ...]
) -> None:
    """A build for CPUs parses them and then has nothing to offload to."""
    model = ModelSpec(engine="llama.cpp", path=str(write_gguf(tmp_path / "m.gguf")), context=512)
    assert "model loaded" in start(sandbox, server, model, llama(4, cpu_offload=True), *devices)

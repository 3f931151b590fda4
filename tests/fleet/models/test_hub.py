import json
from pathlib import Path

import pytest

from meshd_protocol.limits import MIB
from tests.fleet.harness import wait_until
from tests.fleet.models.calling import ready_on
from tests.fleet.models.hub import COMMIT
from tests.model_files import BLOCKS, write_gguf, write_safetensors
from tests.model_shapes import CONFIGS

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def weights(tmp_path_factory) -> bytes:
    """A little under 5 MiB, so a member's cache holds two."""
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf").read_bytes()


def submit(pair, name: str, *options: object, **more) -> int:
    return int(pair.cli("submit", "--model", f"hf:{name}/m.gguf", "--cpu-offload", *options, **more).text)


def stop(pair, job: int) -> None:
    pair.api("cancel", job=job)
    pair.wait(job)


def test_a_model_is_sized_from_its_header_fetched_once_and_then_goes_where_it_is(pair, hub, gateway, weights):
    hub.repositories["org/once"] = {"m.gguf": weights, "other.gguf": b"GGUF"}
    model = {"engine": "llama.cpp", "path": "hf:org/once/m.gguf", "cpu_offload": True}
    plan = pair.cli("plan", "-", "--json", stdin=json.dumps({"model": model}).encode()).json()["model"]
    assert (plan["layers"], plan["commit"], plan["download_bytes"]) == (BLOCKS, COMMIT, len(weights))
    assert hub.sent.pop("org/once") == MIB

    job = submit(pair, "org/once", "--member", "b", env={"HF_TOKEN": "mine"})
    assert Path(gateway.answer("m")["file"]).read_bytes() == weights
    assert (hub.sent.pop("org/once"), hub.tokens["org/once"]) == (MIB + len(weights), {None})
    assert pair.members()["b"]["models"] == ["hf:org/once/m.gguf"]
    stop(pair, job)
    pair.submit(model=model, name="again")
    assert gateway.answer("again")["member"] == "b"
    assert hub.sent["org/once"] == MIB


def test_a_download_shows_its_progress_and_goes_on_where_it_was_stopped_or_cut(pair, hub, gateway, weights):
    hub.repositories["org/cut"], hub.stall_at = {"m.gguf": weights}, 3 * MIB

    def fetched(job: int, least: int) -> bool:
        shown = pair.status(job)["transfers"]
        return any(each["done"] >= least and each["size"] == len(weights) for each in shown)

    first = submit(pair, "org/cut", "--member", "a")
    wait_until(lambda: fetched(first, 3 * MIB), "the first part")
    stop(pair, first)
    hub.stall_at = 4 * MIB
    second = submit(pair, "org/cut", "--member", "a")
    wait_until(lambda: fetched(second, 4 * MIB), "the second part")
    hub.go_on.set()
    assert Path(gateway.answer("m")["file"]).read_bytes() == weights
    # Two headers, and what the first process had not written out.
    assert hub.sent["org/cut"] <= len(weights) + 2 * MIB + 8192


def test_the_cache_drops_the_longest_unused_and_refuses_what_cannot_fit(pair, hub, weights):
    for name in ("org/one", "org/two", "org/three"):
        hub.repositories[name] = {"m.gguf": weights}
    kept = submit(pair, "org/one", "--member", "a", "--cpus", 0.5)
    wait_until(lambda: ready_on(pair, kept), "the first")
    for name in ("org/two", "org/three"):
        job = submit(pair, name, "--member", "a", "--cpus", 0.5)
        wait_until(lambda: ready_on(pair, job), name)  # noqa: B023
        stop(pair, job)
    assert pair.members()["a"]["models"] == ["hf:org/one/m.gguf", "hf:org/three/m.gguf"]
    hub.repositories["org/large"] = {"m.gguf": weights + bytes(4 * MIB)}
    assert (
        "raise [models] cache_bytes"
        in pair.wait(submit(pair, "org/large", "--member", "a", "--cpus", 0.5))["reason"]
    )
    assert len(pair.members()["a"]["models"]) == 2


def test_a_token_goes_only_with_a_gated_model_and_reaches_no_engine_or_log(pair, hub, gateway, weights):
    hub.repositories["org/gated"], hub.gates["org/gated"] = {"m.gguf": weights}, "hf_secret"
    assert "needs your token" in pair.cli("submit", "--model", "hf:org/gated/m.gguf", code=2).stderr
    job = submit(pair, "org/gated", "--member", "b", env={"HF_TOKEN": "hf_secret"})
    answer = gateway.answer("m")
    assert Path(answer["file"]).parents[1].stat().st_mode & 0o777 == 0o700
    shown = [
        answer,
        pair.members(),
        pair.api("services"),
        pair.api("status", job=job, index=0),
        *pair.logs(1000),
    ]
    assert "hf_secret" not in str(shown)
    assert "gated" not in str(pair.members()["b"]["models"])
    stop(pair, job)
    figures = {"engine": "llama.cpp", "layers": 1, "layer_bytes": 1, "cpu_offload": True, "commit": COMMIT}
    without = pair.submit(model=figures | {"path": "hf:org/gated/m.gguf"}, members=["b"])
    assert "needs your token" in pair.wait(without)["reason"]


def test_a_file_that_arrives_damaged_is_not_served(pair, hub, weights, monkeypatch):
    hub.repositories["org/damaged"] = {"m.gguf": weights}
    monkeypatch.setattr(hub, "damaged", True)
    assert "was damaged on its way" in pair.wait(submit(pair, "org/damaged", "--member", "b"))["reason"]


def test_a_folder_counts_one_copy_of_its_weights_and_a_wrong_name_gets_its_fix(pair, hub, tmp_path):
    write_safetensors(tmp_path / "w", {"all": 2 * MIB})
    config, tensors = json.dumps(CONFIGS["Phi-4"]).encode(), (tmp_path / "w").read_bytes()
    copies = dict.fromkeys(
        ("model.safetensors", "consolidated.safetensors", "original/x.pth", "x.bin"), tensors
    )
    hub.repositories |= {
        "org/folder": {"config.json": config} | copies,
        "org/ggufs": {"a.gguf": b"", "b.gguf": b""},
    }
    document = json.dumps({"model": {"engine": "vllm", "path": "hf:org/folder"}}).encode()
    model = pair.cli("plan", "-", "--json", stdin=document).json()["model"]
    assert (model["weight_bytes"], model["kv_heads"], model["download_bytes"]) == (
        2 * MIB,
        10,
        len(config + tensors),
    )
    for name, fix in (
        ("org/ggufs", "hf:org/ggufs/FILE: a.gguf, b.gguf"),
        ("org/none", "check its name"),
        ("org/../x", "hf:ORG/REPO"),
    ):
        assert fix in pair.cli("submit", "--model", f"hf:{name}", code=2).stderr

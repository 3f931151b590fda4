"""vLLM's own code judges our arguments. `make test-vllm` runs these."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from meshd.serving.engines import EngineParams, build_command
from meshd.serving.placement.vllm import loads_in_parallel
from meshd.serving.sizing import sized
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec
from meshd_protocol.resources import Peer
from tests.model_shapes import CONFIGS, write_model
from tests.unit.serving.placement.fleets import member, place

QUIET = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
COUNTS = (2, 3, 4, 5, 8)


def under_vllm(script: str, given: object, **env: str):
    assert "VLLM" in os.environ, "name vLLM's program in VLLM"
    argv = [Path(os.environ["VLLM"]).with_name("python"), Path(__file__).with_name(script)]
    done = subprocess.run(
        argv,
        input=json.dumps(given),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | QUIET | env,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def commands(model: ModelSpec, *members):
    best = place(model.model_dump(exclude_defaults=True), *members, needs={"vram": 80 * GIB})[0]
    peers = [Peer(member=part.member, address="127.0.0.1", port=20000) for part in best.parts]
    for rank in range(len(peers)):
        yield build_command(
            EngineParams(model, best, rank, peers, 20000, "127.0.0.1", [], 1), {"vllm": ["vllm"]}
        )


@pytest.fixture(scope="module")
def models(tmp_path_factory) -> dict[str, ModelSpec]:
    folders = {name: write_model(tmp_path_factory.mktemp("model"), name, GIB) for name in CONFIGS}
    return {
        name: sized(ModelSpec(engine="vllm", path=str(each), distributed=True))
        for name, each in folders.items()
    }


def test_vllm_builds_each_model_as_it_is_placed_on_four_cards_of_one_member_or_two(models):
    fleets = [member("a", 24, 24, 24, 24)], [member("a", 24, 24), member("b", 24, 24)]
    lines = [
        each.argv[1:] for model in models.values() for fleet in fleets for each in commands(model, *fleet)
    ]
    verdicts = under_vllm("vllm_judge.py", lines)
    assert [(line, each) for line, each in zip(lines, verdicts, strict=True) if "error" in each] == []
    assert {each["dtype"] for each in verdicts} == {"torch.bfloat16", "torch.float16"}


def test_the_counts_that_are_taken_to_load_are_those_that_vllm_builds(models):
    cases = [(name, count) for name in models for count in COUNTS]
    lines = [["serve", models[name].path, "--tensor-parallel-size", str(count)] for name, count in cases]
    verdicts = dict(zip(cases, under_vllm("vllm_judge.py", lines), strict=True))
    differing = {
        (name, count): verdict.get("error")
        for (name, count), verdict in verdicts.items()
        if loads_in_parallel(models[name], count) == ("error" in verdict)
    }
    # The latest vLLM cuts the experts' FP8 blocks smaller where need be. Earlier ones crash there.
    assert differing.keys() <= {("Qwen3-30B-A3B-FP8", 4), ("Qwen3-30B-A3B-FP8", 8)}
    assert not any(differing.values())


def test_with_our_middleware_only_health_is_open(models):
    (command,) = commands(models["Llama-3.1-8B"], member("a", 96))
    statuses = under_vllm("vllm_routes.py", command.argv[1:], VLLM_API_KEY="right", **command.env)
    assert statuses == {"/health": [200, 200], "/v1/models": [401, 200], "/invocations": [401, 200]}

import pytest

from meshd_protocol.errors import MeshdError
from meshd_protocol.job import parse_job
from tests.unit.serving.placement.fleets import Json

LLAMA = {"engine": "llama.cpp", "path": "/m.gguf"}
VLLM = {"engine": "vllm", "path": "/m"}


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"engine": "llama.cpp"}, "needs a path, or the figures"),
        ({"engine": "vllm", "heads": 32}, "at least weight_bytes"),
        ({"engine": "ollama", "path": "/m"}, "'llama.cpp' or 'vllm'"),
        (LLAMA | {"layers": 32}, "layer_bytes is missing"),
        (LLAMA | {"layer_bytes": "1GiB"}, "layers is missing"),
        (LLAMA | {"layers": 10**9, "layer_bytes": 1}, "less than or equal to 1024"),
        (LLAMA | {"layers": 2, "layer_bytes": 0}, "layer_bytes should be more than 0"),
        (LLAMA | {"layers": 2, "layer_bytes": 1, "block_bytes": [1]}, "one size for each"),
        (LLAMA | {"heads": 32}, "heads goes with the engine vllm"),
        (LLAMA | {"utilization": 0.5}, "utilization goes with the engine vllm"),
        (LLAMA | {"context": 0}, "context"),
        (LLAMA | {"path": "--help"}, "dash"),
        (VLLM | {"kv_bytes_per_layer": 1}, "goes with the engine llama.cpp"),
        (VLLM | {"cpu_offload": True}, "cpu_offload goes with the engine llama.cpp"),
        (VLLM | {"utilization": 1.5}, "utilization"),
        (VLLM | {"utilisation": 0.5}, "did you mean 'utilization'"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(model: Json, cause: str) -> None:
    with pytest.raises(MeshdError, match=cause):
        parse_job({"model": model})


@pytest.mark.parametrize(
    ("model", "args"),
    [(LLAMA, ["--host", "::"]), (LLAMA, ["-ngl", "99"]), (VLLM, ["--tensor_parallel_size=8"])],
)
def test_arguments_that_would_break_the_claim_are_refused(model: Json, args: list[str]) -> None:
    assert parse_job({"model": model, "args": ["--seed", "1"]}).args == ["--seed", "1"]
    with pytest.raises(MeshdError, match="meshd sets"):
        parse_job({"model": model, "args": args})

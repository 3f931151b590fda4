import pytest

from meshd.web.names import name_models
from meshd_protocol.answers import Endpoints
from meshd_protocol.job import parse_job
from meshd_protocol.services import engine_key, served_name


def model(job: int, user: str, name: str = "chat", **fields) -> Endpoints:
    fixed = {"state": "running", "replicas": 1, "urls": [], "endpoints": [], "model": name, "shared": True}
    return Endpoints(job=job, user=user, name=name, own=user == "me", **fixed | fields)


def test_a_name_means_my_latest_then_the_oldest_shared_and_the_rest_keep_longer_names():
    others = [model(1, "a", shared=False), model(2, "b"), model(3, "c"), model(4, "c")]
    listed = {name: each.job for name, each in name_models(others, "me").listed.items()}
    assert listed == {"chat": 2, "c/chat": 3, "4": 4, "a/chat": 1}
    assert name_models([*others, model(5, "me"), model(6, "me")], "me").jobs["chat"] == 6


def test_no_name_can_take_a_jobs_number():
    assert name_models([model(1, "a", "2"), model(2, "b")], "me").jobs["2"] == 2


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"path": "hf:org/repo"}, "org/repo"),
        ({"path": "hf:org/repo/q4/big-00001-of-00003.gguf"}, "big"),
        ({"path": "/models/qwen/"}, "qwen"),
        ({"path": "/m", "name": "--trust-remote-code a,b"}, "_trust-remote-code_a_b"),
        ({"path": "/m", "name": "x", "args": ["--served_model_name=mine"]}, "mine"),
    ],
)
def test_an_engine_is_given_a_name_that_is_no_flag(fields, name):
    path = fields.pop("path")
    assert served_name(parse_job({"model": {"engine": "vllm", "path": path}} | fields)) == name


def test_a_key_that_the_job_gives_its_engine_is_the_one_that_callers_get():
    job = {"model": {"engine": "llama.cpp", "path": "/m.gguf"}}
    assert engine_key(parse_job(job | {"args": ["--api-key", "mine"]}), "s") == "mine"
    assert engine_key(parse_job(job | {"env": {"LLAMA_API_KEY": "mine"}}), "s") == "mine"
    assert engine_key(parse_job(job), "s") != engine_key(parse_job(job), "t")

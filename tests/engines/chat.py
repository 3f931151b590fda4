"""A real model from the hub, behind the gateway. `make test-llama` runs these."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.engines.conversion import convert
from tests.fleet.harness import Fleet, wait_until
from tests.fleet.models.calling import Gateway, ready_on
from tests.fleet.models.test_models import amd_host

# Apache-2.0, by Hugging Face. It is downloaded, and no part of it is kept here.
NAME = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    """A member sizes and fetches it for a "vLLM" that only says which folder it was given."""
    folder = tmp_path_factory.mktemp("hub")
    engines = {"vllm": ["sh", "-c", 'echo "$1"; exec sleep 600', "serve"]}
    with Fleet(folder, engines=engines, host_root=amd_host(folder / "host", 8)) as fleet:
        fleet.start("a")
        model = {"engine": "vllm", "path": NAME}
        plan = fleet.cli("plan", "-", "--json", stdin=json.dumps({"model": model}).encode()).json()
        job = fleet.submit(model=model)
        entries = wait_until(lambda: fleet.api("logs", job=job)["entries"], "the download", 280)
        return plan["model"], Path(entries[0]["stdout"].strip())


def test_a_safetensors_model_is_sized_and_fetched_by_its_name(fetched):
    model, folder = fetched
    assert [model[key] for key in ("weight_bytes", "layers", "heads", "kv_heads")] == [
        2 * 134_515_008,
        30,
        9,
        3,
    ]
    assert sum(each.stat().st_size for each in folder.glob("[!.]*")) == model["download_bytes"]
    assert (
        hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest().startswith("5af571cbf074e6d2")
    )


@pytest.fixture
def serving(make_fleet, server, fetched):
    if not (path := fetched[1].with_name("smol.gguf")).exists():
        convert(fetched[1], path)
    fleet = make_fleet(engines={"llama.cpp": [server]}, allow_adhoc=False)
    fleet.start("a", "b")
    gateway = Gateway.start(fleet)

    def submit(*options):
        return int(fleet.cli("submit", "--model", path, "--cpu-offload", "--context", 1024, *options).text)

    with openai.OpenAI(base_url=gateway.url, api_key=gateway.key, max_retries=0) as client:
        yield fleet, submit, client


def chat(client) -> list[str]:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    stream = client.chat.completions.create(
        model="smol", messages=question, stream=True, temperature=0, max_tokens=12
    )
    chunks = [each.choices[0] for each in stream]
    assert chunks[-1].finish_reason
    return [each.delta.content for each in chunks if each.delta.content]


def test_the_openai_client_streams_and_no_request_fails_while_the_member_is_drained(serving):
    fleet, submit, client = serving
    job = submit()
    pieces = chat(client)
    assert (len(pieces) > 3, "Paris" in "".join(pieces)) == (True, True)
    assert [each.id for each in client.models.list()] == ["smol"]
    (first,), done, answers = ready_on(fleet, job), threading.Event(), []

    def call():
        while not done.is_set():
            answers.append("".join(chat(client)))

    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(call) for _ in range(2)]

        def wait_for_more():
            least = len(answers) + 4
            wait_until(lambda: len(answers) >= least or any(each.done() for each in calls), "answers")

        try:
            wait_for_more()
            fleet.cli("drain", first)
            wait_for_more()
        finally:
            done.set()
    assert [each.result() for each in calls] == [None, None]
    assert ready_on(fleet, job) == sorted({"a", "b"} - {first})
    assert all("Paris" in each for each in answers)


def test_the_model_scales_to_zero_and_wakes_on_a_request(serving, server):
    fleet, submit, client = serving
    submit("--idle-after", "2s")
    first = chat(client)
    wait_until(
        lambda: not any(each.name() == Path(server).name for each in fleet.processes()), "the engine to end"
    )
    wait_until(lambda: not any(each["cpus_claimed"] for each in fleet.members().values()), "its claim to end")
    assert chat(client) == first

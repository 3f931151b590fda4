import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import openai
import psutil
import pytest

from tests.fleet.harness import is_running, wait_until
from tests.fleet.models.calling import CHAT, TINY, Gateway, chat_engine, ready_on, request


def serve(pair, replicas: int = 1, **fields) -> int:
    job = pair.submit(model=TINY, name="tiny", replicas=replicas, **fields)
    wait_until(lambda: len(ready_on(pair, job)) == replicas, "the replicas")
    return job


def test_the_openai_client_lists_models_and_streams_as_the_engine_writes(pair, gateway, gates):
    job = serve(pair)
    pair.submit(command=["sleep", "600"], replicas=1, name="no model")
    with openai.OpenAI(base_url=gateway.url, api_key=gateway.key, max_retries=0) as client:
        assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
        stream = client.chat.completions.create(
            model=str(job), messages=[], stream=True, extra_body={"until": "end"}
        )
        first = next(stream)
        (gates / "end").touch()
        assert (first.model, first.choices[0].delta.content, len(list(stream))) == ("tiny", "a", 2)
        with pytest.raises(openai.NotFoundError, match="you may use tiny"):
            client.chat.completions.create(model="tinny", messages=[])


def test_the_gateway_and_the_engine_each_answer_only_their_own_key(pair, gateway):
    job = serve(pair)
    (engine,) = pair.cli("endpoints", job, "--json").json()
    body = {"model": engine["model"]}
    for url, right, wrong in (
        (gateway.url, gateway.key, engine["key"]),
        (engine["url"], engine["key"], gateway.key),
    ):
        assert [request(url, CHAT, key, body).status for key in (None, wrong, "é", right)] == [
            401,
            401,
            401,
            200,
        ]
    assert request(gateway.url, "/v1/models", None).status == 401
    process = psutil.Process(gateway.answer("tiny")["pid"])
    assert engine["key"] not in str(
        [process.cmdline(), pair.api("status", job=job, index=0), *pair.logs(1000)]
    )
    listening = [
        each.laddr.ip for each in psutil.Process(gateway.process.pid).net_connections() if not each.raddr
    ]
    assert listening == ["127.0.0.1"]


def test_a_given_key_is_used_and_not_printed(pair):
    process = pair.start_cli("gateway", "--listen", ":0", env={"MESHD_GATEWAY_KEY": "mine"})
    url = process.stdout.readline().decode().strip()
    assert request(url, "/v1/models", "mine").status == 200
    assert "choose another with --listen" in pair.cli("gateway", "--listen", url.split("/")[2], code=2).stderr
    process.terminate()
    assert process.communicate() == (b"", b"")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b"{", 400),
        (CHAT, b"[]", 400),
        (CHAT, {"model": 1}, 400),
        ("/slots", {}, 404),
        ("/v1/../slots", {}, 404),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_form(gateway, path, body, status):
    response = request(gateway.url, path, gateway.key, body)
    assert (response.status, bool(json.load(response)["error"]["message"])) == (status, True)


def test_the_least_busy_replica_is_chosen_and_a_caller_who_leaves_frees_it(pair, gateway, gates):
    serve(pair, 2)
    wait_until(lambda: len({gateway.answer("tiny")["member"] for _ in range(2)}) == 2, "both to be known")
    with gateway.ask("tiny", stream=True, until="never") as held:
        busy = json.loads(held.readline().removeprefix(b"data: "))["member"]
        assert {gateway.answer("tiny")["member"] for _ in range(6)} == {"a", "b"} - {busy}
        wait_until((gates / f"{busy} waits for never").exists, "the engine to wait")
    wait_until(lambda: not (gates / f"{busy} waits for never").exists(), "the engine to be told")
    assert gateway.ask("tiny", status=400).status == 400


def test_a_request_with_no_byte_goes_elsewhere_and_half_an_answer_is_not_passed_off_as_whole(pair, gateway):
    serve(pair, 2)
    wait_until(lambda: len({gateway.answer("tiny")["member"] for _ in range(2)}) == 2, "both to be known")
    assert {gateway.answer("tiny", drop="a")["member"] for _ in range(4)} == {"b"}
    assert gateway.ask("tiny", drop="all").status == 502
    with gateway.ask("tiny", stream=True, until="never") as cut:
        os.kill(json.loads(cut.readline().removeprefix(b"data: "))["pid"], signal.SIGKILL)
        with pytest.raises(IncompleteRead):
            cut.read()


@pytest.mark.thorough
def test_a_replica_that_stops_answering_is_not_ready_until_it_answers_again(pair, gateway, gates):
    job = serve(pair, 2)
    pids = {}
    wait_until(
        lambda: pids.update({(got := gateway.answer("tiny"))["member"]: got["pid"]}) or len(pids) == 2, "both"
    )
    (gates / "a is ill").touch()
    wait_until(lambda: ready_on(pair, job) == ["b"], "a to be left out")
    (gates / "a is ill").unlink()
    wait_until(lambda: gateway.answer("tiny")["pid"] == pids["a"], "a to be used again")
    os.kill(pids["b"], signal.SIGSTOP)
    assert {gateway.answer("tiny")["member"] for _ in range(2)} == {"a"}
    os.kill(pids["b"], signal.SIGCONT)


def test_no_request_fails_while_the_member_is_drained(pair, gateway, gates):
    (first,) = ready_on(pair, serve(pair, grace=60))
    done, seen = threading.Event(), set()

    def call() -> None:
        while not done.is_set():
            with gateway.ask("tiny", stream=True, pause=0.02) as response:
                text = response.read().decode()
            assert (response.status, text.count("data: ")) == (200, 4)
            seen.add(json.loads(text.splitlines()[0].removeprefix("data: "))["member"])

    with ThreadPoolExecutor() as pool, gateway.ask("tiny", stream=True, until="drained") as long:
        calls = [pool.submit(call) for _ in range(3)]
        try:
            wait_until(lambda: seen, "the first answers")
            pair.api("drain", member=first)
            wait_until(lambda: gateway.models()["tiny"]["state"] == "starting", "the gateway to know")
            (gates / "drained").touch()
            assert long.read().endswith(b"[DONE]\n\n")
            wait_until(lambda: len(seen) == 2 or any(each.done() for each in calls), "answers from the other")
        finally:
            done.set()
    assert [each.result() for each in calls] == [None] * 3


def test_an_idle_model_gives_its_slot_back_and_a_request_takes_it_from_preemptible_work(pair, gateway):
    job = pair.submit(model=TINY, name="tiny", idle_after=1, members=["a"])
    first = gateway.answer("tiny")["pid"]
    training = pair.submit(command=["sleep", "600"], preemptible=True, members=["a"])
    wait_until(lambda: pair.status(training)["running"], "the slot to be given back")
    assert not is_running(first)
    assert (pair.status(job)["reason"], gateway.models()["tiny"]["state"]) == (
        "it is idle, and starts at the next request",
        "idle",
    )
    assert gateway.answer("tiny")["pid"] != first
    wait_until(lambda: pair.status(training)["running"], "the training to go on")
    assert [run["ending"] for run in pair.api("status", job=training, index=0)["runs"]][:1] == ["evicted"]
    assert len(pair.cli("endpoints", job, "--wait").text.split()) == 1


@pytest.mark.thorough
def test_a_caller_at_the_engines_own_address_keeps_it_awake(pair, gates):
    quiet = serve(pair, idle_after=3, members=["b"])
    called = serve(pair, idle_after=3, members=["a"])
    engine = pair.api("endpoints", job=called)
    with request(
        engine["urls"][0], CHAT, engine["key"], {"model": "", "stream": True, "until": "end"}
    ) as held:
        for _ in range(2):
            pair.api("endpoints", job=quiet, wake=True)
            wait_until(lambda: pair.api("endpoints", job=quiet)["idle"], "the other to fall idle")
        assert ready_on(pair, called) == ["a"]
        (gates / "end").touch()
        held.read()
    wait_until(lambda: pair.api("endpoints", job=called)["idle"], "it to fall idle too")


@pytest.mark.thorough
def test_calls_go_on_without_a_leader_and_the_next_one_keeps_keys_and_idleness(make_fleet, tmp_path):
    fleet = make_fleet(engines=chat_engine(tmp_path), cpus=2)
    fleet.start("first", cpus=0.5)
    fleet.start("next")
    serve(fleet)
    idle = fleet.submit(model=TINY, name="sleeper", idle_after=1)
    gateway = Gateway.start(fleet)
    wait_until(lambda: fleet.api("endpoints", job=idle)["idle"], "it to fall idle")
    engine = gateway.answer("tiny")["pid"]
    fleet.daemons["first"].kill()
    assert gateway.answer("tiny")["pid"] == engine
    assert fleet.api("endpoints", job=idle)["idle"]
    assert gateway.answer("sleeper")["pid"] != gateway.answer("tiny")["pid"] == engine

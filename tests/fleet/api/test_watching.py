"""Events, endpoints and metrics."""

import json
import sys
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.programs import shell


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as answer:
        return answer.read().decode()


def test_a_jobs_states_and_progress_come_as_json(team, gate):
    with team.connect() as bus:
        bus.subscribe("meshd.events.*")
        job = team.submit(**shell('[ {} = 0 ] || "$@"', "sh", *gate.command), count=2)
        heard = []
        while not heard or heard[-1]["state"] != "done":
            subject, data = bus.receive()
            if subject == f"meshd.events.{job}":
                heard.append(json.loads(data))
                if heard[-1]["succeeded"] == 1:
                    gate.open()

    assert [each["state"] for each in heard if each["event"] == "state"] == ["running", "done"]
    assert {"event": "progress", "job": job, "succeeded": 1, "total": 2}.items() <= heard[-2].items()
    latest = team.api("events")["events"][-1]
    assert (latest["event"], latest["fields"]["job"]) == ("job ended", job)


def test_endpoints_wait_for_the_replicas_and_members_show_their_claims(team):
    serve = 'exec "$0" -u -m http.server --bind 127.0.0.1 $MESHD_PORT'
    job = team.submit(**shell(serve, sys.executable), replicas=2, needs={"cpus": 0.5})

    def settled():
        answer = team.api("endpoints", job=job, wait=2)
        return all(each["ready"] for each in answer["endpoints"]) and answer["urls"]

    urls = wait_until(settled, "the replicas")
    assert ["Directory listing" in get(url) for url in urls] == [True, True]
    assert sum(each["cpus_claimed"] for each in team.members().values()) == 1
    assert "Serving HTTP" in team.api("logs", job=job, index=1)["entries"][0]["stdout"]
    assert (
        "is no service" in team.ask("endpoints", {"job": team.submit(command=["true"])})["error"]["message"]
    )


def test_a_model_that_no_member_has_cannot_be_sized(team):
    error = team.ask("size", {"model": {"engine": "llama.cpp", "path": "/absent.gguf"}}, PATIENCE)["error"]
    assert error["code"] == "invalid"
    assert ("fast, slow, strict: " in error["message"], "/absent.gguf" in error["message"]) == (True, True)


def test_a_leader_exports_its_fleet_to_prometheus_on_loopback(fleet):
    port = fleet.reserve_port()
    (daemon,) = fleet.start("a", metrics={"port": port})
    fleet.submit(command=["true"], count=5, members=["absent"])

    def scraped():
        with suppress(OSError):
            return get(f"http://127.0.0.1:{port}/metrics")

    families = text_string_to_metric_families(wait_until(scraped, "the endpoint"))
    figures = {(each.name, *each.labels.values()): each.value for one in families for each in one.samples}
    expected = {("meshd_leader",): 1, ("meshd_jobs", "waiting"): 1, ("meshd_items", "unfinished"): 5}
    assert (expected | {("meshd_member_cpus", "a"): 1}).items() <= figures.items()
    listening = [
        each.laddr for each in psutil.Process(daemon.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", port)]
    assert daemon.stop() == 0
